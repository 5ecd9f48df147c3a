"""Rendering for a terminal and for a pipe."""
