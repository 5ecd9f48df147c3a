"""Seconds from stopping or killing a serving rank to the right verdict in report.json, with default settings."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAULTS = {signal.SIGSTOP: "process-stopped", signal.SIGKILL: "worker-crashed"}


def await_report(folder: Path, verdicts: tuple[str, ...]) -> dict:
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        path = folder / "report.json"
        if path.exists() and (report := json.loads(path.read_text()))["verdict"] in verdicts:
            return report
        time.sleep(0.01)
    sys.exit(f"No verdict of {verdicts} came.")


def measure(model: str, fault: signal.Signals, rank: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = ["serve", model, "-tp", "2", "--port", "0", "--watch", "--report-dir", folder]
        with subprocess.Popen([sys.executable, "-m", "stallwatch.cli", *command], stderr=subprocess.DEVNULL) as server:
            try:
                processes = await_report(Path(folder), ("ready",))["processes"]
                os.kill(next(each["pid"] for each in processes if each["rank"] == rank), fault)
                began = time.monotonic()
                report = await_report(Path(folder), ("stalled", "crashed"))
                seconds = time.monotonic() - began
            finally:
                server.terminate()
    if (report["findings"][0]["cause"], report["culprits"][0]["rank"]) != (FAULTS[fault], rank):
        sys.exit(f"Wrong verdict for {fault.name} on rank {rank}: {report['summary']}")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=4)
    arguments = parser.parse_args()
    for fault in FAULTS:
        times = [measure(arguments.model, fault, run % 2) for run in range(arguments.runs)]
        print(f"{fault.name}: median {statistics.median(times):.1f} s, worst {max(times):.1f} s of {len(times)} runs")
