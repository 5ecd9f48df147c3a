"""From a live job to evidence: which process is what, whether it moves, and what the probes say."""
