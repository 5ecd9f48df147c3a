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


def require_engine(with_ray: bool = False) -> None:
    if sys.platform != "linux":
        refuse("`serve` needs Linux. Run it there, or in a Linux container.")
    extra, modules = ("ray", (*_ENGINE_MODULES, "ray")) if with_ray else ("engine", _ENGINE_MODULES)
    if missing := [module for module in modules if find_spec(module) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", f"stallwatch[{extra}]"])
        refuse(f"`serve` needs the {extra} extra ({', '.join(missing)} missing). Install it with:\n  {command}")
