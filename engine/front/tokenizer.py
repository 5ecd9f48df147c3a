"""Text to tokens and back, and the chat template. Importing this loads neither transformers nor torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stallwatch.engine.errors import RequestError, SetupError

_BROKEN_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 5


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, it doesn't import torch

        try:
            self._templates: Any = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        except Exception as error:
            raise SetupError(f"The tokenizer in {folder} can't be loaded ({error}). Download it again.") from None
        # Used directly, because the wrapper changes its settings on each call and so isn't thread-safe.
        self._core: Any = self._templates.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self.eos_token_id: int | None = self._templates.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch form releases the GIL, so a long prompt doesn't hold up other requests' streams.
        return list(self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self._templates.chat_template:
            raise RequestError("This model has no chat template. Send a plain prompt instead.", "messages")
        try:
            text = self._templates.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # templates raise what they like
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._core.decode(token_ids, skip_special_tokens=True))


class TextStream:
    """Decodes token by token. A token's text depends on its neighbours, and may be part of a character."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        while _BROKEN_CHARACTER in self._decode(self._context):
            del self._context[0]
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        self._held.append(token_id)
        text = self.rest()
        if not text or text.endswith(_BROKEN_CHARACTER):
            return ""
        self._context, self._held = self._held, []
        return text

    def rest(self) -> str:
        """What is held back, whole or not."""
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]
