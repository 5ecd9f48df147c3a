"""Reads `--speculative-config`, which has vLLM's form."""

from __future__ import annotations

import logging
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError

_Count = Annotated[int, Meta(ge=1)]
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'

logger = logging.getLogger(__name__)


class _Options(Struct):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: _Count | None = None
    prompt_lookup_min: _Count | None = None


class Speculation(Struct, frozen=True):
    """The defaults are those of a server without `--speculative-config`."""

    method: Literal["ngram"] = "ngram"
    max_draft_len: int = 31
    min_match_len: int = 1


def choose_speculation(config: EngineConfig) -> Speculation:
    """What can't be done here changes only speed, so it gets a notice and the default."""
    given = config.speculative_config or {}
    try:
        options = msgspec.convert(given, _Options)
    except msgspec.ValidationError as error:
        raise SetupError(f"--speculative-config can't be used ({error}). Write it like '{_EXAMPLE}'.") from None
    method = options.method or options.model or "ngram"
    if method not in _LOOKUP_METHODS:
        logger.warning(
            "--speculative-config has no effect here: there is no `%s`. Drafts come from the prompt.", method
        )
        return Speculation()
    if unused := sorted(given.keys() - _Options.__struct_fields__):
        logger.warning("In --speculative-config, these have no effect here: %s.", ", ".join(unused))
    return Speculation(
        "ngram", options.num_speculative_tokens or Speculation().max_draft_len, options.prompt_lookup_min or 1
    )
