"""The engine without a server, shaped like vLLM's class of the same name."""

from __future__ import annotations

import collections
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypedDict, cast

from msgspec.structs import replace
from tqdm.auto import tqdm

from stallwatch.engine.api.output_format import grammar_of
from stallwatch.engine.api.preparation import Preparer
from stallwatch.engine.api.schemas import Conversation, Json, validated
from stallwatch.engine.arguments import config_from
from stallwatch.engine.errors import EngineCrashed, EngineError, RequestError
from stallwatch.engine.frontend.adapters import LoRARequest, use_adapter
from stallwatch.engine.frontend.engine import Engine
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.frontend.pooling import Pooling
from stallwatch.engine.llm_pooling import PoolingMethods
from stallwatch.engine.outputs import RequestOutput, request_output
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.scheduler.plan import Image
from stallwatch.engine.structured_output.grammar import Grammar
from stallwatch.engine.structured_output.matcher import GrammarMatcher, submit_deep
from stallwatch.engine.structured_output.unique_items import has_unique_items, without_repeats


class TextPrompt(TypedDict, total=False):
    prompt: str
    cache_salt: str
    multi_modal_data: Mapping[str, Any]


class TokensPrompt(TextPrompt, total=False):
    prompt_token_ids: Sequence[int]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Chat = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
UseTqdm = bool | Callable[..., Any] | None
"""A callable makes the bar. None shows one on a terminal and in a notebook."""
_IS_HIDDEN = {True: False, False: True, None: None}
_MAX_MATCHERS = 256


class _Input(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None = None
    images: Sequence[Image] = ()


class _Request(NamedTuple):
    choices: list[Generation]
    grammar: Grammar | None


def _adapter_id(request: _Request) -> int:
    adapter = request.choices[0].request.adapter
    return adapter.adapter_id if adapter else -1


class LLM(PoolingMethods):
    """Options are the flags of `stallwatch serve`, with underscores. Use an instance from one thread at a time.

    The ranks end with `close`, a `with` block, garbage collection or this process, whichever comes first.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = config_from(model, options)
        self._engine = Engine(config.engine)
        self._close = weakref.finalize(self, self._engine.close)
        self._grammar_thread = ThreadPoolExecutor(1, "grammar")
        try:
            self._engine.start()
        except BaseException:
            self.close()
            raise
        self._preparer = Preparer(self._engine, config)
        self._pooling = Pooling(self._engine.inputs, self._engine.pooler)
        self._vocab_size = self._engine.inputs.vocab_size

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """A prompt is text or token ids, also under the key `prompt` or `prompt_token_ids`. Results are in order."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | dict) else list(prompts)
        if listed and isinstance(listed[0], int):
            listed = [listed]
        return self._generate([self._input_of(prompt) for prompt in listed], sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Chat | Sequence[Chat],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = None,
        lora_request: Loras = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        """One conversation, or a list of them, in the form of /v1/chat/completions. A tool call comes back as text."""
        self._engine.check_generates()
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        inputs = []
        encode = functools.partial(self._engine.inputs.encode, field="messages", add_special_tokens=False)
        for chat in [messages] if messages and isinstance(messages[0], Mapping) else messages:
            conversation = validated(Conversation, {"messages": chat, **options})
            text = self._preparer.render_chat(conversation, chat_template)
            token_ids, images = self._preparer.encode_with_images(text, conversation.images(), encode)
            inputs.append(_Input(text, token_ids, None, images))
        return self._generate(inputs, sampling_params, use_tqdm, lora_request)

    def get_tokenizer(self) -> Any:
        """Returns transformers' own. Changing it doesn't change the engine's."""
        return self._engine.inputs.need_tokenizer("get_tokenizer").for_callers

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._engine.sampling_defaults)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _input_of(self, prompt: Prompt) -> _Input:
        if isinstance(prompt, str):
            return _Input(prompt, self._engine.inputs.encode(prompt))
        if not isinstance(prompt, dict):
            return _Input(None, list(prompt))
        for name, value in prompt.items():
            if name not in TokensPrompt.__annotations__ and value is not None:
                raise RequestError(f"A prompt's `{name}` is not supported. Send only text, token ids and images.", name)
        given = cast(TokensPrompt, prompt)
        content = given.get("prompt_token_ids") or given.get("prompt") or ""
        if sources := _images_in(given.get("multi_modal_data") or {}):
            inputs, is_text = self._engine.inputs, isinstance(content, str)
            text = content if isinstance(content, str) else inputs.need_tokenizer("multi_modal_data").decode(content)
            encode = functools.partial(inputs.encode, add_special_tokens=is_text)
            token_ids, images = self._preparer.encode_with_images(text, sources, encode, "multi_modal_data")
            return _Input(given.get("prompt"), token_ids, given.get("cache_salt"), images)
        return _Input(given.get("prompt"), self._input_of(content).token_ids, given.get("cache_salt"))

    def _generate(self, inputs: list[_Input], params: Params, use_tqdm: UseTqdm, loras: Loras) -> list[RequestOutput]:
        self._engine.check_generates()
        params = self.get_default_sampling_params() if params is None else params
        each = params if isinstance(params, Sequence) else [params] * len(inputs)
        if len(each) != len(inputs):
            raise RequestError(f"{len(each)} SamplingParams for {len(inputs)} prompts. Give one, or one for each.")
        checked = {id(own): own.clone() for own in {id(own): own for own in each}.values()}
        grammars = {key: grammar_of(own) for key, own in checked.items()}
        prepare = self._engine.inputs.prepare
        requests = [
            _Request(
                prepare([given.token_ids], checked[id(own)], cache_salt=given.cache_salt, images=given.images),
                grammars[id(own)],
            )
            for given, own in zip(inputs, each, strict=True)
        ]
        adapters = self._engine.adapters.for_prompts(loras, len(requests))
        for request, adapter in zip(requests, adapters, strict=True):
            use_adapter(request.choices, adapter)
        self._run(sorted(requests, key=_adapter_id), use_tqdm)  # so that each adapter fills a slot only once
        for choices, grammar in requests:
            if grammar and grammar.schema and has_unique_items(grammar.schema):
                for choice in choices:
                    choice.text = without_repeats(choice.text, grammar.schema, grammar.field)
        return [
            request_output(given.text, request.choices, self._engine.inputs)
            for given, request in zip(inputs, requests, strict=True)
        ]

    def _run_pooled(self, requests: Sequence[Generation], use_tqdm: UseTqdm) -> None:
        self._run([_Request(list(requests), None)], use_tqdm)

    def _run(self, requests: list[_Request], use_tqdm: UseTqdm) -> None:
        if not self._close.alive:
            raise EngineError("This LLM is closed. Make a new one.")
        engine, generations = self._engine, [choice for request in requests for choice in request.choices]
        make_bar = use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=_IS_HIDDEN[use_tqdm])
        matchers: dict[Generation, GrammarMatcher] = {}
        waiting, unfinished = collections.deque(requests), set(generations)
        assert engine.executor
        try:
            with make_bar(total=len(generations), desc="Processed prompts") as bar:
                while unfinished:
                    # Each matcher takes memory, so those that would only wait in the queue are made later.
                    while waiting and len(matchers) < _MAX_MATCHERS:
                        matchers |= self._submit(waiting.popleft())
                    for generation in engine.apply(engine.receive(engine.executor)):
                        if generation.error:
                            raise EngineError(generation.error)
                        if generation.finish_reason:
                            matchers.pop(generation, None)
                            bar.update(generation in unfinished)
                            unfinished.discard(generation)
                        elif matcher := matchers.get(generation):
                            engine.allow(generation, self._next_masks(matcher, generation))
        except EngineCrashed:
            self.close()
            raise
        finally:
            for generation in generations:  # after Ctrl-C, the ranks shouldn't go on with these
                engine.abort(generation)

    def _submit(self, request: _Request) -> dict[Generation, GrammarMatcher]:
        choices, grammar = request
        matchers = {}
        if grammar:
            self._engine.inputs.need_tokenizer(grammar.field)
            assert self._engine.grammars
            compile_it = functools.partial(self._engine.grammars.compile, grammar, len(choices))
            start = submit_deep(self._grammar_thread, compile_it).result()
            first_mask = submit_deep(self._grammar_thread, lambda: start.fresh().mask_after(None)).result()
            for choice in choices:
                matchers[choice], choice.request = start.fresh(), replace(choice.request, first_mask=first_mask)
        self._engine.submit(choices)
        return matchers

    def _next_masks(self, matcher: GrammarMatcher, generation: Generation) -> list[bytes]:
        new_ids = generation.token_ids[matcher.num_tokens :]
        return submit_deep(self._grammar_thread, lambda: matcher.masks_after(new_ids, generation.draft)).result()


def _images_in(media: Mapping[str, Any]) -> Sequence[object]:
    if others := media.keys() - {"image"}:
        raise RequestError(f"`{min(others)}` in `multi_modal_data` is not supported. Leave it out.", "multi_modal_data")
    given = media.get("image", [])
    return given if isinstance(given, list | tuple) else [given]
