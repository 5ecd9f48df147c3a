"""A report and its evidence, for people."""
