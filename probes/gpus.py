"""GPU state through NVML, asked in a child process because NVML calls can block for ever."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from stallwatch.probes.deadline import python_module, run_tool


@dataclass(frozen=True)
class Gpu:
    """A field that is None has its reason in `gaps`."""

    index: int
    uuid: str | None
    name: str | None
    driver: str | None
    memory_used_bytes: int | None
    memory_total_bytes: int | None
    busy_percent: int | None
    """The share of time in which a kernel ran, be it one that only spins."""
    memory_busy_percent: int | None
    power_w: int | None
    power_limit_w: int | None
    uncorrected_ecc_errors: int | None
    pids: list[int] | None
    """In a container these may be the host's pids."""
    gaps: dict[str, str]


def inspect_gpus(timeout_s: float) -> list[Gpu]:
    return [Gpu(**gpu) for gpu in json.loads(run_tool(python_module(__name__), timeout_s))]


def read_gpu(nvml: Any, index: int) -> Gpu:
    def handle() -> object:
        return nvml.nvmlDeviceGetHandleByIndex(index)

    questions: dict[str, Callable[[], Any]] = {
        "uuid": lambda: nvml.nvmlDeviceGetUUID(handle()),
        "name": lambda: nvml.nvmlDeviceGetName(handle()),
        "driver": nvml.nvmlSystemGetDriverVersion,
        "memory_used_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle()).used,
        "memory_total_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(handle()).total,
        "busy_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle()).gpu,
        "memory_busy_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle()).memory,
        "power_w": lambda: nvml.nvmlDeviceGetPowerUsage(handle()) // 1000,
        "power_limit_w": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(handle()) // 1000,
        "uncorrected_ecc_errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(
            handle(), nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
        "pids": lambda: [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle())],
    }
    answers: dict[str, Any] = dict.fromkeys(questions)
    gaps = {}
    for field, ask in questions.items():
        try:
            answer = ask()
            answers[field] = answer.decode() if isinstance(answer, bytes) else answer  # older bindings
        except nvml.NVMLError as error:
            gaps[field] = str(error)
    return Gpu(index=index, gaps=gaps, **answers)


def _main() -> None:
    import pynvml

    try:
        pynvml.nvmlInit()
        gpus = [read_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        sys.exit(f"NVML: {error}")
    json.dump([asdict(gpu) for gpu in gpus], sys.stdout)


if __name__ == "__main__":
    _main()
