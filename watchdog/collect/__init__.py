"""Assembles evidence from probes, logs, bundles and other hosts, and redacts it."""
