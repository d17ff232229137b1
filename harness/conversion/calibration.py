"""Gathering calibration text for the quantiser, and held-out text to measure its error on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from harness import plugins
from harness.chat.template import ChatTemplate
from harness.checkpoint import Checkpoint, Config
from harness.data.documents import plain_tokens
from harness.data.readers import DataFile
from harness.engine.params import checked
from harness.errors import UsageError
from harness.model import Model
from harness.perplexity import windows
from harness.tokenizer.base import Tokenizer, is_chat_model

WINDOW, CALIBRATION_TOKENS, HELD_OUT_TOKENS = 256, 12_288, 1024
TEXT_TOKENS, BATCH = 192, 32

# Without a file, the model writes the text. These prompts make it write several kinds.
PROMPTS = (
    *("", "The", "In 1", "Chapter 3\n\n", '"I', "It was", "import ", "#include <", "Abstract\n"),
    *("We", "When", "function ", "def ", "Step 1", "Problem:", "She", "According to", "La", "{\n"),
)
CHAT_PROMPTS = (
    *("Write a story.", "Write a short program, and explain it.", "Explain an idea from science."),
    *("Make up a maths problem, and solve it.", "Give me some advice.", "Write a letter."),
    "Describe an event in history.",
)

Progress = Callable[[int, int, str], None]


class Texts(NamedTuple):
    calibration: list[list[int]]  # windows of one length
    held_out: list[list[int]]


def texts_for(
    checkpoint: Checkpoint, tokenizer: Tokenizer, file: Path | None, seed: int, progress: Progress
) -> Texts:
    size = max(2, min(WINDOW, checkpoint.config.seq_len))
    wanted = (CALIBRATION_TOKENS + HELD_OUT_TOKENS) // size
    if file:
        tokens = plain_tokens(DataFile(file).pieces(), tokenizer)
    else:
        tokens = _generated_tokens(checkpoint, tokenizer, seed)
    bos = tokenizer.bos_id if tokenizer.adds_bos else None
    whole: list[list[int]] = []
    for window in islice(windows(tokens, size, bos), wanted):
        if len(window) == size:
            whole.append(window)
        progress(len(whole), wanted, "Gathering text to calibrate on")
    if len(whole) < 4:
        raise UsageError(
            f"{file} is too short to calibrate on: at least {4 * size:,} tokens are needed, and "
            f"{wanted * size:,} are used. Give more text, or leave out --calibration."
        )
    held = max(1, len(whole) * HELD_OUT_TOKENS // (wanted * size))
    return Texts(whole[:-held], whole[-held:])


def _generated_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, seed: int) -> Iterator[int]:
    """Yield the tokens of endless texts that the model generates, each with its prompt."""
    config = checkpoint.config
    rows = ({"prompt": ids} for ids in cycle(_prompts(tokenizer, config)))
    # Every setting is given, so that the model's own sampling defaults do not apply.
    settings = checked({"max_tokens": TEXT_TOKENS, "top_p": 0.97, "seed": seed << 20})
    backend = plugins.installed().quickest_backend(config.features)
    options = plugins.options_for(backend, None)
    with Model(backend, checkpoint, options, lambda: tokenizer) as model:
        for done in model.stream_batch(rows, batch_size=BATCH, chat=False, **settings):
            if done.error:
                raise UsageError(done.error)
            yield from done.prompt_tokens + done.tokens
            if done.finish_reason == "stop" and tokenizer.eos_id is not None:
                yield tokenizer.eos_id


def _prompts(tokenizer: Tokenizer, config: Config) -> list[list[int]]:
    prompts = []
    for prompt in PROMPTS:
        with suppress(UsageError):  # A vocabulary of a few characters may be unable to spell it.
            prompts.append(tokenizer.encode(prompt))
    if is_chat_model(tokenizer):
        with suppress(UsageError):
            template = ChatTemplate(tokenizer)
            prompts += [template.ids([{"role": "user", "content": text}]) for text in CHAT_PROMPTS]
    return [ids for ids in prompts if 0 < len(ids) < config.seq_len] or [[0]]
