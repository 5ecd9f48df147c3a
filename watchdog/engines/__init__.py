"""What stallwatch knows about each engine, one profile per file."""
