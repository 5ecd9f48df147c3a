"""Images through the scheduler, the tower and the decoder, against transformers."""

import functools
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from stallwatch.engine import LLM, EngineError, RequestError, SamplingParams
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.frontend.image_inputs import ImageInputs
from stallwatch.engine.images import inspector
from stallwatch.engine.images.processor import Processor
from stallwatch.engine.kernels.backend import float32_cpu_kernels
from stallwatch.engine.scheduler.plan import EngineRequest, LogitsParams, Sampling
from stallwatch.engine.tokenizer import Tokenizer
from stallwatch.engine.worker.image_encoder import ImageEncoder
from support.drafts import Oracle, always
from support.gpus import HAS_CUDA
from support.images import FAMILIES, Reference, noise, placeholder_of, save_tiny_vision_model
from support.marks import slow
from support.models import VOCAB_SIZE
from support.ranks import build_runner, scheduler_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_IMAGE_TOKEN = {VOCAB_SIZE: -100.0}  # transformers would want an image for it
GREEDY = Sampling(logits_params=LogitsParams(logit_bias=NO_IMAGE_TOKEN), num_logprobs=0)
SCORED = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True, logit_bias=NO_IMAGE_TOKEN)


class Rank:
    """The API server's and rank 0's work on images, in this process."""

    def __init__(self, folder, token_budget, num_pages=64, device="cpu", kernels=None, speculator=None):
        config = EngineConfig(str(folder))
        self._runner = build_runner(folder, kernels or float32_cpu_kernels()[0], device=device, max_len=256)
        vision = self._runner.model.spec.vision
        self._inputs = ImageInputs(vision, folder, config)
        self._inputs._process.inspect = functools.partial(inspector._inspect, Processor(folder, config))
        self._encode = functools.partial(Tokenizer(folder).encode, add_special_tokens=False)
        of_tower = torch.device(device if HAS_CUDA else "cpu")  # the simulated GPU exists on only one thread
        devices = SimpleNamespace(dtype=torch.float32, device=of_tower, token_budget=token_budget)
        self._encoder = ImageEncoder(vision, config, devices, lambda: None)
        caches = not self._runner.cache.costs.state_bytes
        self._scheduler = scheduler_for(
            self._runner, token_budget, 8, num_pages, caches, self._encoder.support, speculator
        )

    def run(self, prompts, max_tokens=20):
        """Return each prompt's tokens and outputs."""
        results = []
        for number, (text, pictures) in enumerate(prompts):
            tokens, images = self._inputs.encode(text, pictures, (), self._encode, "prompt")
            self._scheduler.add(EngineRequest(number, tokens, max_tokens, sampling=GREEDY, images=images))
            results.append((tokens, []))
        while self._scheduler.has_requests:
            step = self._scheduler.schedule()
            while self._encoder.is_busy:
                if failure := self._encoder.collect(wait=True):
                    raise EngineError(failure[1])
            for output in self._scheduler.complete(step, self._runner.launch(step.plan).wait()) if step else ():
                results[output.request_id][1].append(output)
        return results


def assert_equal_to_transformers(rank, folder, prompts, max_tokens=20):
    reference, results = Reference(folder), rank.run(prompts, max_tokens)
    for (text, pictures), (tokens, outputs) in zip(prompts, results, strict=True):
        generated, logprobs = zip(*((output.token_id, output.logprobs.chosen) for output in outputs), strict=True)
        reference.check(text, pictures, tokens, generated, logprobs)
    return [outputs[-1] for _, outputs in results]


def prompts_for(variant):
    mark = placeholder_of(variant)
    one, two = f"Look at {mark} and say what it is.", f"{mark} is not the same as {mark}"
    prompts = [(one, [noise(0)]), (one, [noise(1)]), (one, [noise(0)]), (two, [noise(2, 36, 60), noise(0)])]
    return prompts[:3] if variant == "llava_onevision" else prompts  # transformers doesn't tile several


@pytest.mark.parametrize("variant", [*list(FAMILIES)[:3], *map(slow, list(FAMILIES)[3:])])
def test_batched_chunked_and_cached_images_match_transformers(variant, tmp_path):
    if variant.startswith("mistral3"):
        pytest.importorskip("torchvision", reason="its processor needs it")
    folder = save_tiny_vision_model(tmp_path, variant)
    rank = Rank(folder, token_budget=75 if variant == "gemma4-two-way" else 19)
    _, other, same, *_ = assert_equal_to_transformers(rank, folder, prompts_for(variant))
    assert same.num_cached_tokens > other.num_cached_tokens or "qwen3.5" in variant


def test_a_preempted_request_keeps_its_images_and_their_positions(tmp_path):
    folder = save_tiny_vision_model(tmp_path, "qwen3-vl")
    prompts = [("<image> and <image>", [noise(seed), noise(seed + 3)]) for seed in range(3)]
    last_outputs = assert_equal_to_transformers(Rank(folder, token_budget=19, num_pages=6), folder, prompts)
    assert any(output.num_preemptions for output in last_outputs)


@pytest.mark.parametrize("variant", ["qwen3-vl", slow("qwen3.5-with-vision")])
def test_drafts_after_an_image_get_its_positions(tmp_path, variant):
    folder, prompts = save_tiny_vision_model(tmp_path, variant), prompts_for(variant)[:1]
    ((_, plain),) = Rank(folder, token_budget=19).run(prompts)
    oracle = Oracle(lambda _: [output.token_id for output in plain])
    ((_, drafted),) = Rank(folder, token_budget=19, speculator=always(oracle, 4)).run(prompts)
    assert [(each.token_id, each.logprobs) for each in drafted] == [(each.token_id, each.logprobs) for each in plain]
    assert any(output.num_accepted_tokens for output in drafted)


@pytest.mark.slow
def test_images_match_transformers_on_a_gpu(cuda, tmp_path):
    variant = "qwen3-vl"
    folder = save_tiny_vision_model(tmp_path, variant)
    assert_equal_to_transformers(Rank(folder, 19, device="cuda", kernels=cuda), folder, prompts_for(variant)[:1], 2)


def test_an_image_that_cannot_be_computed_is_refused_with_the_remedy(tmp_path):
    folder = save_tiny_vision_model(tmp_path, "gemma3-with-vision")
    with pytest.raises(EngineError, match="--max-num-batched-tokens 16"):
        Rank(folder, token_budget=15).run([("<boi>", [noise(0)])])
    for text in ("No place for it", "<boi><boi>", "<boi><image>"):
        with pytest.raises(RequestError, match="one <boi> for each"):
            Rank(folder, token_budget=16).run([(text, [noise(0)])])


def assert_result_matches(reference, result, pictures, atol=2e-4):
    (choice,) = result.outputs
    logprobs = [float(own[token]) for own, token in zip(choice.logprobs, choice.token_ids, strict=True)]
    reference.check(result.prompt, pictures, result.prompt_token_ids, choice.token_ids, logprobs, atol)


@pytest.mark.slow
def test_llm_takes_images_on_two_ranks(tmp_path):
    folder = save_tiny_vision_model(tmp_path, "qwen3-vl")
    pictures = [noise(0), noise(1, 36, 60)]
    parts = [{"type": "image_pil", "image_pil": picture} for picture in pictures]
    parts.insert(1, {"type": "text", "text": " or "})
    with LLM(folder, tensor_parallel_size=2, max_num_batched_tokens=13, async_scheduling=True, device="cpu") as llm:
        (one,) = llm.generate({"prompt": "What is <image>?", "multi_modal_data": {"image": pictures[0]}}, SCORED)
        (two,) = llm.chat([{"role": "user", "content": parts}], SCORED)
        with pytest.raises(RequestError, match="`video`"):
            llm.generate({"prompt": "<video>", "multi_modal_data": {"video": pictures}})
    reference = Reference(folder)
    assert_result_matches(reference, one, pictures[:1])
    assert_result_matches(reference, two, pictures)


@pytest.mark.slow
def test_text_is_served_without_the_tower_or_the_processor(tmp_path):
    no_tower = save_tiny_vision_model(tmp_path / "tower", "idefics3")
    no_processor = shutil.copytree(no_tower, tmp_path / "processor", ignore=shutil.ignore_patterns("*processor_*"))
    tensors = load_file(weights := no_tower / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "vision" not in name}, weights, {"format": "pt"})
    for folder, remedy in ((no_tower, "Download the whole model"), (no_processor, "preprocessor_config.json")):
        with LLM(folder, device="cpu") as llm:
            with pytest.raises(EngineError, match=remedy):
                llm.generate({"prompt": "<image>", "multi_modal_data": {"image": noise(0)}})
            assert len(llm.generate("Hello", SCORED)[0].outputs[0].token_ids) == SCORED.max_tokens


@pytest.mark.slow
def test_smolvlm_sees_as_in_transformers():
    picture = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(picture).ellipse((220, 20, 380, 180), "red")
    parts = [{"type": "image_pil", "image_pil": picture}, {"type": "text", "text": "What colour is the circle?"}]
    in_three_tiles = {"size": {"longest_edge": 1024}}
    with LLM(SMOLVLM, dtype="float32", device="cpu", mm_processor_kwargs=in_three_tiles) as llm:
        (result,) = llm.chat([{"role": "user", "content": parts}], SCORED)
    assert "red" in result.outputs[0].text.lower()
    from huggingface_hub import try_to_load_from_cache

    reference = Reference(try_to_load_from_cache(SMOLVLM, "config.json").removesuffix("config.json"))
    reference.processor = functools.partial(reference.processor, **in_three_tiles)
    assert_result_matches(reference, result, [picture], atol=2e-3)
