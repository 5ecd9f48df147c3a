"""Attention and sampling: a short reference, a torch path and a Triton path of each."""
