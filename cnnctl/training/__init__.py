"""A run: the loop around the compiled step, and its start and end."""
