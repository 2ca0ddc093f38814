"""Private upstream names and version differences, one module per library."""
