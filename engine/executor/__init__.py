"""Starts the ranks, on this host or on Ray, and detects their failures. No torch."""
