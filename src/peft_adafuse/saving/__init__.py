"""Saving and loading: what PEFT and Transformers do, with checks, a safe overwrite, and a card that loads."""
