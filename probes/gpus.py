"""GPU state through NVML. Its calls can block for ever, so run `read_gpus` isolated."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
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
    cuda_of_driver: str | None = None
    """The newest CUDA version that the driver serves."""
    pci_bus_id: str | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    """Of this card in this slot. The generation isn't read, since an idle link lowers it to save power."""
    num_nvlinks_up: int | None = None
    row_remapping: str | None = None
    """`fine`, `pending` a reset, or `failed`."""


def visible_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES. CUDA reads indices or starts of UUIDs, up to the first that fits none."""
    if (wanted := environment.get("CUDA_VISIBLE_DEVICES")) is None or wanted.startswith("MIG-"):
        return list(gpus)
    visible = []
    for name in map(str.strip, wanted.split(",")):
        fitting = [gpu for gpu in gpus if name == str(gpu.index) or (name and (gpu.uuid or "").startswith(name))]
        if len(fitting) != 1:
            break
        visible += fitting
    return visible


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

    def cuda_of_driver() -> str:
        number = nvml.nvmlSystemGetCudaDriverVersion_v2()  # this one asks libcuda, so a compat package counts
        return f"{number // 1000}.{number % 1000 // 10}"

    def num_nvlinks_up() -> int:
        count = 0
        for number in range(nvml.NVML_NVLINK_MAX_LINKS):
            with contextlib.suppress(nvml.NVMLError):  # the card has no such link
                count += bool(ask("NvLinkState", number))
        return count

    def row_remapping() -> str:
        *_, is_pending, has_failed = ask("RemappedRows")
        return "failed" if has_failed else "pending" if is_pending else "fine"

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
        "cuda_of_driver": cuda_of_driver,
        "pci_bus_id": lambda: ask("PciInfo").busId,
        "pcie_width": lambda: ask("CurrPcieLinkWidth"),
        "pcie_max_width": lambda: ask("MaxPcieLinkWidth"),
        "num_nvlinks_up": num_nvlinks_up,
        "row_remapping": row_remapping,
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
