"""Runs a job under the watchdog: its incidents, its signals, its restarts and its end."""
