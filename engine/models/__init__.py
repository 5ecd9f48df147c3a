"""The decoder, and how it is split between ranks."""
