"""Brings what a plan says of images to the device. Every rank does this; only rank 0 has the tower."""

from __future__ import annotations

import torch
from torch import Tensor

from stallwatch.engine.models.causal_model import CausalModel
from stallwatch.engine.models.image_inputs import StepImages
from stallwatch.engine.scheduler.plan import StepPlan
from stallwatch.engine.worker.transfer import staged, upload


def step_images(plan: StepPlan, model: CausalModel) -> StepImages | None:
    if not (plan.image_runs and model.spec.vision):
        return None
    indices = [index for run in plan.image_runs for index in range(run.offset, run.offset + run.num_tokens)]
    (tokens,) = upload([indices], torch.int64, model.device)
    features = torch.frombuffer(bytearray().join(run.features for run in plan.image_runs), dtype=model.dtype)
    by_level = features.view(len(indices), -1, model.spec.hidden_size).to(model.device)
    return StepImages(plan.image_runs, model.spec.vision, tokens, by_level)


class GridPositions:
    """M-RoPE, in which each pair of a head turns by a token's time, row or column. For text the three are the same.

    An image takes fewer positions than it has tokens, so each request has an offset for the tokens after its images.
    """

    def __init__(self, axes: tuple[int, ...], num_rows: int, device: torch.device) -> None:
        self._axes = torch.tensor(axes + axes, device=device)
        self._offsets = torch.zeros(num_rows, dtype=torch.int64, device=device)

    def update(self, plan: StepPlan) -> None:
        if new_rows := [row for row, _ in plan.new_rows]:
            columns = new_rows, [plan.rope_offsets.get(row, 0) for row in new_rows]
            rows, offsets = upload(columns, torch.int64, self._offsets.device)
            self._offsets[rows] = offsets

    def of(self, positions: Tensor, token_rows: Tensor, plan: StepPlan | None) -> Tensor:
        """[tokens, 1], or [tokens, rotary_dim] if the plan has positions of its own."""
        shifted = (positions + self._offsets[token_rows])[:, None]
        if not (plan and plan.grid_positions):
            return shifted
        by_axis = shifted.repeat(1, 3)
        for offset, own in plan.grid_positions:
            by_axis[offset : offset + len(own)] = staged(own, torch.int64, shifted.device).to(shifted.device)
        return by_axis[:, self._axes]
