"""From heartbeats and counters to a job's progress: stuck or slow."""
