"""A step's plan as the columns of integers that go to the device, padded to a graph's fixed sizes if need be."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.engine.scheduler.plan import StepPlan

Columns = list[list[int]]


class StepShape(NamedTuple):
    num_tokens: int
    num_decodes: int
    num_chunks: int
    num_sampled: int

    @classmethod
    def of(cls, plan: StepPlan) -> StepShape:
        num_decodes = plan.counts.count(1)
        return cls(len(plan.token_ids), num_decodes, len(plan.counts) - num_decodes, len(plan.sampled))

    def holds(self, other: StepShape) -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))


def decode_columns(plan: StepPlan, sampled_rows: list[int], size: int, padding_row: int) -> Columns:
    """Token ids, rows, positions, and rows to sample: for a step in which each sequence has one token and gets one."""
    columns = (plan.token_ids, 0), (plan.rows, padding_row), (plan.starts, 0), (sampled_rows, padding_row)
    return [_padded(column, size, filler) for column, filler in columns]


def mixed_columns(plan: StepPlan, sampled_rows: list[int], shape: StepShape, padding_row: int) -> Columns:
    """By token: id, row, position. By sequence: row, offset, start, count. By sampled token: index, row, position."""
    offsets = [0, *itertools.accumulate(plan.counts)]
    token_rows: list[int] = []
    positions: list[int] = []
    for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
        token_rows += [row] * count
        positions += range(start, start + count)
    last_tokens = [offsets[sequence + 1] - 1 for sequence in plan.sampled]
    by_token = (plan.token_ids, 0), (token_rows, padding_row), (positions, 0)
    by_sequence = (plan.rows, padding_row), (offsets[:-1], 0), (plan.starts, 0), (plan.counts, 0)
    by_sampled = (last_tokens, 0), (sampled_rows, padding_row), ([positions[token] for token in last_tokens], 0)
    split = plan.counts.count(1)
    return [
        *(_padded(column, shape.num_tokens, filler) for column, filler in by_token),
        *(
            _padded(column[:split], shape.num_decodes, filler) + _padded(column[split:], shape.num_chunks, filler)
            for column, filler in by_sequence
        ),
        *(_padded(column, shape.num_sampled, filler) for column, filler in by_sampled),
    ]


def _padded(column: Sequence[int], size: int, filler: int) -> list[int]:
    return [*column, *[filler] * (size - len(column))]
