"""Reads the YAML file of `--config`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from stallwatch.engine.errors import SetupError


def read_config_file(name: str) -> dict[str, Any]:
    """Values by flag."""
    try:
        options = yaml.safe_load(Path(name).expanduser().read_bytes()) or {}
    except OSError as error:
        raise SetupError(f"--config {name} can't be read ({error.strerror}). Name a YAML file.") from None
    except (yaml.YAMLError, ValueError) as error:  # its own message quotes the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        raise SetupError(
            f"--config {name} is not valid YAML{f' in line {mark.line + 1}' if mark else ''}. Correct it."
        ) from None
    if not isinstance(options, dict):
        raise SetupError(f"--config {name} holds no options. Write lines such as `max-model-len: 8192`.")
    return {f"--{str(key).replace('_', '-')}": value for key, value in options.items() if value is not None}
