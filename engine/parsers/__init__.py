"""Splits a model's output into reasoning, text and tool calls. How the text is cut into pieces changes nothing."""
