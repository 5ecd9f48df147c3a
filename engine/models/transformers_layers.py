"""Puts our linear layers, experts and RMS norms into a transformers model, in place of its own."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stallwatch.engine.kernels.fused import Fused
from stallwatch.engine.kernels.linear import Linear, LinearFactory
from stallwatch.engine.kernels.products import GroupedLinear, Matrix, Products, Routing

Round = Callable[[Tensor], Matrix]
"""Quantises a matrix, if that was asked for."""
_ROUTER = re.compile(r"(^|[._])(router|gate$)")
_EXPERT_MATRICES = ("gate_up_proj", "down_proj")
_WIDENED_VALUES = 1 << 18  # at a time, so that they stay in a cache


class Layers:
    """Takes the matrices out of a model, which then computes in `dtype` however they are stored.

    Until `pack`, it multiplies them in plain torch and rounds nothing, so that results can be compared closely.
    """

    def __init__(self, model: Any, dtype: torch.dtype, on_progress: Callable[[], None]) -> None:
        self._model, self._on_progress = model, on_progress
        self._linears: dict[str, tuple[nn.Module, Tensor]] = {}
        self._experts: list[tuple[Any, list[Tensor]]] = []
        stored_dtype = model.dtype
        for name, module in model.named_modules():
            if type(module) is nn.Linear:  # a subclass may do more
                self._linears[name] = module, _take(module, "weight", dtype)
            elif type(module) is nn.Embedding and module.max_norm is None:
                table = _take(module, "weight", dtype)
                module.forward = functools.partial(_embed, table, dtype)  # type: ignore[method-assign]
            elif self._can_replace_experts(module):
                self._experts.append((module, [_take(module, matrix, dtype) for matrix in _EXPERT_MATRICES]))
        if stored_dtype != dtype:
            model.to(dtype)
        for module, weight in self._linears.values():
            _set_linear(module, self._widening_linear(weight, _bias_of(module, "bias")))
        for module, matrices in self._experts:
            module.forward = _Experts(module, matrices, Products(), self._widening_linear, lambda matrix: matrix)

    def pack(self, products: Products, make_linear: LinearFactory, make_head: LinearFactory, round_: Round) -> None:
        """Give each matrix its fast form, and let go of the stored one. The head and the routers are not rounded."""
        head = self._model.get_output_embeddings()
        while self._linears:
            name, (module, weight) = self._linears.popitem()
            matrix = weight if module is head or _ROUTER.search(name) else round_(weight)
            plain = make_head if module is head else make_linear
            _set_linear(module, products.linear(matrix, _bias_of(module, "bias"), plain))
            self._on_progress()
        while self._experts:
            module, matrices = self._experts.pop()
            module.forward = _Experts(module, matrices, products, make_linear, round_)
            self._on_progress()

    def _widening_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        def multiply(x: Tensor) -> Tensor:
            self._on_progress()
            if weight.dtype == x.dtype:
                return F.linear(x, weight, bias)
            blocks = torch.split(weight, max(_WIDENED_VALUES // weight.shape[1], 1))
            product = torch.cat([F.linear(x, block.to(x.dtype)) for block in blocks], dim=1)
            return product if bias is None else product + bias

        return multiply

    def _can_replace_experts(self, module: Any) -> bool:
        """Return whether it is a stack of experts, and gives the results that ours would."""
        matrices = [getattr(module, name, None) for name in _EXPERT_MATRICES]
        if not (all(isinstance(matrix, nn.Parameter) for matrix in matrices) and hasattr(module, "_apply_gate")):
            return False
        ups = module.gate_up_proj
        x = _noise(ups.shape[1 if module.is_transposed else 2], ups)
        chosen = torch.tensor([[0, len(ups) - 1]] * len(x), device=x.device)
        shares = x.new_tensor([[0.75, 0.25]] * len(x))
        ours = _Experts(module, [ups, module.down_proj], Products(), self._widening_linear, lambda matrix: matrix)
        return _are_close(ours(x, chosen, shares), module(x, chosen, shares))


class _Experts:
    """Takes what the `forward` of transformers' stacked experts takes."""

    def __init__(
        self, module: Any, matrices: list[Tensor], products: Products, make_linear: LinearFactory, round_: Round
    ) -> None:
        def grouped(stack: Tensor, name: str) -> GroupedLinear:
            by_expert = [round_(matrix.T if module.is_transposed else matrix) for matrix in stack]
            return products.grouped_linear(by_expert, _bias_of(module, f"{name}_bias"), make_linear)

        self._up, self._down = map(grouped, matrices, _EXPERT_MATRICES)
        self._activate, self._combine = module._apply_gate, products.combine
        self._numbers = torch.arange(len(matrices[0]) + 1, device=matrices[0].device)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.long().contiguous()
        experts, order = chosen.flatten().sort(stable=True)
        routing = Routing(top_k_weights.float().contiguous(), chosen, order, torch.searchsorted(experts, self._numbers))
        activated = self._activate(self._up(hidden_states.contiguous(), routing))
        return self._combine(self._down(activated.contiguous(), routing), routing)


def fuse_norms(model: Any, fused: Fused) -> None:
    """Give our kernel to each module that turns out to compute an RMS norm. Each family has a class of its own."""
    for module in model.modules():
        weight = getattr(module, "weight", None)
        eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not (isinstance(weight, Tensor) and weight.dim() == 1 and isinstance(eps, float)):
            continue
        if len(inspect.signature(module.forward).parameters) > 1:
            continue
        x = _noise(len(weight), weight)
        x[0] *= eps**0.5  # so that `eps` matters too
        for factors in weight, weight.float() + 1:
            if _are_close(torch.rms_norm(x.float(), weight.shape, factors.float(), eps), module(x)):
                module.forward = functools.partial(_norm, fused, factors, eps)
                break


def _norm(fused: Fused, weight: Tensor, eps: float, x: Tensor) -> Tensor:
    return fused.add_and_norm(x.reshape(-1, len(weight)).contiguous(), None, weight, eps).view(x.shape)


def _take(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Leave NaN in a weight's place, in no memory. A model may still read its type, and one that reads more shows."""
    weight: Tensor = getattr(module, name).data
    stand_in = weight.new_full((), torch.nan, dtype=dtype).expand(weight.shape)
    setattr(module, name, nn.Parameter(stand_in, requires_grad=False))
    return weight


def _bias_of(module: nn.Module, name: str) -> Tensor | None:
    bias: Tensor | None = getattr(module, name, None)
    return None if bias is None else bias.data


def _set_linear(module: nn.Module, linear: Linear) -> None:
    def forward(x: Tensor) -> Tensor:
        product = linear(x.reshape(-1, x.shape[-1]).contiguous())
        return product.view(*x.shape[:-1], product.shape[1])

    module.forward = forward


def _embed(table: Tensor, dtype: torch.dtype, token_ids: Tensor) -> Tensor:
    return F.embedding(token_ids, table).to(dtype)


def _noise(width: int, like: Tensor) -> Tensor:
    """Return a few rows whose mean isn't 0 and whose size grows along them, so that kinds of norm differ."""
    noise = torch.randn(2, width, generator=torch.Generator().manual_seed(0))
    return ((noise + 1) * torch.linspace(0.2, 1, width)).to(like)


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = 1e-5 if theirs.dtype == torch.float32 else 3e-2
    errors = (ours.float() - theirs.float()).norm(dim=1)
    return bool((errors <= tolerance * theirs.float().norm(dim=1)).all())
