"""The collectives of CPU ranks that share a host."""

import pytest

from support.collective_ranks import run_ranks, through_gloo, through_shared_memory
from support.marks import slow


@pytest.mark.parametrize("size", [2, slow(3)])
def test_results_are_exact_and_a_rank_that_differs_or_never_comes_is_an_error(size, tmp_path):
    run_ranks(size, tmp_path, through_shared_memory)


@pytest.mark.slow
def test_all_ranks_use_gloo_if_one_cannot_share_memory(tmp_path):
    first, second = run_ranks(2, tmp_path, through_gloo, [{}, {"CC": "/no/compiler"}])
    assert "Shared memory can't be used (rank 1: a C compiler" in first and "can't be used" not in second
