"""One adapter for each API. Each turns its requests into a `ChatRequest`, and renders the same stream of `Delta`s."""
