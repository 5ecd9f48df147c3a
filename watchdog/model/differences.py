"""What should be alike on all hosts of a job, and isn't."""

from __future__ import annotations

from collections.abc import Mapping

from stallwatch.watchdog.model.evidence import Evidence

_OF_EACH_HOST = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "NCCL_HOSTID",
    "NCCL_IB_HCA",
    "NCCL_DEBUG_FILE",
    "NCCL_RAS_ADDR",
    "TORCH_FR_DUMP_TEMP_FILE",
    "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
    "TORCH_NCCL_DEBUG_INFO_PIPE_FILE",
)


def configuration_of(evidence: Evidence) -> dict[str, str]:
    """One host's versions and settings, but for those that are rightly its own."""
    versions = evidence.host.versions if evidence.host else {}
    settings = {name: each.value for own in evidence.processes for name, each in own.nccl_settings.items()}
    configuration = {name: version for name, version in versions.items() if name.startswith(("torch", "nvidia_nccl"))}
    configuration |= {"driver": driver} if evidence.gpus and (driver := evidence.gpus[0].driver) else {}
    return configuration | {name: value for name, value in settings.items() if name not in _OF_EACH_HOST}


def differences(configurations: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A sentence for each item. `makeups` is by host. The rarest value comes first."""
    sentences = []
    for name in sorted({name for configuration in configurations.values() for name in configuration}):
        holders: dict[str, list[str]] = {}
        for host, configuration in configurations.items():
            holders.setdefault(configuration.get(name, "unset"), []).append(host)
        if len(holders) > 1:
            values = [
                f"{value} on {hosts[0]}" + f" and {len(hosts) - 1} more" * (len(hosts) > 1)
                for value, hosts in sorted(holders.items(), key=lambda each: len(each[1]))[:4]
            ]
            sentences.append(f"{name} is {', '.join(values)}.")
    return sentences


def differences_in(evidence: Evidence) -> list[str]:
    """Only hosts whose ranks could be looked at are compared: what is unknown isn't different."""
    configurations = {}
    for site, own in evidence.by_site():
        if site.host and (ranks := [each for each in own.workers if each.state]):
            chosen = {name: value for name in _OF_EACH_HOST[:2] if (value := ranks[0].variable(name))}
            configurations[site.name] = configuration_of(own) | chosen
    return differences(configurations)
