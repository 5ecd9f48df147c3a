"""Trials: small disposable jobs that show a fault, and prove the remedy for it."""
