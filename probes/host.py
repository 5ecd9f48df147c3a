"""The machine, and the versions that a bug report needs."""

from __future__ import annotations

import contextlib
import os
import platform
import socket
from dataclasses import dataclass
from importlib import metadata

_PACKAGES = (
    "stallwatch",
    "torch",
    "triton",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "huggingface_hub",
    "hf-xet",
)


@dataclass(frozen=True)
class Host:
    name: str
    kernel: str
    num_cpus: int | None
    versions: dict[str, str]
    """From package metadata: importing torch to ask could hang."""


def inspect_host() -> Host:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Host(socket.gethostname(), f"{platform.system()} {platform.release()}", os.cpu_count(), versions)
