"""The folders in which a job keeps compiled kernels. This can block on a dead mount."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from stallwatch.probes.hub_cache import user_caches


def compile_caches(environment: Mapping[str, str]) -> dict[str, Path]:
    """By the variable that moves each."""
    caches, home = user_caches(environment), environment.get("HOME", "/root")
    user = environment.get("LOGNAME") or environment.get("USER") or Path(home).name
    defaults = {
        "VLLM_CACHE_ROOT": (f"{caches}/vllm", "torch_compile_cache"),
        "TORCHINDUCTOR_CACHE_DIR": (f"{environment.get('TMPDIR', '/tmp')}/torchinductor_{user}", ""),
        "TRITON_CACHE_DIR": (f"{home}/.triton/cache", ""),
        "TORCH_EXTENSIONS_DIR": (f"{caches}/torch_extensions", ""),
        "FLASHINFER_WORKSPACE_BASE": (home, ".cache/flashinfer"),
    }
    return {name: Path(environment.get(name) or default, below) for name, (default, below) in defaults.items()}


def was_filled_since(folder: Path, since: float) -> bool:
    """It has files, and none from before that time."""
    has_files = False
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                if Path(parent, name).lstat().st_mtime < since:
                    return False
                has_files = True
    return has_files
