"""A fix, and how each engine spells it."""

from __future__ import annotations

from stallwatch.watchdog.report import Fix

_ENGINE_NAMES = {"stallwatch": "stallwatch", "vllm": "vLLM", "sglang": "SGLang", "tgi": "TGI"}


class Remedy:
    """A spelling is `NAME=value`, `NAME=` to unset it, and flags. `setting` holds for any engine."""

    def __init__(self, summary: str, setting: str = "", **by_engine: str) -> None:
        self._summary = summary
        self._setting = setting
        self._by_engine = by_engine

    def spelt_for(self, engine: str | None) -> Fix | None:
        """None if it is an option that this engine doesn't have."""
        if engine is None and self._by_engine:
            each = "; ".join(f"{_ENGINE_NAMES[name]}: `{spelling}`" for name, spelling in self._by_engine.items())
            return _fix(f"{self._summary} {'Also in' if self._setting else 'In'} {each}.", self._setting)
        own = self._by_engine.get(engine or "")
        if engine == "aphrodite" and "vllm" in self._by_engine:  # a fork, with the same flags
            own = self._by_engine["vllm"].replace("VLLM_", "APHRODITE_")
        if own is None and self._by_engine and not self._setting:
            return None
        return _fix(self._summary, f"{self._setting} {own or ''}")


def _fix(summary: str, spelling: str) -> Fix:
    assignments = [word.partition("=") for word in spelling.split() if word[0].isupper() and "=" in word]
    arguments = [word for word in spelling.split() if not (word[0].isupper() and "=" in word)]
    return Fix(summary, {name: value or None for name, _, value in assignments}, arguments)


# Remedies that several causes share.
RESTART = Remedy("Restart the job. Open requests are lost.")
NO_CUSTOM_ALL_REDUCE = {"vllm": "--disable-custom-all-reduce", "sglang": "--disable-custom-all-reduce"}
NO_P2P = Remedy(
    "Turn peer-to-peer off. It works at once, and collectives slow down.", "NCCL_P2P_DISABLE=1", **NO_CUSTOM_ALL_REDUCE
)
EAGER = Remedy(
    "Run without CUDA graphs. Decoding slows down.",
    stallwatch="--enforce-eager",
    vllm="--enforce-eager",
    sglang="--disable-cuda-graph",
    tgi="--cuda-graphs 0",
)
NEWER_NCCL = Remedy(
    "Install a newer NCCL build that fits the CUDA version: `pip install -U nvidia-nccl-cu12` (or cu13)."
)
LOCAL_DISK = Remedy("Put the weights on a local disk. It costs the space.")
PRE_DOWNLOAD = Remedy("Fetch the model beforehand with `hf download`, and name its folder.")
OFFLINE = Remedy("If the model is cached, don't ask the hub at all.", "HF_HUB_OFFLINE=1")
