"""Reports for people and machines: Markdown, HTML, JUnit, bundles, the status port, Prometheus, systemd, alerts."""
