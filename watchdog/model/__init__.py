"""The records that all other packages share: progress, evidence, reports and options."""
