"""The passive checks of the host: its limits, disks, network and settings."""

from __future__ import annotations

from stallwatch.watchdog.checks.facts import Facts
from stallwatch.watchdog.diagnosis.causes.cause import sentence, size
from stallwatch.watchdog.diagnosis.causes.network import unfit_interface_settings
from stallwatch.watchdog.model.report import Check

_ENOUGH_SHM_BYTES = 1e9
_ENOUGH_DISK_BYTES = 10e9
_NO_DISK_BYTES = 10e6
_ENOUGH_OF_A_LIMIT = 4096
# Each with the values that turn it on. None: any but 0.
_DEBUG_SETTINGS = {
    "VLLM_TRACE_FUNCTION": None,
    "CUDA_LAUNCH_BLOCKING": None,
    "TRITON_INTERPRET": None,
    "PYTORCH_NO_CUDA_MEMORY_CACHING": None,
    "TORCH_CUDA_SANITIZER": None,
    "NCCL_DEBUG": ("TRACE",),
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL",),
}


def host_checks(facts: Facts, device: str) -> list[Check]:
    return [
        _shared_memory(facts),
        _memlock(facts),
        _limits(facts),
        _cache_disk(facts),
        _cache_locking(facts),
        _interfaces(facts, device),
        _host_name(facts),
        _ptrace(facts),
        _sandbox(facts),
        _debug_settings(facts),
    ]


def _own_limits(facts: Facts) -> dict[str, int | None]:
    return next((each.state.limits for each in facts.evidence.processes if each.state), {})


def _shared_memory(facts: Facts) -> Check:
    shm = facts.evidence.file_system("shared memory")
    if shm is None or not shm.total_bytes:
        return Check("shm", "skip", facts.skip_reason("file systems"))
    detail = f"/dev/shm has {size(shm.free_bytes)} free of {size(shm.total_bytes)}."
    if shm.free_bytes < _ENOUGH_SHM_BYTES:
        return Check("shm", "warn", f"{detail} Give it at least {size(_ENOUGH_SHM_BYTES)}.", "shm-too-small")
    return Check("shm", "pass", detail)


def _memlock(facts: Facts) -> Check:
    limits = _own_limits(facts)
    if "locked memory" not in limits:
        return Check("memlock", "skip", facts.skip_reason("state of"))
    if (limit := limits["locked memory"]) is None:
        return Check("memlock", "pass", "Locked memory is unlimited.")
    if facts.has_rdma:
        return Check("memlock", "warn", f"Locked memory is limited to {size(limit)}, and RDMA pins more.", "ib-memlock")
    return Check("memlock", "pass", f"It is limited to {size(limit)}, and no RDMA device needs more.")


def _limits(facts: Facts) -> Check:
    limits, cgroup = _own_limits(facts), facts.evidence.cgroup
    if not limits:
        return Check("limits", "skip", facts.skip_reason("state of"))
    spare_pids = cgroup.pid_limit - (cgroup.num_pids or 0) if cgroup and cgroup.pid_limit else None
    pids = min((each for each in (limits.get("processes"), spare_pids) if each is not None), default=None)
    files, address_space = limits.get("open files"), limits.get("address space")
    if pids is not None and pids < _ENOUGH_OF_A_LIMIT:
        return Check("limits", "warn", f"Only {pids} more processes and threads are allowed.", "pid-thread-limit")
    if files is not None and files < _ENOUGH_OF_A_LIMIT:
        return Check("limits", "warn", f"Only {files} open files are allowed. Use `ulimit -n 65535`.", "fd-limit")
    if address_space is not None:
        return Check("limits", "warn", f"Address space is limited to {size(address_space)}. Use `ulimit -v unlimited`.")
    return Check("limits", "pass", f"Open files: {files or 'unlimited'}. Processes: {pids or 'unlimited'}.")


def _cache_disk(facts: Facts) -> Check:
    disk = facts.evidence.file_system("hub cache")
    if disk is None or not disk.total_bytes:
        return Check("cache-disk", "skip", facts.skip_reason("file systems"))
    detail = f"{disk.path} ({disk.kind}) has {size(disk.free_bytes)} free."
    if disk.options.partition(",")[0] == "ro":
        return Check("cache-disk", "warn", f"{disk.path} is read-only, so no model can be downloaded.")
    if disk.free_bytes < _ENOUGH_DISK_BYTES:
        return Check("cache-disk", "fail" if disk.free_bytes < _NO_DISK_BYTES else "warn", detail, "disk-full")
    return Check("cache-disk", "pass", detail)


def _cache_locking(facts: Facts) -> Check:
    if facts.locking_fault is None:
        return Check("cache-locking", "skip", facts.skip_reason("cache locking"))
    if facts.locking_fault:
        return Check("cache-locking", "warn", f"{facts.locking_fault}.", "fs-no-flock")
    return Check("cache-locking", "pass", "flock keeps a second taker out.")


def _interfaces(facts: Facts, device: str) -> Check:
    host = facts.evidence.host
    if host is None or host.addresses is None:
        return Check("interfaces", "skip", facts.skip_reason("host"))
    usable = ", ".join(f"{name} {address}" for name, address in list(host.addresses.items())[:12]) or "none"
    if unfit := unfit_interface_settings(facts.evidence):
        wrong = " ".join(f"{name} is '{value}', which is no usable interface." for name, value in unfit.items())
        is_needed = device == "cuda" or "GLOO_SOCKET_IFNAME" in unfit
        return Check("interfaces", "fail" if is_needed else "warn", f"{wrong} Usable: {usable}.", "ifname-invalid")
    if "lo" not in host.addresses:
        return Check("interfaces", "fail", f"Loopback is down. Run `ip link set lo up`. Usable: {usable}.")
    return Check("interfaces", "pass", f"{usable}.")


def _host_name(facts: Facts) -> Check:
    host = facts.evidence.host
    if host is None:
        return Check("host-name", "skip", facts.skip_reason("host"))
    if host.name_resolves_to is None:
        return Check("host-name", "skip", f"{host.name} isn't in /etc/hosts, and DNS is not asked.")
    detail, address = f"{host.name} resolves to {host.name_resolves_to}", host.name_resolves_to
    if address.startswith(("127.", "::1")):
        return Check("host-name", "pass", f"{detail}. Across hosts, gloo will need GLOO_SOCKET_IFNAME.")
    if host.addresses and address not in [each.partition("/")[0] for each in host.addresses.values()]:
        return Check("host-name", "warn", f"{detail}, which is no interface's main address.", "gloo-wrong-interface")
    return Check("host-name", "pass", f"{detail}.")


def _ptrace(facts: Facts) -> Check:
    fault = facts.ptrace_fault
    if fault is None or "no answer within" in fault:
        return Check("ptrace", "skip", facts.skip_reason("ptrace"))
    if fault:
        return Check("ptrace", "warn", f"A hung job's stacks couldn't be read. {fault}")
    return Check("ptrace", "pass", "Stacks can be read.")


def _sandbox(facts: Facts) -> Check:
    host = facts.evidence.host
    if host is None:
        return Check("sandbox", "skip", facts.skip_reason("host"))
    if host.sandbox == "gVisor":
        return Check("sandbox", "warn", "This is gVisor, which can refuse calls of NCCL's.", "sandbox-blocks-cuda")
    return Check("sandbox", "pass", "A seccomp filter, as in most containers." if host.sandbox else "None is in use.")


def _debug_settings(facts: Facts) -> Check:
    if not any(each.state for each in facts.evidence.processes):
        return Check("debug-settings", "skip", facts.skip_reason("state of"))
    left_on = {
        name: value
        for name, values in _DEBUG_SETTINGS.items()
        if (value := facts.evidence.variable(name)) and (value.upper() in values if values else value != "0")
    }
    if not left_on:
        return Check("debug-settings", "pass", "None is left on.")
    listed = ", ".join(f"{name}={value}" for name, value in left_on.items())
    cause = "debug-trace-on" if "VLLM_TRACE_FUNCTION" in left_on else None
    return Check("debug-settings", "warn", sentence(f"left on, and slow: {listed}."), cause)
