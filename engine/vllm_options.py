"""vLLM's options that we don't have. docs/vllm-flags.md has the same table, and a test says so."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from stallwatch.engine.errors import SetupError


@dataclass(frozen=True)
class Unimplemented:
    """Flags that we don't have. With a `harmless` value, or with any if that is None, they get a notice."""

    flags: str
    reason: str
    harmless: tuple[str, ...] | None = None
    takes_value: bool = True

    def notice(self, flag: str, values: Collection[str]) -> str:
        """Raises `SetupError` unless a value is harmless."""
        if self.harmless is not None and not set(values).intersection(self.harmless):
            exception = f", unless it is {' or '.join(self.harmless)}" if self.harmless else ""
            raise SetupError(f"{flag} is not supported{exception}. {self.reason}")
        return f"{flag} has no effect here. {self.reason}"


def _switches(flags: str, reason: str) -> Unimplemented:
    return Unimplemented(flags, reason, takes_value=False)


def _refused(flags: str, reason: str, unless: str = "") -> Unimplemented:
    return Unimplemented(flags, reason, tuple(unless.split()))


UNIMPLEMENTED = (
    _switches("--trust-remote-code --no-trust-remote-code", "Code from a model's repository never runs."),
    _switches("--enable-chunked-prefill --no-enable-chunked-prefill", "Long prompts are always chunked."),
    _switches("--enable-prompt-tokens-details", "Usage always has the cached tokens."),
    _switches("--enable-expert-parallel -ep", "Each rank holds a slice of every expert."),
    _switches("--enable-sleep-mode", "There are no /sleep and /wake_up routes."),
    _switches(
        "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
        "--disable-uvicorn-access-log",
        "Requests and statistics aren't logged; see /metrics.",
    ),
    Unimplemented("--uvicorn-log-level --max-log-len", "Only warnings and errors are logged."),
    _switches("--fully-sharded-loras", "An adapter is divided among the ranks as its matrices are."),
    Unimplemented("--max-cpu-loras", "All loaded adapters stay in the host's memory."),
    Unimplemented("--block-size", "A page holds 16 tokens."),
    Unimplemented("--swap-space", "A preempted request is recomputed."),
    Unimplemented(
        "--compilation-config -cc -O --max-seq-len-to-capture --max-cudagraph-capture-size",
        "Nothing is compiled by torch, and graph sizes follow --max-num-seqs.",
    ),
    Unimplemented("--guided-decoding-backend", "Structured output runs on llguidance."),
    Unimplemented(
        "--mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-tp-mode",
        "Rank 0 runs the vision tower, and keeps its latest results.",
    ),
    Unimplemented("--media-io-kwargs --allowed-local-media-path", "Video, audio and `file:` URLs are refused."),
    Unimplemented("--stream-interval --api-server-count", "One API server streams each step's tokens as they come."),
    Unimplemented(
        "--moe-backend --all2all-backend --model-loader-extra-config",
        "It tunes a part of vLLM, and changes only speed.",
    ),
    _refused(
        "--pipeline-parallel-size -pp --data-parallel-size -dp --nnodes",
        "Use --tensor-parallel-size, or several servers.",
        unless="1",
    ),
    _refused("--cpu-offload-gb", "Use more GPUs, or --quantization fp8.", unless="0"),
    _refused("--tokenizer-mode --config-format", "Use a model with config.json and tokenizer.json.", unless="auto hf"),
    _refused(
        "--scheduling-policy",
        "Requests are served in order of arrival, but short prompts can pass a long one.",
        unless="fcfs",
    ),
    _refused("--kv-transfer-config", "Leave it out: each server computes and keeps its own KV cache."),
    _refused("--chat-template-content-format", "A message's text parts are joined by newlines.", unless="auto string"),
    _refused("--tokenizer", "Put the tokenizer's files in the model's folder."),
    _refused("--lora-dtype", "Adapters follow --dtype.", unless="auto"),
    _refused("--rope-scaling --rope-theta", "Use --hf-overrides."),
    _refused("--hf-token", "Set HF_TOKEN."),
    _refused("--tool-server", "Run tools in the client."),
    _refused("--enable-ssl-refresh", "Restart the server to renew its certificate."),
    _refused("--root-path --middleware --uds", "Put a reverse proxy in front."),
)
UNIMPLEMENTED_BY_FLAG = {flag: each for each in UNIMPLEMENTED for flag in each.flags.split()}
# Values of our own flags that only pick a faster or smaller path in vLLM.
_SPEED_ONLY_VALUES = {
    "--attention-backend": r"FLASH\w+|ROCM_\w+|XFORMERS|FLEX_ATTENTION",
    "--kv-cache-dtype": r"bfloat16|float16",
    "--load-format": r"runai_streamer|fastsafetensors",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
SIZES = ("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes", "--max-body-bytes")


def speed_only_notice(flag: str, value: str) -> str | None:
    if flag in _SPEED_ONLY_VALUES and re.fullmatch(_SPEED_ONLY_VALUES[flag], value):
        return f"{flag} is taken as auto. Its value names a part of vLLM that changes only speed."
    return None


def as_number(size: str) -> str:
    if size == "auto":
        return "-1"
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", size)
    return str(round(float(found[1]) * _UNITS[found[2]])) if found else size
