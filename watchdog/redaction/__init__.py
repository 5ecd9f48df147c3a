"""Removes secrets and terminal escapes from everything that stallwatch prints or stores."""
