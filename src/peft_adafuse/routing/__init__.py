"""Routes: what they are, the two ways to make one, and how to record them."""
