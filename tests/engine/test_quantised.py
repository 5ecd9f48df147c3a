"""Checkpoints with 4-bit matrices or stacked experts, and what is refused. test_models.py runs some on two ranks."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels
from stallwatch.engine.kernels.four_bit import to_panels
from stallwatch.engine.loading.checkpoint import locate_tensors, read_json
from stallwatch.engine.loading.reader import WeightReader
from stallwatch.engine.model_config.parsing import choose_spec, parse_spec
from stallwatch.engine.model_config.sharding import shard_for, weight_table
from stallwatch.engine.scheduler.plan import EngineRequest
from stallwatch.engine.worker.cuda_graphs import CudaCapture, decode_shapes
from stallwatch.engine.worker.device_config import configure_device
from stallwatch.engine.worker.device_selection import capabilities_of
from stallwatch.engine.worker.memory import weight_bytes_of
from support.marks import slow
from support.models import fp8_copies, save_tiny_model
from support.quantised import FOUR_BIT_FORMS, four_bit_copies, rewritten_copy
from support.ranks import PROMPT, build_runner, load_as_a_rank, logits_along_prompt, run_requests

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its sizes are whole groups, as a real model's are."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return save_tiny_model(tmp_path_factory.mktemp("dense"), "llama-biased-tied", num_hidden_layers=1, **sizes)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """None of its sizes is."""
    return save_tiny_model(tmp_path_factory.mktemp("sparse"), "qwen3-moe", moe_intermediate_size=44)


def reader_of(folder, rank=0, num_ranks=1, rounding=None):
    spec = parse_spec(read_json(folder / "config.json"))
    table = weight_table(spec, shard_for(spec, rank, num_ranks))
    return table, WeightReader(table, locate_tensors(folder, spec), torch.float32, torch.device("cpu"), bool, rounding)


def assert_same_slices(folder, plain, num_ranks):
    for rank in range(num_ranks):
        (table, reader), (_, expected) = (reader_of(each, rank, num_ranks) for each in (folder, plain))
        for name in table:
            assert torch.equal(reader.tensor(name), expected.tensor(name)), (name, rank)


@pytest.mark.parametrize("form", FOUR_BIT_FORMS)
def test_every_rank_reads_exactly_the_values_that_the_codes_stand_for(dense, sparse, tmp_path, form):
    for model, num_ranks in ((dense, 1), (dense, 2), (sparse, 3)):
        assert_same_slices(*four_bit_copies(model, tmp_path / str(num_ranks), form), num_ranks)


@pytest.mark.parametrize(("form", "bits"), [("gptq", 4 + 16 / 128), ("awq", 4 + 24 / 64), ("gptq-act-order", 4.75)])
def test_a_matrix_takes_no_more_memory_than_its_codes_scales_and_zero_points(dense, tmp_path, form, bits):
    panels = to_panels(reader_of(four_bit_copies(dense, tmp_path, form)[0])[1].matrices("0.up"))
    tensors = [each for each in (panels.words, panels.scales, panels.zeros) if each is not None]
    assert 8 * sum(each.nbytes for each in tensors) == bits * 2 * 256 * 128


@pytest.mark.parametrize("kernels", [torch_kernels(), float32_cpu_kernels()[0]], ids=["torch", "c"])
def test_plain_and_4_bit_parts_of_one_matrix_and_a_4_bit_head_work_together(sparse, tmp_path, kernels):
    narrow, wide = four_bit_copies(sparse, tmp_path, "gptq-act-order", r".*(q_proj|v_proj|experts.*|gate|head)\.weight")
    torch.testing.assert_close(logits_along_prompt(narrow, kernels), logits_along_prompt(wide), atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", [slow("awq"), slow("gptq-act-order")])
def test_4_bit_experts_give_the_cpus_tokens_in_a_cuda_graph(cuda, sparse, tmp_path, form):
    narrow, wide = four_bit_copies(sparse, tmp_path, form)
    runner, requests = build_runner(narrow, cuda, device="cuda"), [EngineRequest(n, PROMPT[n:4], 3) for n in range(2)]
    runner.capture_graphs(decode_shapes(2)[1:], CudaCapture(), lambda: None)
    assert run_requests(runner, requests) == run_requests(build_runner(wide, torch_kernels()), requests)


def test_the_memory_plan_counts_only_the_matrices_that_are_quantised(dense, tmp_path):
    narrow, _ = four_bit_copies(dense, tmp_path, "gptq", r".*mlp.*\.weight")
    spec, cpu = parse_spec(read_json(narrow / "config.json")), torch.device("cpu")
    device_config, table = configure_device(EngineConfig("m"), spec, cpu, 1, capabilities_of(cpu)), reader_of(narrow)[0]
    more = weight_bytes_of(table, device_config, locate_tensors(narrow, spec)) - weight_bytes_of(table, device_config)
    assert more == 3 * 128 * 128 * (32 - 4.25) / 8  # attention's matrices


def test_rounding_at_load_is_to_the_nearest_of_16_steps_on_any_number_of_ranks(dense):
    exact, rounded = (reader_of(dense, rounding=each)[1].tensor("0.down") for each in (None, "int4"))
    low, high = exact.view(128, -1, 32).aminmax(dim=2, keepdim=True)
    in_steps = (rounded - exact).view(128, -1, 32).abs() / ((high - low) / 15)
    assert 0.2 < in_steps.mean() < 0.3 and in_steps.max() < 0.6  # a scale has only 8 bits
    assert torch.equal(torch.cat([reader_of(dense, n, 3, "int4")[1].tensor("0.down") for n in range(3)], 1), rounded)


@pytest.mark.parametrize("model", ["dense", "sparse"], ids=["tied", "untied"])
def test_on_the_cpu_int4_rounds_the_head_to_8_bits_but_a_quantised_checkpoint_keeps_its_own(request, tmp_path, model):
    def error_of_logits(folder, **options):
        decoder = load_as_a_rank(folder, device="cpu", max_model_len=64, **options).model
        weight = reader_of(folder)[1].tensor("embedding" if decoder.spec.tied_embeddings else "head")
        return ((decoder.logits(torch.eye(weight.shape[1])).T - weight).abs().amax(1) / weight.abs().amax(1)).max()

    plain = request.getfixturevalue(model)
    assert 1 / 300 < error_of_logits(plain, quantization="int4") < 1 / 253
    assert error_of_logits(four_bit_copies(plain, tmp_path, "gptq")[0], quantization="int4") < 1e-6


def stacked(tensors, count, transposed, ending=""):
    for layer in {name.partition(".mlp.experts.")[0] for name in tensors if ".mlp.experts." in name}:
        for target, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            names = ([f"{layer}.mlp.experts.{n}.{part}.weight{ending}" for part in parts] for n in range(count))
            whole = torch.stack([torch.cat([tensors.pop(name) for name in each]) for each in names])
            tensors[f"{layer}.mlp.experts.{target}{ending}"] = whole.mT if transposed else whole
    return tensors


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [24, 48])  # one of the two tensors is square
def test_stacked_experts_are_found_either_way_round(tmp_path, inner, transposed):
    model = save_tiny_model(tmp_path / "model", "qwen3-moe", moe_intermediate_size=inner)
    tensors = stacked(load_file(model / "model.safetensors"), 5, transposed)
    assert_same_slices(rewritten_copy(model, tmp_path / "stacked", tensors), model, 2)


def test_stacked_experts_may_be_in_fp8_blocks(tmp_path):
    narrow, wide = fp8_copies(
        save_tiny_model(tmp_path / "model", "qwen3-moe", moe_intermediate_size=32), tmp_path, "block"
    )
    tensors = {
        name: each for name, each in load_file(narrow / "model.safetensors").items() if "input_scale" not in name
    }
    tensors = stacked(stacked(tensors, 5, True), 5, True, "_scale_inv")
    assert_same_slices(rewritten_copy(narrow, tmp_path / "stacked", tensors), wide, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qzeros": None}, "up_proj.qweight in .* has no qzeros"),
        ({"scales": torch.ones(3, 256)}, r"up_proj.scales .* \[3, 256\].* implies \[4, 256\]"),
        ({"qweight": torch.ones(16, 256).char()}, "is in I8"),
        ({"g_idx": torch.full((128,), 4)}, "g_idx .* no scale"),
    ],
)
def test_a_damaged_4_bit_matrix_is_named(dense, tmp_path, changes, message):
    narrow, _ = four_bit_copies(dense, tmp_path, "gptq-act-order")
    tensors = load_file(narrow / "model.safetensors") | {f"{UP}.{ending}": each for ending, each in changes.items()}
    damaged = rewritten_copy(narrow, tmp_path / "damaged", {n: each for n, each in tensors.items() if each is not None})
    with pytest.raises(SetupError, match=message):
        reader_of(damaged)[1].matrices("0.up")


def test_the_zero_biases_that_autogptq_saved_are_passed_over(sparse, tmp_path):
    narrow, wide = four_bit_copies(sparse, tmp_path, "gptq")
    tensors = load_file(narrow / "model.safetensors") | {f"{UP}.bias": torch.zeros(101)}
    assert_same_slices(rewritten_copy(narrow, tmp_path / "old", tensors), wide, 1)


def test_experts_that_are_quantised_differently_are_refused(sparse, tmp_path):
    narrow, _ = four_bit_copies(sparse, tmp_path, "awq", r".*experts\.[012]\..*")
    with pytest.raises(SetupError, match="experts of layer 1 are not all quantised alike"):
        build_runner(narrow, torch_kernels())


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (compressed(type="float", num_bits=4, strategy="tensor_group"), "NVFP4"),
        (compressed(type="int", num_bits=8, strategy="channel"), "int8 by channel"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt, NVFP4"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 8}, "gptq, 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "GEMV layout"),
    ],
)
def test_another_format_is_refused_by_name(dense, given, named):
    with pytest.raises(SetupError, match=f"quantised .*{named}.* AWQ or GPTQ .* --quantization int4"):
        parse_spec(read_json(dense / "config.json") | {"quantization_config": given})


def test_the_flag_must_name_the_checkpoints_format(dense):
    plain = read_json(dense / "config.json")
    awq = plain | {"quantization_config": FOUR_BIT_FORMS["awq"].config}
    for raw, flag in ((awq, None), (awq, "awq"), (awq, "awq_marlin"), (plain, "int4"), (plain, "fp8")):
        choose_spec(raw, Path(), EngineConfig("m", quantization=flag))
    for raw, flag in ((awq, "gptq"), (awq, "fp8"), (plain, "awq")):
        with pytest.raises(SetupError, match=f"not in the {flag} format.* Leave out --quantization"):
            choose_spec(raw, Path(), EngineConfig("m", quantization=flag))
