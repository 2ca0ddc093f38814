"""Where experts and the router go in a base model."""
