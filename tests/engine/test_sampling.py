"""Each sampler against the reference. Triton runs on the GPU if there is one, else in its interpreter."""

import pytest
import torch

from stallwatch.engine.kernels import reference
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels, triton_kernels
from stallwatch.engine.kernels.sampling_state import SamplingState, Settings
from stallwatch.engine.worker.results import Scores, has_finite_logits
from support.marks import slow


@pytest.fixture(params=["torch", "c", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "triton":
        return triton_kernels(num_multiprocessors=16), "cuda" if torch.cuda.is_available() else "cpu"
    return torch_kernels() if request.param == "torch" else float32_cpu_kernels()[0], "cpu"


def draw(backend, logits, settings, seeds, positions, prompt=(), generated=()):
    kernels, device = backend
    state, rows = SamplingState.allocate(len(seeds), len(logits), device), torch.arange(len(seeds), device=device)
    before = torch.tensor([2 * generated.count(token) + (token in prompt) for token in range(len(logits))]).to(device)
    state.settings[:], state.occurrences[:] = torch.tensor(settings), before
    state.seeds[rows.flip(0)] = torch.tensor(seeds, device=device)
    logits = logits.to(device).expand(len(seeds), -1)
    tokens = kernels.sample(logits, state, rows.flip(0), torch.tensor(positions, device=device))
    assert torch.equal(state.last_tokens.flip(0), tokens)
    counted = 2 * settings.has_penalties * torch.nn.functional.one_hot(tokens, logits.shape[1])
    assert torch.equal(state.occurrences.flip(0), before + counted)
    return tokens.cpu()


def test_temperature_0_takes_the_first_of_the_best(backend):
    logits = torch.randn(5000)
    logits[[4100, 4200, 4999]] = 9
    assert draw(backend, logits, Settings(0, 0.5), [1, 2], [0, 0]).tolist() == [4100, 4100]
    assert draw(backend, logits, Settings(repetition_penalty=1.1), [1], [0], prompt=[4100]).tolist() == [4200]
    assert draw(backend, logits, Settings(presence_penalty=1), [1], [0], [4200], [4100]).tolist() == [4200]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        slow(Settings(1), 240),
        slow(Settings(2, 0.7), 240),
        (Settings(0.5, 1e-6), 20),
        slow(Settings(2, min_p=0.5), 240),
        slow(Settings(2, 0.8, 5, 0.1, 1.5, 0.4, 0.3), 240),
    ],
)
def test_samples_follow_the_reference_distribution(backend, settings, count):
    logits, history = torch.tensor([0.3, 2.0, -1.0, 1.2, 1.0, -0.2, -torch.inf, 0.1, 0.6]), ([3, 5], [1, 1, 1, 8])
    tokens = draw(backend, logits, settings, [n % 20 for n in range(count)], [n // 20 for n in range(count)], *history)
    expected = reference.sampling_probabilities(logits, settings, *history)
    observed = tokens.bincount(minlength=len(logits)) / count
    assert ((observed - expected).abs() <= 3.5 * (expected * (1 - expected) / count).sqrt()).all()


@pytest.mark.parametrize(
    ("best", "top_k"), [slow([5, 6, 7], 3), ([5, 2053, 4101, 6, 2054], 4), slow(list(range(0, 4400, 2)), 2100)]
)
def test_top_k_cuts_exactly_wherever_the_best_lie(backend, best, top_k):
    """The nucleus is a share of what top-k leaves, so with one token more or less it would end elsewhere."""
    logits = torch.full((4500,), -3.0) - torch.rand(4500) / 1000
    logits[best] = -2 - torch.arange(len(best)) / 10_000
    share = float(logits[best[:top_k]].double().softmax(0)[0])
    for top_p, expected in ((0.9999 * share, best[:1]), (1.0001 * share, best[:2])):
        tokens = draw(backend, logits, Settings(1, top_p, top_k), list(range(8)), [0] * 8)
        assert set(tokens.tolist()) == set(expected)


def test_a_sample_depends_on_seed_and_position_but_not_on_the_batch(backend):
    logits, settings = torch.zeros(3000), Settings(1, 0.9)
    first = draw(backend, logits, settings, [7, 7, 8, 2**63 - 1], [0, 1, 0, 5]).tolist()
    assert len(set(first)) == 4
    assert draw(backend, logits, settings, [8, 7], [0, 1]).tolist() == [first[2], first[1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_yield_some_valid_token(backend):
    assert 0 <= draw(backend, torch.full((10,), torch.nan), Settings(1, 0.5, 3, 0.1), [0], [0]).item() < 10


@pytest.mark.parametrize(
    "settings",
    [Settings(1), Settings(0.7, 0.9), Settings(1.5, top_k=300), Settings(2, 0.8, 200, 0.01, 1.5, 0.4, 0.3)],
    ids=["plain", "top-p", "top-k", "all"],
)
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_many_samples_of_the_c_kernel_fit_the_distribution_over_several_blocks(settings, varies):
    count, logits = 10_000, 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    history = logits.topk(9).indices.tolist(), logits.topk(3).indices.tolist() * 2
    keys = [list(range(count)), [5] * count][:: 1 if varies == "seed" else -1]
    observed = draw((float32_cpu_kernels()[0], "cpu"), logits, settings, *keys, *history).bincount(minlength=700)
    expected = count * reference.sampling_probabilities(logits, settings, *history)
    assert not observed[expected == 0].any()
    common = expected > 5
    chi_squared, degrees = ((observed - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_squared < degrees + 4 * (2 * degrees).sqrt()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [Settings(), Settings(1e-38, 0.5), Settings(100, 0.9, 5)])
def test_a_mask_that_leaves_one_token_gives_that_token(backend, settings):
    logits = torch.full((600,), -torch.inf)
    logits[599] = -1e4
    assert draw(backend, logits, settings, [0, 1], [0, 0]).tolist() == [599, 599]


@pytest.mark.parametrize("vocab_size", [259, 384, 4096])
@pytest.mark.parametrize("count", [0, 1, 20])
def test_scores_have_the_likeliest_tokens_and_the_rank(backend, vocab_size, count):
    kernels, device = backend
    logits, tokens = 4 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(0)), torch.arange(5)
    logprobs, ids = logits.double().log_softmax(-1).sort(descending=True)
    for row, scores in enumerate(Scores(kernels.score, logits.to(device), tokens.to(device), [count] * 5).read()):
        assert (scores.top_ids, ids[row, scores.rank - 1]) == (ids[row, :count].tolist(), row)
        expected = [*logprobs[row, :count].tolist(), float(logprobs[row, scores.rank - 1])]
        assert [*scores.top, scores.chosen] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("odd_one", [-torch.inf, torch.inf, torch.nan])
def test_scores_of_logits_that_are_not_finite(backend, odd_one):
    kernels, device = backend
    logits = torch.full((1, 300), -torch.inf, device=device)
    logits[0, 1], logits[0, 270] = odd_one, 3
    (scores,) = Scores(kernels.score, logits, torch.tensor([5], device=device), [4]).read()
    assert has_finite_logits(scores) == (odd_one < 0) and max(scores.top_ids) < 300
    if odd_one < 0:
        assert (scores.top, scores.chosen, scores.rank) == ([0, -9999, -9999, -9999], -9999, 2)
        assert scores.top_ids[0] == 270 and len(set(scores.top_ids)) == 4
