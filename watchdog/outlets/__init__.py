"""How verdicts reach the machinery around a job: its port, Prometheus, systemd, Kubernetes and alert commands."""
