"""The rank processes: how they start, talk, run steps and end."""
