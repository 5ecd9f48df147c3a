"""The engine as its callers use it: prompts in, text out. It runs in the calling process, without torch."""
