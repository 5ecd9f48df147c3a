"""LoRA adapters in one rank and in `LLM`, against PEFT."""

import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from stallwatch.engine import LLM, LoRARequest, RequestError, SamplingParams, SetupError
from stallwatch.engine.config import EngineConfig, ServerConfig
from stallwatch.engine.frontend.adapters import Adapters, SentAdapters
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.model_config.spec import TransformersSpec
from stallwatch.engine.scheduler.adapters import Adapter
from stallwatch.engine.scheduler.plan import EngineRequest, Sampling, StepResult
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.messages import ForgetAdapter
from support.adapters import assert_equals_peft, run_with_adapters, save_adapter, save_adapters, with_peft
from support.drafts import Oracle, always
from support.marks import slow
from support.models import reference_greedy, save_tiny_model
from support.quantised import four_bit_copies
from support.ranks import PROMPT, build_runner, outputs_of

STACKED = ("gpt2", "phi3-window", "qwen3-next", "qwen3.5-with-vision", "gemma4-shared-kv")
QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return save_adapters(tiny_model, tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def loader(tiny_model):
    return Adapters(EngineConfig("m", enable_lora=True), parse_spec(read_json(tiny_model / "config.json")))


@pytest.mark.parametrize("kernels", [torch_kernels(), float32_cpu_kernels()[0]], ids=["torch", "c"])
def test_adapters_and_the_base_model_share_batches_and_equal_peft(tiny_model, adapters, kernels):
    runner = build_runner(tiny_model, kernels, has_lora=True)
    assert_equals_peft(run_with_adapters(runner, tiny_model, adapters), tiny_model, adapters)
    assert runner._cpu_graphs is None or runner._cpu_graphs.serves(1), "the decodes were not replayed"


def test_drafts_are_verified_with_their_requests_adapter(tiny_model, adapters, loader):
    runner = build_runner(tiny_model, float32_cpu_kernels()[0], has_lora=True)
    chosen = enumerate([loader.read("a", adapters / "wide"), None])
    requests = [EngineRequest(n, PROMPT[:9], 16, sampling=Sampling(num_logprobs=0), adapter=own) for n, own in chosen]
    plain = outputs_of(runner, requests)
    oracle = Oracle(lambda request: [output.token_id for output in plain[request.request_id]])
    for actual, expected in zip(outputs_of(runner, requests, speculator=always(oracle, 4)), plain, strict=True):
        assert [(each.token_id, each.logprobs) for each in actual] == [
            (each.token_id, each.logprobs) for each in expected
        ]
        assert any(output.num_accepted_tokens for output in actual)


def test_adapters_on_4_bit_weights_equal_peft(tiny_model, adapters, tmp_path):
    narrow, wide = four_bit_copies(tiny_model, tmp_path, "gptq-act-order")
    runner = build_runner(narrow, torch_kernels(), has_lora=True)
    assert_equals_peft(run_with_adapters(runner, narrow, adapters), wide, adapters)


@pytest.mark.slow
def test_stacked_transposed_and_4_bit_matrices_equal_peft_on_one_rank_and_two(tmp_path):
    models = [save_tiny_model(tmp_path / name, name) for name in (*STACKED, "qwen2-one-kv-head")]
    plain = {model: model for model in models}
    narrow, plain[narrow] = four_bit_copies(models[-1], tmp_path / "4-bit", "gptq-act-order")
    for model in plain:
        save_adapters(plain[model], model / "adapters")
    options = {"cwd": Path(__file__).parents[1], "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
    command = [sys.executable, "-m", "support.adapters"]
    ranks = [subprocess.Popen([*command, str(rank), "2", tmp_path, *plain], **options) for rank in range(2)]
    try:
        for model in plain:
            runner = build_runner(model, float32_cpu_kernels()[0], has_lora=True)
            results = run_with_adapters(runner, model, model / "adapters")
            assert_equals_peft(results, plain[model], model / "adapters", 5e-3 if model == narrow else 2e-4)
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = torch.load(tmp_path / "0.pt")
    for model in plain:
        assert_equals_peft(results[str(model)], plain[model], model / "adapters", 2e-4)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 20)), min_size=1, max_size=12), st.integers(1, 3))
def test_every_request_ends_and_each_step_finds_its_adapters_in_their_slots(orders, num_slots):
    scheduler = Scheduler(6, 4, 16, cache_prefixes=True, max_loras=num_slots)
    known = [None, *(Adapter(number, bytes([number]) * 32) for number in range(4))]
    for number, (which, max_tokens) in enumerate(orders):
        scheduler.add(EngineRequest(number, PROMPT[:20], max_tokens, adapter=known[which]))
    in_slot, slot_of_row = {None: None}, {}
    while step := scheduler.schedule():
        plan = step.plan
        in_slot |= dict(plan.new_adapters)
        slot_of_row |= {row: plan.adapter_slots.get(row) for row, _ in plan.new_rows}
        for sequence, number in zip(plan.sampled, step.sampled_request_ids, strict=True):
            assert in_slot[slot_of_row[plan.rows[sequence]]] is known[orders[number][0]]
        scheduler.complete(step, StepResult([7] * len(plan.sampled)))
    assert not scheduler.has_requests and set(in_slot) <= {None, *range(num_slots)}


def test_the_ranks_get_an_adapters_weights_once_and_forget_them_with_the_api_server(loader, adapters):
    messages = []
    sent, request = SentAdapters(messages.append), EngineRequest(0, [1], 1, adapter=loader.read("a", adapters / "wide"))
    assert [bool(sent.without_known_weights(request).adapter.updates) for _ in range(2)] == [True, False]
    assert not messages
    expected = [ForgetAdapter(request.adapter.adapter_id)]
    del request
    gc.collect()
    assert messages == expected


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "`use_dora` is true"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save`"),
        ({"init_lora_weights": "olora"}, '`init_lora_weights` is "olora"'),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds base_model.model.lm_head"),
        ({"target_modules": ["embed_tokens"]}, "holds base_model.model.model.embed_tokens"),
        ({"r": 17}, "rank 17, and --max-lora-rank is 16"),
    ],
)
def test_an_adapter_that_we_cannot_apply_in_full_is_refused_by_name(tiny_model, loader, tmp_path, options, named):
    with pytest.raises(SetupError, match=f"adapter `mine`.*{named}"):
        loader.read("mine", save_adapter(tiny_model, tmp_path, **options))


@pytest.mark.parametrize(
    ("options", "tensors", "named"),
    [
        ({"peft_type": "IA3"}, {}, '`peft_type` is "IA3"'),
        ({"of_a_later_peft": 2}, {}, "`of_a_later_peft` is 2"),
        ({"lora_alpha": "high"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "`alpha_pattern`"),
        ({}, {QUERY.format("B"): None}, "lacks .*q_proj.lora_B"),
        ({}, {QUERY.format("A"): torch.ones(9, 47)}, r"needs \[rank, 48\]"),
        ({}, {QUERY.format("A"): torch.ones(9, 48).char()}, "is in I8"),
        ({}, {QUERY.format("B"): torch.full((48, 9), torch.nan).bfloat16()}, "q_proj.lora_B.* NaN"),
        ({}, {QUERY.format("A").replace(".0.", ".2."): torch.ones(9, 48)}, "holds .*layers.2"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused_by_name(loader, adapters, tmp_path, options, tensors, named):
    folder = shutil.copytree(adapters / "wide", tmp_path / "changed")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(read_json(config) | options), encoding="utf-8-sig")
    save_file({name: value for name, value in (load_file(weights) | tensors).items() if value is not None}, weights)
    with pytest.raises(SetupError, match=named):
        loader.read("mine", folder)


def test_an_adapter_is_found_in_the_hubs_cache_and_missing_files_are_named(tiny_model, adapters, tmp_path):
    spec = parse_spec(read_json(tiny_model / "config.json"))
    loader = Adapters(EngineConfig("m", enable_lora=True, download_dir=str(tmp_path)), spec)
    folder = shutil.copytree(adapters / "wide", tmp_path / "models--org--tuned/snapshots/abc")
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text("abc")
    assert loader.read("a", "org/tuned").digest == loader.read("b", adapters / "wide").digest
    os.truncate(folder / "adapter_model.safetensors", 9000)
    for location, named in {folder: "truncated", tmp_path: "no adapter_config", "org/other": "hf download"}.items():
        with pytest.raises(SetupError, match=named):
            loader.read("a", location)
    for location in ("/no/such/folder", "a\0b", "~nobody-at-all/x", "x" * 4000, ""):
        with pytest.raises(SetupError, match="adapter `a`"):
            loader.read("a", location)


def test_options_that_cannot_work_are_refused():
    engine = EngineConfig("m", enable_lora=True)
    named = ServerConfig(engine, lora_modules=["a=x=y", '{"name": "b", "path": "z"}']).named_adapters()
    assert named == {"a": "x=y", "b": "z"}
    for modules, problem in ((["a"], "NAME=FOLDER"), (["{"], "NAME"), (["a=x", "a=y"], "taken"), (["m=x"], "taken")):
        with pytest.raises(SetupError, match=problem):
            ServerConfig(engine, lora_modules=modules)
    with pytest.raises(SetupError, match="needs --enable-lora"):
        ServerConfig(EngineConfig("m"), lora_modules=["a=x"])
    with pytest.raises(SetupError, match="runs through transformers"):
        Adapters(engine, TransformersSpec("m", "it is foreign", "float32"))
    with pytest.raises(RequestError, match="enable_lora=True"):
        Adapters(EngineConfig("m"), TransformersSpec("m", "", "float32")).for_prompts(LoRARequest("a", 1, "x"), 1)


@pytest.mark.parametrize("num_ranks", [1, slow(2)])
def test_llm_takes_lora_requests_and_caches_prefixes_by_adapter(tiny_model, adapters, tmp_path, num_ranks):
    folders = [adapters / "wide", None, adapters / "narrow", shutil.copytree(adapters / "sparse", tmp_path / "own")]
    expected = [reference_greedy(with_peft(tiny_model, folder), PROMPT, 6) for folder in folders]
    assert len(set(map(tuple, expected))) == 4
    loras = [folder and LoRARequest(folder.name, number, str(folder)) for number, folder in enumerate(folders, 1)]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, n=2)
    with LLM(tiny_model, device="cpu", enable_lora=True, max_loras=2, tensor_parallel_size=num_ranks) as llm:
        for num_cached in (0, 32):
            results = llm.generate([PROMPT] * 4, params, lora_request=loras)
            assert [[choice.token_ids for choice in each.outputs] for each in results] == [
                [own] * 2 for own in expected
            ]
            assert [result.num_cached_tokens for result in results] == [num_cached] * 4
        shutil.copytree(adapters / "wide", folders[3], dirs_exist_ok=True)  # trained further, and saved again
        (result,) = llm.generate(PROMPT, params, lora_request=LoRARequest("own", 4, str(folders[3]), load_inplace=True))
        assert result.outputs[0].token_ids == expected[0]
        chat = [{"role": "user", "content": "Hello"}]
        assert llm.chat(chat, params, lora_request=loras[0])[0].outputs != llm.chat(chat, params)[0].outputs
        with pytest.raises(RequestError, match="2 LoRARequests for 1 prompts"):
            llm.generate(PROMPT, params, lora_request=loras[:2])
