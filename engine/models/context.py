"""What a layer sees of the step that it runs in."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from stallwatch.engine.kernels.delta_net import Recurrence
from stallwatch.engine.kernels.fused import HeadNorm
from stallwatch.engine.models.image_inputs import StepImages


class ForwardContext(Protocol):
    """A step's tokens lie end to end, the decodes first. A step may be recorded in a CUDA graph, so a layer must
    read none of its tensors on the host.
    """

    @property
    def positions(self) -> Tensor:
        """[tokens]"""

    @property
    def is_long(self) -> Tensor | None:
        """[tokens]: whether the token's request uses LongRoPE's long factors. None if the model has none."""

    @property
    def grid_positions(self) -> Tensor | None:
        """[tokens, 1 or rotary_dim]: what M-RoPE turns by in place of `positions`. None if the model has none."""

    @property
    def images(self) -> StepImages | None: ...

    def attend(
        self,
        layer: int,
        heads: Tensor,
        rotation: Tensor | None,
        sinks: Tensor | None = None,
        norm: HeadNorm | None = None,
    ) -> Tensor:
        """Caches the new keys and values, and returns [tokens, query heads, head_dim].

        `heads`, `rotation` and `norm` are as `fused.rotate_and_store` takes them. A layer that shares another's
        cache passes only its queries, already rotated. sinks: [query heads] in float32.
        """

    def recur(self, layer: int, recurrence: Recurrence) -> Tensor:
        """Run a recurrent layer's kernel on its states, and return what it reads from them."""
