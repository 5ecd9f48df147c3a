"""What `serve` needs beyond the base install."""

from __future__ import annotations

import shlex
import sys
from importlib.util import find_spec

from stallwatch.cli.errors import refuse

_ENGINE_MODULES = (
    "fastapi",
    "huggingface_hub",
    "jinja2",
    "llguidance",
    "msgspec",
    "prometheus_client",
    "safetensors",
    "torch",
    "transformers",
    "uvicorn",
)


def require_engine() -> None:
    if sys.platform != "linux":
        refuse("`serve` needs Linux. Run it there, or in a Linux container.")
    if missing := [module for module in _ENGINE_MODULES if find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", "stallwatch[engine]"])
        refuse(f"`serve` needs the engine extra ({', '.join(missing)} missing). Install it with:\n  {command}")
