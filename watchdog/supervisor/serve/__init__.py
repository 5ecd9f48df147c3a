"""`serve`: our own engine, whose processes all send heartbeats."""
