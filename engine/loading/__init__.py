"""Finding, checking and reading model files."""
