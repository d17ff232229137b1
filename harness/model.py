"""The library's front door: ``harness.load`` and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness import plugins
from harness.checkpoint import Config
from harness.contracts import Options
from harness.cores import thread_count
from harness.generation.continuation import Continuation
from harness.generation.feeding import feed_in_chunks, require_fit
from harness.generation.settings import Settings
from harness.generation.stream import TextStream
from harness.model_files import ModelFiles, PathLike
from harness.text.tokenizer import Tokenizer


def load(
    model: PathLike,
    backend: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
) -> Model:
    """Load a file, a folder, a catalogue name or a hub id.

    By default the backend is the most preferred one that can run here, the tokenizer is found
    beside the model, and every usable core gets a thread.
    """
    return Model(ModelFiles(model, tokenizer), backend, threads)


class Model:
    """A loaded model, made by ``harness.load``. Threads may share it."""

    def __init__(self, files: ModelFiles, backend: str | None, threads: int | None) -> None:
        chosen = plugins.installed().backend(backend)
        self.backend: str = chosen.name
        self.threads: int = thread_count(threads)
        self.config: Config = files.config
        self._files = files
        self._engine = chosen.load(files.checkpoint, Options(threads=self.threads))

    @property
    def tokenizer(self) -> Tokenizer:
        """Looked for on first use, since ``logits`` needs none."""
        return self._files.tokenizer

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The next-token logits after each of ``tokens``: (len(tokens), vocab_size)."""
        ids = self.config.token_ids(tokens)
        require_fit(ids, self.config)
        with self._engine.new_cache(len(ids)) as cache:
            return np.concatenate(list(feed_in_chunks(self._engine, cache, ids, "all")))

    def generate(
        self,
        prompt: str | Sequence[int] = "",
        *,
        max_tokens: int | None = Settings.max_tokens,
        temperature: float = Settings.temperature,
        top_p: float = Settings.top_p,
        seed: int | None = None,
    ) -> TextStream:
        """Continue text or token ids. Iterate over the result for the new text, piece by piece.

        ``max_tokens=None`` goes on until a stop token or the end of the context.
        """
        settings = Settings(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        return TextStream(self._engine, Continuation(prompt, settings, self.tokenizer, self.config))

    def close(self) -> None:
        """Free the weights, caches and threads. This also happens when the model is collected."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
