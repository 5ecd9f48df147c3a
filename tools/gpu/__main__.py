"""Verifies stallwatch on this machine's GPU, part by part. `make gpu` runs this. See docs/gpu.md."""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import results

from stallwatch.probes import children

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PART_LIMIT_S = 540
_CLEAN_UP_S = 10
_BYTES_A_WORKER = 5 << 30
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

    def tests(cores_a_worker: int | None, *paths: str) -> list[str]:
        """Without `cores_a_worker`, one test runs at a time."""
        cores = len(os.sched_getaffinity(0))
        workers = min(cores // cores_a_worker, machine.memory_bytes // _BYTES_A_WORKER) if cores_a_worker else 0
        options = ["-v", "-rP", "--durations=5", "-p", "record_outcomes", "--continue-on-collection-errors"]
        options += ["-o", f"leftover_grace_s={children.GPU_TEARDOWN_S}"]  # a killed rank frees its memory slowly
        return ["-m", "pytest", *options, f"--numprocesses={workers}", "--dist=worksteal", "-m", "gpu", *paths]

    check = ["check", "--json", "--ranks", str(max(machine.num_gpus, 2)), "--timeout", str(PART_LIMIT_S - 30)]
    shape = "toy" if "SIMULATED_GPUS" in os.environ else "8b" if machine.memory_bytes > 38 << 30 else "1b"
    in_process = "tests/engine", "tests/gpu/test_runner.py", "tests/gpu/test_real_width.py"
    serving = "tests/gpu/test_serving.py", "tests/gpu/test_embeddings.py", "tests/gpu/test_symmetric_memory.py"
    hangs = [f"tests/gpu/test_{name}.py" for name in ("hangs", "restarts", "nvml", "kernel_hang", "torchrun")]
    pauses = ["benchmarks/speed/pauses.py", "--shape", shape, "--rounds", "1" if shape == "toy" else "3"]
    return {
        "kernels": Part("Kernels, model families, real widths", tests(1, *in_process)),
        "check": Part("`stallwatch check`", ["-m", "stallwatch.cli", *check]),
        "speed": Part("The server's speed", ["benchmarks/speed", "gpu", "--shape", shape, "--runs", "1"]),
        "serve": Part("Serving: graphs, two ranks, request options", tests(2, *serving)),
        "hangs": Part("NCCL hangs, also in torchrun; restarts; NVML; a kernel that spins", tests(None, *hangs)),
        "pauses": Part("A stream's pause while a rank is replaced", pauses),
        "steps": Part("Single steps, by model and format", ["benchmarks/speed/steps.py", *["toy"] * (shape == "toy")]),
        "remedies": Part("`check`'s verified fixes", tests(None, "tests/gpu/test_check.py")),
    }


def describe_machine() -> Machine:
    """In a child, so that this process never holds the card."""
    child = subprocess.run([sys.executable, "-c", _DESCRIBE], capture_output=True, text=True, timeout=PART_LIMIT_S)
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2]
        sys.exit(f"No usable GPU: {reason}\nSet PYTHON to one with a CUDA build of torch, or rehearse with SIMULATE=1.")
    return Machine(*json.loads(child.stdout.splitlines()[-1]))


def run(name: str, part: Part, machine: Machine, folder: Path, limit_s: float) -> int | None:
    """Returns the exit status, which NAME.json keeps. NAME.log, NAME.out and NAME.tests are written as it goes."""
    stem = folder / name
    for old in folder.glob(f"{name}.*"):
        old.unlink()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
    environment = os.environ | {"PYTHONPATH": paths, "OUTCOMES_FILE": f"{stem}.tests", "XDG_STATE_HOME": str(folder)}
    environment |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    # Some images ship no bytecode and forbid writing it, and every start would then time Python's compiler.
    environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(sys.prefix, "bytecode"))}
    record = {"title": part.title, "machine": machine.description, "status": None, "seconds": None}
    stem.with_suffix(".json").write_text(json.dumps(record))
    began = time.monotonic()
    with stem.with_suffix(".out").open("wb") as out, stem.with_suffix(".log").open("wb") as log:
        child = psutil.Popen([sys.executable, *part.arguments], cwd=ROOT, env=environment, stdout=out, stderr=log)
        try:
            record["status"] = child.wait(limit_s)
        except psutil.TimeoutExpired:
            pass
        finally:
            _end(child)
    stem.with_suffix(".json").write_text(json.dumps(record | {"seconds": round(time.monotonic() - began)}))
    return record["status"]


def _end(child: psutil.Popen) -> None:
    """Nothing may keep the card from the next part. Orphans are our children too, since we adopt them."""
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        child.send_signal(signal.SIGINT)
        child.wait(_CLEAN_UP_S)
    children.kill_all(lambda: psutil.Process().children(recursive=True))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"))
    parser.add_argument("--archive", type=Path, help="a zip of the results; default: RESULTS.zip")
    parser.add_argument("--limit", type=float, default=math.inf, metavar="SECONDS", help="for the whole run")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.limit - _CLEAN_UP_S
    folder = options.results.resolve()
    archive = (options.archive or Path(f"{folder}.zip")).resolve()
    parts = parts_for(machine := describe_machine())
    if unknown := [name for name in options.parts if name not in parts]:
        sys.exit(f"There is no part {unknown[0]!r}. Use {', '.join(parts)}.")
    for needed in folder, archive.parent:
        needed.mkdir(parents=True, exist_ok=True)
    children.adopt_orphans()

    def save_results() -> None:
        (folder / "summary.md").write_text(results.summarise(list(parts), folder) + "\n")
        results.pack(folder, archive)

    chosen, statuses = options.parts or list(parts), []
    save_results()
    for name in chosen:
        if (left_s := deadline - time.monotonic()) <= 0:
            print(f"The limit has passed. Go on with PARTS='{' '.join(chosen[len(statuses) :])}'.", file=sys.stderr)
            break
        print(f"{name}: writing to {folder / name}.*", file=sys.stderr)
        try:
            statuses.append(run(name, parts[name], machine, folder, min(left_s, PART_LIMIT_S)))
        finally:
            save_results()
    print((folder / "summary.md").read_text())
    return int(statuses != [0] * len(chosen))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part is ended too
    sys.exit(main())
