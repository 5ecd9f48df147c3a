"""A fix, and how each engine spells it."""

from __future__ import annotations

from dataclasses import replace

from stallwatch.watchdog.model.report import Fix

_ENGINE_NAMES = {"stallwatch": "stallwatch", "vllm": "vLLM", "sglang": "SGLang", "tgi": "TGI"}


class Remedy:
    """A spelling is `NAME=value`, `NAME=` to unset it, and flags. `setting` holds for any engine."""

    def __init__(self, summary: str, setting: str = "", **by_engine: str) -> None:
        self._summary = summary
        self._setting = setting
        self._by_engine = by_engine

    def for_engine(self, engine: str | None) -> Fix | None:
        """None if it is an option that this engine doesn't have."""
        if engine is None and self._by_engine:
            each = "; ".join(f"{_ENGINE_NAMES[name]}: `{setting}`" for name, setting in self._by_engine.items())
            return _fix(f"{self._summary} {'Also in' if self._setting else 'In'} {each}.", self._setting)
        own = self._by_engine.get(engine or "")
        if engine == "aphrodite" and "vllm" in self._by_engine:  # a fork, with the same flags
            own = self._by_engine["vllm"].replace("VLLM_", "APHRODITE_")
        if own is None and self._by_engine and not self._setting:
            return None
        return _fix(self._summary, f"{self._setting} {own or ''}")

    def is_behind(self, fix: Fix) -> bool:
        """Whether the fix is this remedy, in any engine's spelling."""
        return fix.summary.startswith(self._summary)


def _fix(summary: str, setting: str) -> Fix:
    assignments = [word.partition("=") for word in setting.split() if word[0].isupper() and "=" in word]
    arguments = [word for word in setting.split() if not (word[0].isupper() and "=" in word)]
    return Fix(summary, {name: value or None for name, _, value in assignments}, arguments)


def p2p_up_to(level: str) -> Remedy:
    links = "on NVLink only" if level == "NVL" else f"only between GPUs no further apart than {level}"
    return Remedy(
        f"Keep peer-to-peer {links}. The other pairs slow down.", f"NCCL_P2P_LEVEL={level}", **NO_CUSTOM_ALL_REDUCE
    )


# Remedies that several causes share, or that trials know.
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
NO_XET = Remedy("Download over plain HTTP, not Xet, or upgrade hf-xet to 1.5.2 or later.", "HF_HUB_DISABLE_XET=1")
NO_CUMEM = Remedy("Keep NCCL from sharing memory through the driver. It costs little.", "NCCL_CUMEM_ENABLE=0")
NO_NVLS = Remedy("Do without NVSwitch multicast. Collectives are somewhat slower.", "NCCL_NVLS_ENABLE=0")
NO_SHM = Remedy("Keep NCCL out of shared memory. It is slow.", "NCCL_SHM_DISABLE=1")
NO_RDMA = Remedy("As a stopgap, do without RDMA. It is far slower.", "NCCL_IB_DISABLE=1")
SPAWN = Remedy(
    "Start the workers with spawn, not fork. It costs their imports, and a script needs a `__main__` guard.",
    stallwatch="--start-method spawn",
    vllm="VLLM_WORKER_MULTIPROC_METHOD=spawn",
)
SPAWN_IN_CODE = Remedy('In your own code, use `multiprocessing.get_context("spawn")`, or start the workers first.')
FORK = Remedy(
    "Start the workers with fork. That works only while the parent has used neither CUDA nor threads.",
    stallwatch="--start-method fork",
    vllm="VLLM_WORKER_MULTIPROC_METHOD=fork",
)


def for_any_engine(fix: Fix) -> Fix:
    """A fix that was tried in one engine's spelling, with a word on the others'."""
    levels = [p2p_up_to(level)] if (level := fix.env.get("NCCL_P2P_LEVEL")) else []
    for each in (NO_P2P, EAGER, SPAWN, FORK, *levels):
        own, general = each.for_engine("stallwatch"), each.for_engine(None)
        if own and general and general.summary not in fix.summary:
            fix = replace(fix, summary=fix.summary.replace(own.summary, general.summary))
    return fix
