"""`generate` on an adapted model."""
