"""A text-cleaning regex backtracks catastrophically on one document, holding the GIL."""

import re

SENTENCE = re.compile(r"^(\w+\s?)+$")  # guilty
for number, text in enumerate(["a clean line", "another one", "a" * 70 + "!"]):
    keep = SENTENCE.match(text)  # guilty
    print("document", number, bool(keep), flush=True)
