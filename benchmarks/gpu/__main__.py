"""Verifies stallwatch on this machine's GPU, part by part. `make gpu` runs this. See docs/gpu.md."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from stallwatch.probes import children

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIMIT_S = 540
_CLEAN_UP_S = 20
_DESCRIBE = """
import json, torch, triton, pynvml
torch.cuda.init(), pynvml.nvmlInit()
cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
versions = f"driver {pynvml.nvmlSystemGetDriverVersion()}, torch {torch.__version__}, Triton {triton.__version__}"
print(json.dumps([f"{len(cards)} x {cards[0].name}, {versions}", len(cards), cards[0].total_memory]))
"""


@dataclass(frozen=True)
class Machine:
    description: str
    num_gpus: int
    memory_bytes: int


@dataclass(frozen=True)
class Part:
    title: str
    arguments: list[str]
    """Python's."""


def parts_for(machine: Machine) -> dict[str, Part]:
    """The most valuable first."""

    def tests(*paths: str) -> list[str]:
        return ["-m", "pytest", "-v", "-p", "record_outcomes", "-m", "gpu", "--continue-on-collection-errors", *paths]

    check = ["check", "--json", "--ranks", str(max(machine.num_gpus, 2)), "--timeout", str(LIMIT_S - 30)]
    shape = "toy" if "SIMULATED_GPUS" in os.environ else "8b" if machine.memory_bytes > 38 << 30 else "1b"
    return {
        "serve": Part("Serving: graphs, two ranks, request options", tests("tests/gpu/test_serving.py")),
        "check": Part("`stallwatch check`", ["-m", "stallwatch.cli", *check]),
        "hangs": Part("NCCL hangs on two ranks; NVML", tests("tests/gpu/test_hangs.py", "tests/gpu/test_nvml.py")),
        "kernels": Part("Kernels, FP8 and model families", tests("tests/engine", "tests/gpu/test_runner.py")),
        "remedies": Part("`check`'s verified fixes", tests("tests/gpu/test_check.py")),
        "speed": Part("Speed benchmark", ["benchmarks/speed", "gpu", "--shape", shape, "--runs", "1"]),
    }


def describe_machine() -> Machine:
    """In a child, so that this process never holds the card."""
    child = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, timeout=LIMIT_S)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2]
        sys.exit(f"No usable GPU: {reason}\nSet PYTHON to one with a CUDA build of torch, or rehearse with SIMULATE=1.")
    return Machine(*json.loads(child.stdout.splitlines()[-1]))


def run(name: str, part: Part, machine: Machine, folder: Path) -> None:
    """NAME.json says how it ended. NAME.log, NAME.out and NAME.tests are written as it goes."""
    stem = folder / name
    for old in folder.glob(f"{name}.*"):
        old.unlink()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
    environment = os.environ | {"PYTHONPATH": paths, "OUTCOMES_FILE": f"{stem}.tests", "XDG_STATE_HOME": str(folder)}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    record = {"title": part.title, "machine": machine.description, "status": None, "seconds": None}
    stem.with_suffix(".json").write_text(json.dumps(record))
    began = time.monotonic()
    with stem.with_suffix(".out").open("wb") as out, stem.with_suffix(".log").open("wb") as log:
        child = psutil.Popen([sys.executable, *part.arguments], cwd=ROOT, env=environment, stdout=out, stderr=log)
        try:
            record["status"] = child.wait(LIMIT_S)
        except psutil.TimeoutExpired:
            pass
        finally:
            _end(child)
    stem.with_suffix(".json").write_text(json.dumps(record | {"seconds": round(time.monotonic() - began)}))


def _end(child: psutil.Popen) -> None:
    """Nothing may keep the card from the next part. Orphans are our children too, since we adopt them."""
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        child.send_signal(signal.SIGINT)
        child.wait(_CLEAN_UP_S)
    children.kill_all(lambda: psutil.Process().children(recursive=True))


def outcomes_of(stem: Path) -> dict[str, str]:
    """Of each test or check: pass, warn, fail or skip."""
    if stem.name == "check":
        with contextlib.suppress(ValueError):  # it didn't get as far as a report
            return {each["name"]: each["status"] for each in json.loads(stem.with_suffix(".out").read_text())["checks"]}
    file = stem.with_suffix(".tests")
    return dict(map(json.loads, file.read_text().splitlines())) if file.exists() else {}


def summarise(names: list[str], folder: Path) -> str:
    """Of every part that has results in the folder, also from earlier runs."""
    rows, notes, machines = ["| Part | Result | Outcomes | Time |", "|---|---|---|---|"], [], {}
    for stem in (folder / name for name in names):
        if not stem.with_suffix(".json").exists():
            rows.append(f"| {stem.name} | not run | | |")
            continue
        record, outcomes = json.loads(stem.with_suffix(".json").read_text()), outcomes_of(stem)
        machines[record["machine"]] = True
        result = {0: "passed", None: "**did not finish**"}.get(record["status"], "**failed**")
        counts = ", ".join(f"{count} {status}" for status, count in Counter(outcomes.values()).most_common())
        rows.append(f"| {stem.name}: {record['title']} | {result} | {counts} | {record['seconds'] or '?'} s |")
        notes += [f"- {status}: `{each}`" for each, status in outcomes.items() if status in ("fail", "warn")]
    speed = (folder / "speed.out").read_text() if (folder / "speed.out").exists() else ""
    return "\n\n".join(filter(None, ["; ".join(machines) + ".", "\n".join(rows), "\n".join(notes), speed.strip()]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"))
    options = parser.parse_args()
    parts, folder = parts_for(machine := describe_machine()), options.results.resolve()
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"There is no part {unknown[0]!r}. Use {', '.join(parts)}.")
    folder.mkdir(parents=True, exist_ok=True)
    children.adopt_orphans()
    chosen = options.parts or list(parts)
    for name in chosen:
        print(f"{name}: writing to {folder / name}.*", file=sys.stderr)
        run(name, parts[name], machine, folder)
        (folder / "summary.md").write_text(summarise(list(parts), folder) + "\n")
    print((folder / "summary.md").read_text())
    return int(any(json.loads((folder / f"{name}.json").read_text())["status"] != 0 for name in chosen))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part is ended too
    sys.exit(main())
