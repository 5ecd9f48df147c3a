"""Random inputs for the delta net's kernels."""

import itertools

import torch

from stallwatch.engine.kernels.delta_net import DeltaNetWeights, RecurrentBatch
from stallwatch.engine.kernels.layout import BatchLayout


def random_recurrent_batch(sequences, shape, dtype, device):
    """`sequences` holds (first new position, new tokens), single tokens first. `shape` is as in `DeltaNetSpec`.

    Slots are shuffled, one is nobody's, and those of new sequences hold NaNs. Heads range from no decay to total.
    """
    torch.manual_seed(0)
    (num_key_heads, num_heads, key_dim, value_dim, conv_width), (starts, counts) = shape, zip(*sequences, strict=True)
    channels = 2 * num_key_heads * key_dim + num_heads * value_dim
    slots = torch.randperm(len(sequences) + 1).tolist()[1:]
    offsets = [0, *itertools.accumulate(counts)][:-1]
    conv, state = torch.randn(len(slots) + 1, conv_width - 1, channels), torch.randn(len(slots) + 1, *shape[1:4])
    new = [slot for slot, start in zip(slots, starts, strict=True) if start == 0]
    conv[new] = state[new] = torch.nan
    rates = -torch.logspace(-3, 1.5, num_heads)
    weights = DeltaNetWeights(
        *(x.to(device) for x in (torch.randn(conv_width, channels), rates, torch.randn(num_heads)))
    )
    columns = torch.tensor([slots, offsets, starts, counts], device=device)
    layout = BatchLayout(columns, *columns, counts.count(1), max(counts))
    chunks = list(zip(offsets, counts, starts, slots, strict=True))[layout.num_decodes :]
    qkv = torch.randn(sum(counts), channels + num_heads * value_dim).to(device, dtype)[:, :channels]
    ba = 3 * torch.randn(sum(counts), 2 * num_heads).to(device, dtype)
    return weights, RecurrentBatch(layout, columns[0], chunks), qkv, ba, conv.to(device, dtype), state.to(device)
