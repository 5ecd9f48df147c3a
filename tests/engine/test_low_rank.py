"""LoRA's kernels, against the plain products."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.engine.kernels.cpu.low_rank import CpuLowRank
from stallwatch.engine.kernels.low_rank import LowRankSizes, TorchLowRank


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from([torch.float32, torch.float16]),
    st.integers(1, 150),
    st.lists(st.integers(1, 200), min_size=1, max_size=3),
    st.lists(st.integers(-1, 2), min_size=1, max_size=9),
    st.sampled_from([1, 30]),
)
def test_both_kernels_add_each_tokens_own_product(dtype, num_inputs, widths, slots, repeats):
    torch.manual_seed(0)
    sizes, cpu, token_slots = LowRankSizes(3, 7, num_inputs, widths), torch.device("cpu"), torch.tensor(slots * repeats)
    kernels = CpuLowRank(sizes, dtype, cpu), TorchLowRank(sizes, torch.float32, cpu)
    x, y = torch.randn(len(token_slots), num_inputs), torch.randn(len(token_slots), sum(widths))
    expected = y.clone()
    for slot in range(3):
        for part, columns in enumerate(expected.split(widths, dim=1)):
            for rank in (7, (3 * slot + 4 * part) % 8):  # the second takes the place of the first
                a, b = torch.randn(rank, num_inputs).half().float(), torch.randn(widths[part], rank).half().float()
                for kernel in kernels:
                    kernel.fill(slot, part, a, b)
            columns += (token_slots == slot)[:, None] * (x @ a.T @ b.T)
    for kernel in kernels:
        torch.testing.assert_close(kernel.add(x, y.clone(), token_slots), expected, atol=1e-3, rtol=1e-4)
    alone = kernels[0].add(x[:1], y[:1].clone(), token_slots[:1])
    assert torch.equal(alone, kernels[0].add(x, y.clone(), token_slots)[:1])
