"""How verdicts reach the machinery around a job: Prometheus, systemd, Kubernetes and alert commands."""
