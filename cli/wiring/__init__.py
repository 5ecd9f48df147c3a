"""Joins each command to the watchdog, the engine and the terminal. Imported only when the command runs."""
