"""Picks tokens from logits, for a whole batch at once. It knows nothing of models."""
