"""Heartbeats, progress tracking, causes and reports. Imports nothing: every rank loads this package."""
