"""A route's life from a forward pass to the end of the backward pass."""
