"""Scores `stallwatch watch` on sets of hung and of healthy but quiet jobs, which were written without sight of it.

A hang is right if the report's summary shows a line that its author marked `# guilty`, or the text that the case
names. A healthy job is right if it is never called stalled or crashed, and gets no cause above `possible`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

STALLWATCH = Path(sys.executable).with_name("stallwatch")
STALL_AFTER_S = 8
SETTLE_S = 3


def free_ports() -> int:
    """The first of three in a row, below the range that the kernel hands out."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2), "big") % 20_000
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for each in range(port, port + 3):
                sockets.enter_context(socket.create_server(("127.0.0.1", each)))
            return port


def points_at_the_fault(report: dict, case: dict, file: Path) -> bool:
    guilty = [n for n, line in enumerate(file.read_text().splitlines(), 1) if re.search(r"(#|//) guilty", line)]
    marks = [f"{file.name}:{n})" for n in guilty] + [case.get("guilty_text")]
    return any(mark and mark in report["summary"] for mark in marks)


def watch(case: dict, file: Path, folder: Path, seconds: float) -> list[dict]:
    """Each distinct report. A hang is left once its alarm has stood for a moment."""
    environment = os.environ | {"PORT": str(free_ports()), "GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
    if text := case.get("guilty_text"):
        case["guilty_text"] = text.replace("$PORT", environment["PORT"])
    options = ["--stall-after", str(STALL_AFTER_S), "--report-dir", str(folder / "reports")]
    prefixes = {"outside": [], "command": [str(STALLWATCH), "watch", *options, "--"]}
    reports: list[dict] = []
    with (folder / "output").open("wb") as output:
        started = [
            psutil.Popen(
                [*prefix, "sh", "-c", case[key].replace("{python}", sys.executable).replace("{file}", str(file))],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for key, prefix in prefixes.items()
            if case.get(key)
        ]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and started[-1].poll() is None:
            time.sleep(0.3)
            with contextlib.suppress(FileNotFoundError):
                report = json.loads((folder / "reports/report.json").read_text())
                reports += [report] * (report not in reports[-1:])
                if not case["healthy"] and report["verdict"] in ("stalled", "unknown") and report["bundle"]:
                    is_final = report["stage"] != "import" or report["verdict"] == "stalled"
                    deadline = min(deadline, time.monotonic() + SETTLE_S) if is_final else deadline
    for top in reversed(started):
        with contextlib.suppress(psutil.Error):
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(top.pid, 9)
        top.wait()
    return reports


def score(case: dict, file: Path, logs: Path, seconds: float) -> str:
    folder = Path(tempfile.mkdtemp(prefix=f"{file.stem}-", dir=logs))
    reports = watch(case, file, folder, seconds / 2 if case["healthy"] else seconds)
    last = reports[-1] if reports else {"verdict": "none", "summary": "", "findings": []}
    if case["healthy"]:
        alarms = [each for each in reports if each["verdict"] in ("stalled", "crashed")]
        alarms += [each for each in reports if any(own["confidence"] != "possible" for own in each["findings"])]
        result, last = ("healthy: FALSE ALARM", alarms[0]) if alarms else ("healthy: left alone", last)
    elif last["verdict"] in ("ready", "progressing"):
        result = "hang: CALLED HEALTHY"
    else:
        result = "hang: right line" if points_at_the_fault(last, case, file) else "hang: WRONG LINE"
    cause = next((each["cause"] for each in last["findings"]), "-")
    print(f"{result:22} {file.stem:48} {last['verdict']:12} {cause}", flush=True)
    (folder / "summary").write_text(last["summary"] + "\n")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks/hangs", description=__doc__)
    parser.add_argument(
        "sets", nargs="*", type=Path, help="folders with a cases.json (default: those beside this file)"
    )
    parser.add_argument("--only", default="", help="a regular expression for the files' names")
    parser.add_argument("--logs", type=Path, help="keep each case's output and reports in this folder")
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=90, help="to wait for an alarm; half that for a healthy job")
    arguments = parser.parse_args()
    sets = arguments.sets or sorted(each.parent for each in Path(__file__).parent.glob("*/cases.json"))
    cases = [
        (case, (folder / case["file"]).resolve())
        for folder in sets
        for case in json.loads((folder / "cases.json").read_text())
        if re.search(arguments.only, case["file"])
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as pool:
        (logs := arguments.logs or Path(scratch)).mkdir(parents=True, exist_ok=True)
        results = Counter(pool.map(lambda each: score(*each, logs.resolve(), arguments.seconds), cases))
    print(*(f"{count:4} {result}" for result, count in sorted(results.items())), sep="\n")


main()
