"""Shows runs and data to people."""
