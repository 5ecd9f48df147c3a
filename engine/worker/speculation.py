"""Sets up speculative decoding on a rank."""

from __future__ import annotations

from stallwatch.engine.model_config.speculation import Speculation
from stallwatch.engine.scheduler.prompt_lookup import PromptLookup
from stallwatch.engine.scheduler.speculator import Speculator
from stallwatch.engine.worker.device_config import DeviceConfig

_MOST_ON_THE_CPU = 32
_LEAST_ON_A_GPU, _MOST_ON_A_GPU = 16, 64


def most_verified_tokens(device_config: DeviceConfig) -> int:
    """The tokens of the largest step with drafts. On a GPU, the graphs for decodes serve these steps too."""
    if not device_config.on_gpu:
        return _MOST_ON_THE_CPU
    return max(_LEAST_ON_A_GPU, min(device_config.max_num_seqs, _MOST_ON_A_GPU))


def make_speculator(speculation: Speculation, device_config: DeviceConfig) -> Speculator:
    drafter = PromptLookup(speculation.min_match_len)
    return Speculator(drafter, speculation.max_draft_len, most_verified_tokens(device_config))
