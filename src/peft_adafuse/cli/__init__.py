"""The `peft-adafuse` command."""
