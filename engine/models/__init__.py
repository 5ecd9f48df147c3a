"""The torch modules: our own decoder, and the transformers backend."""
