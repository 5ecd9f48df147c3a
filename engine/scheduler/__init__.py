"""Decides what each step computes. No torch and no I/O."""
