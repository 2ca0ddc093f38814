"""The adapter inside a model: its layers, and a route's life from a forward pass to the end of the backward pass."""
