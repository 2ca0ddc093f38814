"""The adapter inside a model: its targets, its layers, its passes, and the state that they share."""
