"""The decoder, its families, and how it is split between ranks."""
