"""A small fetch from the hub, into a scratch cache: a model's config, and the start of its weights."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path

from .reporting import Params, Reporter

_INDEX = "model.safetensors.index.json"
_ENOUGH_BYTES = 1 << 20


def fetch(params: Params, reporter: Reporter) -> None:
    scratch = Path(params["folder"], "hub")
    os.environ["HF_XET_CACHE"] = f"{params['folder']}/xet"
    reporter.require("huggingface_hub")
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError  # type: ignore[attr-defined]

    def get(name: str) -> Path | None:
        """Offline, the real cache is only read."""
        try:
            return Path(hf_hub_download(params["repo"], name, cache_dir=None if constants.HF_HUB_OFFLINE else scratch))
        except EntryNotFoundError as error:
            if name == "config.json" or (isinstance(error, LocalEntryNotFoundError) and name != _INDEX):
                raise
            return None

    with reporter.step("hub", "download") as result:
        result["is_offline"] = bool(constants.HF_HUB_OFFLINE)
        get("config.json")
        index = get(_INDEX)
        names = sorted({*json.loads(index.read_text())["weight_map"].values()}) if index else ["model.safetensors"]
        threading.Thread(target=_finish_early, args=(scratch, reporter), daemon=True).start()
        for name in names if constants.HF_HUB_OFFLINE else names[:1]:  # only weights go through Xet
            get(name)


def _finish_early(scratch: Path, reporter: Reporter) -> None:
    while True:
        time.sleep(0.1)
        with contextlib.suppress(OSError):  # a file may be renamed meanwhile
            if any(path.stat().st_blocks * 512 >= _ENOUGH_BYTES for path in scratch.rglob("*.incomplete")):
                reporter.send(finished="hub", result={"is_offline": False})
                return
