"""Collectives that are faster than gloo's and NCCL's for the ranks of one host."""
