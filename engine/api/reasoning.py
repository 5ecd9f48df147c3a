"""Tells a model's thoughts, between think tags, from its answer, as the text arrives."""

from __future__ import annotations

from stallwatch.engine.structured_output.grammar import Thinking

OPENING, CLOSING = TAGS = "<think>", "</think>"


def thinking_after(prompt: str) -> Thinking | None:
    """Templates open the thought themselves, or close an empty one to switch thinking off."""
    end = prompt.rstrip()
    return None if end.endswith(CLOSING) else Thinking(None if end.endswith(OPENING) else OPENING, CLOSING)


def undecided_from(text: str, marker: str) -> int:
    """Where an end of `text` begins that may yet become `marker`."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


class ThoughtSplitter:
    def __init__(self, thinking: Thinking | None) -> None:
        self._state = "answer" if thinking is None else "start" if thinking.opening else "thought"
        self._held = ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new thought and the new answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._state == "start":
            if text.lstrip().startswith(OPENING):
                self._state, text = "thought", text.lstrip().removeprefix(OPENING)
            elif OPENING.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "thought":
            thought, closed, text = text.partition(CLOSING)
            if closed:
                self._state = "gap"
            elif not is_last:
                cut = undecided_from(thought, CLOSING)
                thought, self._held = thought[:cut], thought[cut:]
        if self._state == "gap" and (text := text.lstrip("\n")):
            self._state = "answer"
        return thought, text
