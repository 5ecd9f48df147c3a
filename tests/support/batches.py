"""Random inputs for the attention kernels."""

import itertools

import torch

from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.scheduler.plan import PAGE_SIZE, pages_for


def random_batch(sequences, num_heads, num_kv_heads, head_dim, dtype, device, window=None):
    """`sequences` holds (first new position, new tokens), single tokens first.

    Pages and rows are shuffled, and a row's entries past its end or before its window are for a page of NaNs.
    """
    torch.manual_seed(0)
    starts, counts = zip(*sequences, strict=True)
    lengths = [pages_for(start + count) for start, count in sequences]
    pages = iter(torch.randperm(sum(lengths)).add(1).tolist())
    rows = torch.randperm(len(sequences)).tolist()
    table = torch.zeros(len(sequences), max(lengths) + 1, dtype=torch.int64)
    for row, start, length in zip(rows, starts, lengths, strict=True):
        first = max(start + 1 - window, 0) // PAGE_SIZE if window else 0
        table[row, first:length] = torch.tensor([next(pages) for _ in range(first, length)])
    keys, values = torch.randn(2, sum(lengths) + 1, PAGE_SIZE, num_kv_heads, head_dim).to(device, dtype)
    keys[0] = values[0] = torch.nan
    offsets = [0, *itertools.accumulate(counts)][:-1]
    columns = torch.tensor([rows, offsets, starts, counts], device=device)
    layout = BatchLayout(table.to(device), *columns, counts.count(1), max(counts))
    return layout, torch.randn(sum(counts), num_heads, head_dim).to(device, dtype), keys, values
