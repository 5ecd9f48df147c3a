"""From heartbeats and samples to a job's stage and progress: stuck or slow."""
