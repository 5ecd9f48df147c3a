"""A job on several hosts: their heartbeats, their evidence, and one view of it all."""
