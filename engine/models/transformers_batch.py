"""Runs a transformers model on the tokens of many requests at once, with an attention of our choice.

transformers sees each token as a sequence of its own, so only that attention can carry anything between tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WITH_MASKS, _WITHOUT_MASKS = "stallwatch_masked", "stallwatch"


class NotBatchable(Exception):
    """The model does something that our attention doesn't. The message says what, in a few words."""


class Mask(NamedTuple):
    """Stands for a mask, which is never built."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Takes the indices of a batch, a head, a query and a key."""


class AttentionCall(NamedTuple):
    """What a layer gives transformers' `AttentionInterface`. The tensors are [tokens, heads, head_dim]."""

    module: Any
    queries: Tensor
    """Scaled so that only the usual division by the root of `head_dim` remains."""
    keys: Tensor
    values: Tensor
    sinks: Tensor | None
    mask: object
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]
"""Returns [tokens, heads, head_dim]."""


class TokenBatch:
    def __init__(self, model: Any, body: Any, output_type: type) -> None:
        """`body` is the module that ends in the last hidden states, and `output_type` is what it returns."""
        import transformers

        self.model, self.body = model, body
        self._output_type = output_type
        self._attentions = transformers.AttentionInterface
        transformers.AttentionMaskInterface.register(_WITH_MASKS, lambda mask_function, **_: Mask(mask_function))

    def describe_masks(self, describes: bool) -> None:
        """Whether each call gets its `Mask`. To make one, transformers reads the positions on the host."""
        self._implementation = _WITH_MASKS if describes else _WITHOUT_MASKS
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = self._implementation

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend, **cache: Any) -> Tensor:
        """[tokens] to [tokens, hidden]. `cache` is one of transformers', under the name that `body` has for it."""
        self._attentions.register(self._implementation, _as_interface(attend))
        try:
            inputs = {"input_ids": token_ids[:, None], "position_ids": positions[:, None]}
            hidden: Tensor = self.body(**inputs, use_cache=bool(cache), **cache).last_hidden_state
        finally:  # or the step's context, and the cache in it, would be kept alive
            self._attentions.register(self._implementation, None)
        return hidden[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the model with its body left out, since many scale or cap what their head returns."""
        self.body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[:, None])
        try:
            unread = torch.zeros(len(hidden), 1, dtype=torch.int64, device=hidden.device)
            logits: Tensor = self.model(input_ids=unread, use_cache=False).logits
        finally:
            del self.body.forward
        return logits[:, 0]


def _as_interface(attend: Attend) -> Callable[..., tuple[Tensor, None]]:
    def interface(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object = None,
        scaling: float | None = None,
        s_aux: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if {query.shape[2], key.shape[2], value.shape[2]} != {1}:
            raise NotBatchable("its attention looks at more than the tokens")
        queries, keys, values = query[:, :, 0], key[:, :, 0], value[:, :, 0]
        if scaling is not None and scaling != query.shape[-1] ** -0.5:
            queries = queries * (scaling * query.shape[-1] ** 0.5)
        sinks = None if s_aux is None else s_aux.float()
        return attend(AttentionCall(module, queries, keys, values, sinks, attention_mask, options))[:, None], None

    return interface
