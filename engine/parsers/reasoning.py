"""Reasoning between two tags at the start of a reply: the formats of --reasoning-parser."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stallwatch.engine.parsers.parts import Part, Reasoning, Text, undecided_from
from stallwatch.engine.structured_output.grammar import Grammar, tag, until


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    label: str = ""
    """Text that follows the opening tag and is no part of the reasoning."""

    @property
    def tags(self) -> tuple[str, ...]:
        return self.opening, self.closing

    def state_after(self, prompt: str) -> str:
        """Templates open the reasoning themselves, or close an empty one to switch it off."""
        end = prompt.rstrip()
        if end.endswith(self.closing):
            return "answer"
        return "reasoning" if end.endswith(self.opening + self.label.rstrip()) else "start"

    def before(self, grammar: Grammar, prompt: str) -> Grammar:
        """Lets the model reason freely before the grammar applies."""
        rest = rf"{until(self.closing)} /\n{{1,2}}/?"
        lead = {"start": f"({tag(self.opening)} {rest})?", "reasoning": rest, "answer": ""}[self.state_after(prompt)]
        return replace(grammar, start=f"{lead} ({grammar.start})", tags=grammar.tags + self.tags)


_THINK_TAGS = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "deepseek_r1": _THINK_TAGS,
    "qwen3": _THINK_TAGS,
    "glm45": _THINK_TAGS,
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}


class ReasoningParser:
    def __init__(self, form: ReasoningFormat, prompt: str) -> None:
        self._form = form
        self._state = form.state_after(prompt)
        self._held = ""

    def feed(self, text: str, is_last: bool) -> list[Part]:
        form = self._form
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "start":
            if (form.opening + form.label).startswith(text.lstrip()) and not is_last:
                self._held = text
                return []
            if text.lstrip().startswith(form.opening):
                self._state, text = "reasoning", text.lstrip().removeprefix(form.opening).removeprefix(form.label)
            else:
                self._state = "answer"
        if self._state == "reasoning":
            reasoning, closed, text = text.partition(form.closing)
            if closed:
                self._state = "gap"
            elif not is_last:
                cut = undecided_from(reasoning, form.closing)
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return [Reasoning(reasoning), Text(text)]
