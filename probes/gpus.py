"""GPU state through NVML. Its calls can block for ever, so run `read_gpus` isolated."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stallwatch.probes.deadline import Unavailable

# From nvml.h.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat (hardware)", 0x80: "power brake"}
_FABRIC_STATES = {0: "none", 1: "not started", 2: "in progress", 3: "completed"}
_PATHS = {0: "same board", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_P2P_READ, _P2P_NVLINK = 0, 2
_VGPU = 2


@dataclass(frozen=True)
class Holder:
    pid: int
    """In a container this may be the host's pid."""
    used_bytes: int | None


@dataclass(frozen=True)
class Link:
    to_index: int
    path: str
    """`NVLink`, or the PCIe path as `nvidia-smi topo -m` names it."""
    claims_p2p: bool | None = None
    """The driver's word, which only a real copy can prove."""


@dataclass(frozen=True)
class Gpu:
    """A field that is None has its reason in `gaps`."""

    index: int
    uuid: str | None = None
    name: str | None = None
    driver: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    busy_percent: int | None = None
    """The share of time in which a kernel ran, be it one that only spins."""
    memory_busy_percent: int | None = None
    power_w: int | None = None
    power_limit_w: int | None = None
    uncorrected_ecc_errors: int | None = None
    throttled_by: list[str] | None = None
    fabric: str | None = None
    is_virtual: bool | None = None
    holders: list[Holder] | None = None
    links: list[Link] | None = None
    gaps: dict[str, str] = field(default_factory=dict)


def read_gpus() -> list[Gpu]:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Unavailable(f"Failed to initialize NVML: {error}") from None
    return [read_gpu(pynvml, index, count) for index in range(count)]


def read_gpu(nvml: Any, index: int, count: int) -> Gpu:
    def ask(call: str, *arguments: object) -> Any:
        return getattr(nvml, f"nvmlDeviceGet{call}")(nvml.nvmlDeviceGetHandleByIndex(index), *arguments)

    def fabric() -> str:
        info = nvml.c_nvmlGpuFabricInfoV_t()
        ask("GpuFabricInfoV", ctypes.byref(info))
        return "failed" if info.state == 3 and info.status else _FABRIC_STATES.get(info.state, str(info.state))

    def link(other: int) -> Link:
        peer = nvml.nvmlDeviceGetHandleByIndex(other)
        path = _PATHS.get(ask("TopologyCommonAncestor", peer), "unknown")
        has_nvlink = ask("P2PStatus", peer, _P2P_NVLINK) == 0
        return Link(other, "NVLink" if has_nvlink else path, ask("P2PStatus", peer, _P2P_READ) == 0)

    questions: dict[str, Callable[[], Any]] = {
        "uuid": lambda: ask("UUID"),
        "name": lambda: ask("Name"),
        "driver": nvml.nvmlSystemGetDriverVersion,
        "memory_used_bytes": lambda: ask("MemoryInfo").used,
        "memory_total_bytes": lambda: ask("MemoryInfo").total,
        "busy_percent": lambda: ask("UtilizationRates").gpu,
        "memory_busy_percent": lambda: ask("UtilizationRates").memory,
        "power_w": lambda: ask("PowerUsage") // 1000,
        "power_limit_w": lambda: ask("EnforcedPowerLimit") // 1000,
        "uncorrected_ecc_errors": lambda: ask(
            "TotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
        "throttled_by": lambda: [why for bit, why in _THROTTLES.items() if ask("CurrentClocksEventReasons") & bit],
        "fabric": fabric,
        "is_virtual": lambda: ask("VirtualizationMode") == _VGPU,
        "holders": lambda: [Holder(each.pid, each.usedGpuMemory) for each in ask("ComputeRunningProcesses")],
        "links": lambda: [link(other) for other in range(count) if other != index],
    }
    answers: dict[str, Any] = {}
    gaps = {}
    for name, question in questions.items():
        try:
            answer = question()
            answers[name] = answer.decode() if isinstance(answer, bytes) else answer
        except (nvml.NVMLError, AttributeError) as error:  # older bindings lack some calls, and return bytes
            gaps[name] = str(error)
    return Gpu(index=index, gaps=gaps, **answers)
