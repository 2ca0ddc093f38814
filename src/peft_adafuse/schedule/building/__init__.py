"""What goes into each step."""
