"""Finds out whether our attention can stand in for a transformers model's own, by running both.

A few tokens can't show what happens far into a sequence, so the masks and the options are examined too.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stallwatch.engine.kernels import reference
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.model_config.cache_spec import KvCacheSpec
from stallwatch.engine.models.transformers_backend import PROBE_TOKEN_IDS, cache_name_of, logits_agree
from stallwatch.engine.models.transformers_batch import AttentionCall, Mask, NotBatchable, TokenBatch

_HARMLESS_OPTIONS = {"position_ids", "cache_position", "use_cache", "return_dict", "is_causal", "sliding_window"}
"""The mask says what the window is. Any other option that is set may change the result."""
_MASK_ROWS = 8


@dataclass(frozen=True)
class Probed:
    batch: TokenBatch
    cache_specs: list[KvCacheSpec]
    """One for each call of the attention in a pass."""
    vocab_size: int
    hidden_size: int


def probe(model: Any, max_len: int, rope_switch_len: int | None) -> Probed:
    """Raise NotBatchable unless the model's results stay the same. Either way, it loses its own attention."""
    try:
        with _RefusingStandIns():
            return _probe(model, max_len, min(max_len, rope_switch_len or max_len) - 1)
    except (NotBatchable, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever a model's code raises
        raise NotBatchable(f"it raises {type(error).__name__} with our attention") from None


class _RefusingStandIns(TorchFunctionMode):
    """`Layers` leaves NaN in place of each matrix. A model that only ranks by such a product would hide the NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        takes_a_weight = any(isinstance(value, torch.nn.Parameter) for value in (*args, *(kwargs or {}).values()))
        if takes_a_weight and isinstance(result, Tensor) and result.isnan().any():
            raise NotBatchable("it reads a layer's matrix without calling the layer")
        return result


def _probe(model: Any, max_len: int, far_position: int) -> Probed:
    batch, expected = _run_as_it_is(model)
    # The last token is another request's, far into its sequence. It must not change the others' results.
    token_ids = torch.tensor([*PROBE_TOKEN_IDS, PROBE_TOKEN_IDS[0]], device=expected.device)
    positions = torch.tensor([*range(len(expected)), far_position], device=expected.device)
    specs: list[KvCacheSpec] = []
    windows: dict[Mask, int | None] = {}

    def examine(call: AttentionCall) -> Tensor:
        mask = _check(call)
        if mask not in windows:
            windows[mask] = _window_of(mask, max_len, expected.device)
        specs.append(KvCacheSpec(call.keys.shape[1], call.keys.shape[2], windows[mask]))
        return _attend(call, windows[mask])

    batch.describe_masks(True)
    hidden = batch.hidden(token_ids, positions, examine)
    if not specs:
        raise NotBatchable("it doesn't use transformers' attention interface")
    if not logits_agree(batch.logits(hidden)[:-1], expected, model.dtype):
        raise NotBatchable("its results differ with our attention, as recurrent layers' do")
    batch.describe_masks(False)
    remaining = iter(specs)
    cache = {cache_name_of(batch.body) or "past_key_values": _cache_that_claims(far_position)}
    again = batch.hidden(token_ids, positions, lambda call: _attend(call, next(remaining).window), **cache)
    if not torch.equal(again, hidden):
        raise NotBatchable("it takes positions or states from its cache")
    return Probed(batch, specs, expected.shape[1], hidden.shape[1])


def _run_as_it_is(model: Any) -> tuple[TokenBatch, Tensor]:
    """Return the model's own logits. Its body is the outermost module that gives the last hidden states."""
    bodies: list[tuple[Any, type]] = []

    def note(module: Any, _: object, output: object) -> None:
        if module is not model and hasattr(output, "last_hidden_state"):
            bodies.append((module, type(output)))

    with torch.nn.modules.module.register_module_forward_hook(note):
        output = model(input_ids=torch.tensor([PROBE_TOKEN_IDS], device=model.device), use_cache=False)
    if not bodies or "position_ids" not in inspect.signature(bodies[-1][0].forward).parameters:
        raise NotBatchable("it takes no positions")
    return TokenBatch(model, *bodies[-1]), output.logits[0]


def _check(call: AttentionCall) -> Mask:
    """Refuse a call that asks for more than causal attention, and return its mask."""
    for name, value in call.options.items():
        if name not in _HARMLESS_OPTIONS and (isinstance(value, Tensor) or value):
            raise NotBatchable(f"its attention takes {name}")
    if call.keys.shape != call.values.shape:
        raise NotBatchable("its keys and values differ in size")
    if not isinstance(call.mask, Mask):
        raise NotBatchable("it makes its own attention mask")
    return call.mask


def _window_of(mask: Mask, max_len: int, device: torch.device) -> int | None:
    """Return how many tokens the mask lets each one see, or None for all. Any other pattern is refused."""
    keys = torch.arange(max_len, device=device)

    def row(query: int) -> Tensor:
        return mask.allows(keys[0], keys[0], keys[query], keys)

    window = int(row(max_len - 1).sum())
    for query in {*range(0, max_len, max(max_len // _MASK_ROWS - 1, 1)), min(window, max_len - 1), max_len - 1}:
        if not torch.equal(row(query), (keys <= query) & (keys > query - window)):
            raise NotBatchable("its attention mask is neither causal nor a sliding window")
    return window if window < max_len else None


def _attend(call: AttentionCall, window: int | None) -> Tensor:
    """What our kernels compute, for one sequence and then a lone token. Each token has a page of its own."""
    length = len(call.queries) - 1
    pages, rows, offsets, starts, counts = (
        torch.tensor(column, device=call.queries.device)
        for column in ([list(range(length)), [length] * length], [0, 1], [0, length], [0, 0], [length, 1])
    )
    layout = BatchLayout(pages, rows, offsets, starts, counts, 0, length)
    return reference.attention(layout, call.queries, call.keys[:, None], call.values[:, None], window, call.sinks)


def _cache_that_claims(num_tokens: int) -> Any:
    """Return a cache that holds nothing, but says that it holds so many tokens."""
    import transformers

    cache = transformers.DynamicCache()
    cache.get_seq_length = cache.get_query_offset = lambda *_, **__: num_tokens
    cache.update = lambda keys, values, *_, **__: (keys, values)
    return cache
