"""On a wrapped job's PYTHONPATH, so every name here is importable by the job."""
