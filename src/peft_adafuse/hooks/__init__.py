"""The lifetime of a route: from the start of a forward pass to the end of its backward pass."""
