"""``harness.evaluate``: how well a model predicts some data, alone or beside another."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from harness import plugins
from harness.contracts import Backend, CacheType
from harness.errors import CheckpointError, UsageError
from harness.files.paths import from_home
from harness.generation.scoring import Score, score_window
from harness.model import Model
from harness.sampling.rules import POSITIVE_COUNT
from harness.sources.model_files import ModelFiles, PathLike
from harness.training.data.rows import Dataset, as_paths
from harness.training.data.settings import DataSettings
from harness.training.exact_match import exact_matches
from harness.training.scored_text import ScoredText

DEFAULT_CONTEXT = 1024

Progress = Callable[[int, int | None], None]


def evaluate(
    model: PathLike,
    data: Dataset,
    *,
    against: PathLike | None = None,
    generate: bool = False,
    adapter: PathLike | None = None,
    backend: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    cache: CacheType = "float32",
    context: int | None = None,
    max_tokens: int | None = None,
    documents: str | None = None,
    encoding: str = "utf-8",
    template: str | None = None,
    progress: Progress = lambda done, total: None,
) -> dict[str, Any]:
    """The loss on text, or on the replies of conversations: what ``harness eval --json`` prints.

    ``against`` is a backend or another model. ``generate`` also answers each conversation
    greedily, and compares that with its last reply.
    """
    registry = plugins.installed()
    registry.backend(backend)  # a mistyped one is refused before any download
    for name, value in {"context": context, "max_tokens": max_tokens}.items():
        POSITIVE_COUNT.require(name, 1 if value is None else value)
    files = ModelFiles(model, tokenizer, adapter)
    sides = [_Side(files, registry.backend_for(files.checkpoint, backend), cache)]
    if against is not None:
        sides.append(_reference(os.fspath(against), files))
    longest = min(side.files.config.seq_len for side in sides)
    context = context or min(DEFAULT_CONTEXT, max(2, longest))
    if not 2 <= context <= longest:
        raise UsageError(f"--context is {context:,}, but the model holds {longest:,}. Lower it.")

    with as_paths(data) as (paths, _):
        if len(paths) > 1 or from_home(paths[0]).is_dir():
            raise UsageError("Evaluate one file at a time.")
        asked = DataSettings(paths[0], documents=documents, encoding=encoding, template=template)
        job = _Job(asked, context, max_tokens, threads, progress)
        if generate:
            for side in sides:
                with Model(side.files, side.backend.name, threads, side.cache) as loaded:
                    side.result |= exact_matches(loaded, asked, progress)
        for group in [sides] if _read_alike(sides) else [[side] for side in sides]:
            job.score(group)
    result = {"backend": sides[0].backend.name, "context": context, **sides[0].result}
    if against is not None:
        result["against"] = {"backend": sides[1].backend.name, **sides[1].result}
    return result | {"notes": list(dict.fromkeys(job.notes))}


@dataclass
class _Side:
    files: ModelFiles
    backend: Backend
    cache: CacheType = "float32"
    result: dict[str, Any] = field(default_factory=dict)


def _reference(name: str, files: ModelFiles) -> _Side:
    registry = plugins.installed()
    if name in registry.backends:
        return _Side(files, registry.backend_for(files.checkpoint, name))
    try:
        other = ModelFiles(name)
    except CheckpointError as error:
        raise UsageError(
            f"There is no backend {name!r} ({', '.join(registry.backends)}). As a model: {error}"
        ) from None
    return _Side(other, registry.backend_for(other.checkpoint), result={"model": name})


def _read_alike(sides: list[_Side]) -> bool:
    """Whether they can be compared token by token."""

    def reading(files: ModelFiles) -> object:
        tokenizer, size = files.tokenizer, files.config.vocab_size
        sample = list(map(tokenizer.token_bytes, range(0, size, 1 + size // 999)))
        return size, sample, tokenizer.chat_template, tokenizer.adds_bos

    return reading(sides[0].files) == reading(sides[-1].files)


@dataclass
class _Job:
    asked: DataSettings
    context: int
    max_tokens: int | None
    threads: int | None
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def score(self, sides: list[_Side]) -> None:
        """A second side is the reference."""
        path, score = from_home(str(self.asked.dataset)), Score()
        text = ScoredText(Path(path), self.asked, sides[0].files, self.context)
        remaining = text.windows(self.max_tokens)
        if (first := next(remaining, None)) is None:
            raise UsageError(f"{path} gives no token to predict. Give more text.")
        with ExitStack() as stack:
            engines = []
            for side in sides:
                options = plugins.options_for(side.backend, self.threads, side.cache)
                engine = plugins.open_engine(side.backend, side.files.checkpoint, options)
                engines.append(stack.enter_context(engine))
            for window in chain([first], remaining):
                for _ in score_window(score, window, engines[0], next(iter(engines[1:]), None)):
                    total = min(filter(None, [text.estimate, self.max_tokens]), default=None)
                    self.progress(score.tokens, total)
        self.notes += text.notes()
        for side, loss in zip(sides, (score.loss, score.reference_loss), strict=False):
            mean = loss / score.tokens
            # JSON has no infinity, so a perplexity past the largest float is None.
            perplexity = math.exp(mean) if mean < math.log(sys.float_info.max) else None
            side.result |= {"tokens": score.tokens, "loss": mean, "perplexity": perplexity}
        for reference in sides[1:]:
            reference.result["mean_kl"] = score.kl / score.tokens
            reference.result["top1_agreement"] = score.agreements / score.tokens
