"""The look of things on a terminal and in a pipe."""
