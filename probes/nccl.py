"""The NCCL settings that a process really runs with."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_SYSTEM_FILE = Path("/etc/nccl.conf")


@dataclass(frozen=True)
class Setting:
    value: str
    source: str


def effective_settings(environment: Mapping[str, str], system_file: Path = _SYSTEM_FILE) -> dict[str, Setting]:
    """The environment wins over the user's file, and that over the system's. Within a file the first line wins."""
    settings = {
        name: Setting(value, "environment")
        for name, value in environment.items()
        if name.startswith(("NCCL_", "GLOO_", "TORCH_NCCL_"))
    }
    user_file = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
    for path in (Path(user_file), system_file):
        with contextlib.suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                name, equals, value = line.partition("=")  # NCCL trims nothing and knows no quotes
                if equals and not line.startswith("#"):
                    settings.setdefault(name, Setting(value, str(path)))
    return dict(sorted(settings.items()))
