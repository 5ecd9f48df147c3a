"""A setup script exits, but the daemon it left behind keeps the captured pipe open."""

import subprocess

print("starting the cache agent", flush=True)
result = subprocess.run("sleep 100000 & echo ready", shell=True, capture_output=True)  # guilty
print(result.stdout)
