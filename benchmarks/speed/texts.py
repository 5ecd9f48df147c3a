"""Prompts for real work. The code and the documents are Python's own, picked by chance from the installed copy."""

import ast
import json
import random
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

_FUNCTION_CHARACTERS = range(350, 520)
_DOCUMENT_CHARACTERS = range(700, 1100)
_TOPICS = (
    *("why bread rises", "how tides work", "keeping a tomato plant alive", "what a mortgage is", "how vaccines work"),
    *("planning a week in Portugal", "why the sky is blue", "learning the guitar at forty", "how a fridge stays cold"),
    *("what caused the fall of Rome", "training a puppy", "how compound interest works", "why cats purr"),
    *("preparing for a job interview", "how aeroplanes fly", "starting to run", "what a black hole is"),
)
_QUESTIONS = ("Explain {} to a child.", "Tell me about {}.", "Write a short talk on {}.", "Teach me about {}.")
_TOOLS = {
    "create_issue": ("title", "description"),
    "send_email": ("to", "subject", "body"),
    "save_note": ("path", "text"),
}
_ERRANDS = (
    'File an issue with the title "Check {name}" and this description: {text}',
    'Email docs@example.org with the subject "About {name}" and this body: {text}',
    "Save this text to notes/{name}.txt: {text}",
)
_HOW_TO_CALL = (
    "You are an expert in composing functions. You have access to the following tools:\n<tools>{}</tools>\n"
    'Answer only in this format:\n<tool_call>[{{"name": "function", "arguments": {{"name": "value"}}}}]</tool_call>'
)


class Texts:
    """Each kind is a stream of prompts in ChatML, so that every server gets the same tokens."""

    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def edits(self) -> Iterator[str]:
        for source, node in self._definitions():
            code = ast.get_source_segment(source, node, padded=True) or ""
            names = Counter(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
            assigned = [inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg) and names[inner.arg] > 1]
            if isinstance(node, ast.FunctionDef) and assigned and len(code) in _FUNCTION_CHARACTERS:
                order = f"Rename `{assigned[-1]}` to `given_{assigned[-1]}`. Reply with the whole function only."
                yield _chat(f"```python\n{code}\n```\n{order}")

    def tool_calls(self) -> Iterator[str]:
        tools = [{"name": name, "parameters": dict.fromkeys(fields, "string")} for name, fields in _TOOLS.items()]
        for _, node in self._definitions():
            text = " ".join((ast.get_docstring(node) or "").replace('"', "").split())
            if 150 < len(text) < 300:
                errand = self._chance.choice(_ERRANDS).format(name=node.name.strip("_"), text=text)
                yield _chat(errand, _HOW_TO_CALL.format(json.dumps(tools)))

    def quotations(self) -> Iterator[str]:
        for _, node in self._definitions():
            text = ast.get_docstring(node) or ""
            if len(text) in _DOCUMENT_CHARACTERS and ">>>" not in text:
                question = f"What does {node.name} do? Answer by quoting the document word for word."
                yield _chat(f"Document:\n{' '.join(text.split())}\n\n{question}")

    def chats(self) -> Iterator[str]:
        while True:
            questions = [question.format(topic) for question in _QUESTIONS for topic in _TOPICS]
            yield from map(_chat, self._chance.sample(questions, len(questions)))

    def _definitions(self) -> Iterator[tuple[str, ast.FunctionDef | ast.ClassDef]]:
        """Yield a few from each module, since neighbours are alike."""
        for path in self._chance.sample(self._modules, len(self._modules)):
            source = path.read_text(errors="replace")
            nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
            for node in self._chance.sample(nodes, min(len(nodes), 8)):
                yield source, node


def _chat(user: str, system: str = "You are a helpful assistant.") -> str:
    turns = (f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in (("system", system), ("user", user)))
    return "".join(turns) + "<|im_start|>assistant\n"
