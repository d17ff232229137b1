"""The prompts that are sent to a server, and the token ids that the model's files give them."""

from __future__ import annotations

from typing import NamedTuple

from harness.chat.template import ChatTemplate
from harness.errors import UsageError
from harness.tokenizer.base import Tokenizer

REPLY_TOKENS = 24
LONG_PROMPT_TOKENS = 600  # This is past the shortest sliding window in use, Gemma 3's 512.

TEXTS = {
    "story": "Once upon a time, there was a",
    "facts": "The three longest rivers in Europe are",
    "code": "def mean(values):\n    # Return the average.\n",
    "unicode": "Zoë paid €12.50 at the café in 東京, and then she",
}
# The roles take turns, and the last is the user's. Most models end the first two within the limit.
CHATS = {
    "greeting": ["Hi"],
    "question": ["What is the capital of France? Answer in one word."],
    "advice": ["I have a free weekend. Suggest something unusual to do."],
    "system": ["Why is the sea salty?"],
    "turns": ["Name a fruit.", "A pear.", "Now describe it in a poem."],
}
SYSTEM_PROMPTS = {"system": "You are a pirate, and speak like one."}

_NAMES = ("Tom", "Lily", "Ben", "Sue", "Max", "Anna", "Sam")
_THINGS = ("ball", "kite", "book", "hat", "cake")
_PLACES = ("park", "garden", "shop")


class Probe(NamedTuple):
    name: str
    prompt: str | list[dict[str, str]]  # a text or messages
    ids: list[int]
    max_tokens: int

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)


def probes_for(
    tokenizer: Tokenizer, template: ChatTemplate | None, context: int
) -> tuple[list[Probe], dict[str, str]]:
    """Return the probes that suit the model, and by name the reason why each other does not."""
    probes, skipped = [], {}

    def add(name: str, prompt: str | list[dict[str, str]], ids: list[int]) -> None:
        if (room := context - len(ids) - 1) > 0:
            probes.append(Probe(name, prompt, ids, min(REPLY_TOKENS, room)))
        else:
            skipped[name] = "the model's context is too short"

    long = _long_text(tokenizer, min(LONG_PROMPT_TOKENS, context - 2 * REPLY_TOKENS))
    for name, text in (TEXTS | {"long": long}).items():
        add(name, text, tokenizer.encode(text))
    for name, turns in CHATS.items():
        if template is None:
            skipped[name] = "the model has no chat template"
            continue
        messages = (
            [{"role": "system", "content": SYSTEM_PROMPTS[name]}] if name in SYSTEM_PROMPTS else []
        )
        for index, turn in enumerate(turns):
            messages.append({"role": "assistant" if index % 2 else "user", "content": turn})
        try:
            add(name, messages, template.ids(messages))
        except UsageError:
            if len(messages) == 1:  # The template itself is broken.
                raise
            skipped[name] = "the model's chat template refuses these roles"
    return probes, skipped


def _long_text(tokenizer: Tokenizer, limit: int) -> str:
    """Return up to ``limit`` tokens, whose continuation depends on the first sentence."""
    start, end = "The dog was called Biscuit.", " At last they called the dog,"
    for day in range(limit):
        name, thing, place = (words[day % len(words)] for words in (_NAMES, _THINGS, _PLACES))
        longer = f"{start} {name} took a {thing} to the {place}."
        if len(tokenizer.encode(longer + end)) > limit:
            break
        start = longer
    return start + end
