"""Evidence at rest: without its secrets, in a zip, in the report folder."""
