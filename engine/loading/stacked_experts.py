"""Finds each expert's matrices in a checkpoint that keeps all experts of a layer in one tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from msgspec import Struct

from stallwatch.engine.loading.formats import Header
from stallwatch.engine.model_config.spec import ModelSpec

_ENDINGS = {  # of the stacked tensor, and of one expert's
    "": ".weight",
    ".weight": ".weight",
    "_bias": ".bias",
    "_blocks": ".weight_blocks",
    "_scales": ".weight_scales",
    "_scale": ".weight_scale",
    "_scale_inv": ".weight_scale_inv",
}


class ExpertView(Struct, frozen=True, array_like=True):
    """`tensor[expert]`, transposed if need be, and of that the rows `start:stop:step`."""

    expert: int
    transposed: bool
    rows: tuple[int, int, int]


def unstack(headers: Mapping[str, Header], spec: ModelSpec) -> Iterator[tuple[str, str, Header, ExpertView]]:
    """A stacked tensor's name, and a part of it as the tensor that it would be by itself."""
    experts = spec.experts
    if experts is None:
        return
    for block in map(spec.names.layer.format, experts.layers):
        up, down = f"{block}.{experts.stacked.up}", f"{block}.{experts.stacked.down}"
        # Publishers differ. One of the two may be square, but not both.
        hidden, inner = spec.hidden_size, experts.intermediate_size
        telling, shape = (down, [inner, hidden]) if hidden == 2 * inner else (up, [hidden, 2 * inner])
        is_transposed = telling in headers and headers[telling].shape[1:] == shape
        for stacked, names in ((up, experts.names.up), (down, (experts.names.down,))):
            for ending, own_ending in _ENDINGS.items():
                header = headers.get(stacked + ending)
                if header is None or header.shape[:1] != [experts.count]:
                    continue
                transposes = is_transposed and len(header.shape) == 3
                num_rows, *rest = header.shape[:0:-1] if transposes else header.shape[1:] or [1]
                for place, name in enumerate(names):
                    rows = _rows_of(place, len(names), num_rows, experts.stacked.interleaved)
                    own = replace(header, shape=[len(range(*rows)), *rest])
                    for number in range(experts.count):
                        own_name = f"{block}.{name.format(number)}{own_ending}"
                        yield stacked + ending, own_name, own, ExpertView(number, transposes, rows)


def _rows_of(place: int, count: int, num_rows: int, interleaved: bool) -> tuple[int, int, int]:
    if num_rows == 1:  # one scale for all
        return 0, 1, 1
    if interleaved:
        return place, num_rows, count
    return place * num_rows // count, -(-(place + 1) * num_rows // count), 1
