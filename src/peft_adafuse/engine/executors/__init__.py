"""The ways to run a step, and how their linear layers apply its route."""
