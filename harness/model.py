"""The library's front door: ``harness.load`` and what it returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from harness import drafting, plugins
from harness.checkpoint import Config
from harness.contracts import CacheType
from harness.errors import UsageError
from harness.generation.cached_tokens import CachedTokens
from harness.generation.continuation import Completion, Continuation, Prompt
from harness.generation.feeding import feed_in_chunks, require_fit
from harness.generation.scheduler import Scheduler
from harness.generation.sequence import Sequence, step
from harness.generation.settings import GenerationSettings, checked
from harness.generation.stream import TextStream
from harness.sources.model_files import ModelFiles, PathLike
from harness.system.closing import Closable
from harness.text.tokenizer import Tokenizer

Messages = Iterable[Mapping[str, str]]

BATCH_SIZE = 16


def load(
    model: PathLike,
    backend: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    *,
    cache: CacheType = "float32",
    draft: PathLike | None = None,
) -> Model:
    """Load a file, a folder, a catalogue name or a hub id.

    By default the backend is the most preferred one that can run here (for a 4-bit file, one that
    keeps it so), the tokenizer is found
    beside the model, and every usable core gets a thread. ``cache="float16"`` halves the memory
    of keys and values, at a small cost in accuracy. A ``draft`` is a smaller model with the same
    vocabulary, whose guesses make the same text come sooner.
    """
    return Model(ModelFiles(model, tokenizer), backend, threads, cache, draft)


class Model(Closable):
    """A loaded model, made by ``harness.load``. Threads may share it."""

    def __init__(
        self,
        files: ModelFiles,
        backend: str | None,
        threads: int | None,
        cache: CacheType,
        draft: PathLike | None = None,
    ) -> None:
        chosen = plugins.installed().backend_for(files.checkpoint, backend)
        options = plugins.options_for(chosen, threads, cache)
        self.backend: str = chosen.name
        self.threads: int = options.threads
        self.config: Config = files.config
        self._tokenizer = files.own_tokenizer  # and not the files, which can then be closed
        draft_files = None if draft is None else drafting.open_draft(draft, files)
        self._engine = plugins.open_engine(chosen, files.checkpoint, options)
        smaller = None
        if draft_files and chosen.chunk_invariant:
            smaller = drafting.load_draft(draft_files, files, self.threads)
        self._speculator = drafting.speculator_for(chosen, self._engine, smaller)

    @property
    def tokenizer(self) -> Tokenizer:
        """A model without one still gives ``logits``, and raises only here."""
        return self._tokenizer.get()[1]

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The next-token logits after each of ``tokens``: (len(tokens), vocab_size)."""
        ids = self.config.token_ids(tokens)
        require_fit(ids, self.config)
        with self._engine.new_cache(len(ids)) as cache:
            return np.concatenate(list(feed_in_chunks(self._engine, cache, ids, "all")))

    def generate(self, prompt: Prompt = "", **settings: Unpack[GenerationSettings]) -> TextStream:
        """Continue text or token ids. Iterate over the result for the new text, piece by piece."""
        return self._stream(self._continue(prompt, checked(settings)))

    def chat(
        self,
        messages: Messages,
        *,
        template: str | None = None,
        **settings: Unpack[GenerationSettings],
    ) -> TextStream:
        """The reply to messages such as ``{"role": "user", "content": "Hi"}``, piece by piece."""
        from harness.text.chat import chat_ids

        settings = checked(settings, reply=True)
        ids = chat_ids(self.tokenizer, _listed(messages), template, self.config.seq_len)
        return self._stream(self._continue(ids, settings, reply=True))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Continue many prompts at once. One that fails gets an ``error`` and spares the rest."""
        rows = ({"prompt": prompt} for prompt in _many(prompts))
        return list(self.stream_batch(rows, batch_size=batch_size, **settings))

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        template: str | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Reply to many conversations at once. A final answer is held back, as ``reference``."""
        rows = ({"messages": messages} for messages in _many(conversations))
        return list(self.stream_batch(rows, template=template, batch_size=batch_size, **settings))

    def stream_batch(
        self,
        rows: Iterable[Mapping[str, Any]],
        *,
        template: str | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> Iterator[Completion]:
        """Results in order, for any number of rows that each hold ``prompt`` or ``messages``."""
        from harness.generation.batch import run_batch
        from harness.generation.rows import Row
        from harness.text.chat import ChatTemplate

        if not (isinstance(batch_size, Integral) and batch_size > 0):
            raise UsageError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
        plain, chatting = (checked(settings, reply) for reply in (False, True))
        # A fault in the settings is raised here, rather than once in every row.
        first_seed = self._continue([0], plain).seed
        chat_template = lru_cache(lambda: ChatTemplate(self.tokenizer, template))
        if template is not None:
            chat_template()

        def start(row: Row, seed: int) -> Continuation:
            if (row.prompt is None) == (row.messages is None):
                raise UsageError('A row must be an object with either "prompt" or "messages".')
            if row.prompt is not None:
                return self._continue(row.prompt, plain | {"seed": seed})
            if row.messages == [] and row.reference is not None:
                raise UsageError("The row holds only an answer. Put the user's message before it.")
            ids = chat_template().ids(row.messages, self.config.seq_len)
            return self._continue(ids, chatting | {"seed": seed}, reply=True)

        return run_batch(self._engine, self._speculator, _many(rows), start, first_seed, batch_size)

    def sequence(self, capacity: int | None = None) -> Sequence:
        """An empty sequence with room for ``capacity`` tokens: by default, the whole context."""
        cached = CachedTokens(self._engine, self._engine.new_cache(capacity))
        return Sequence(cached, lambda: self.tokenizer, self._speculator)

    def step(self, feeds: Iterable[tuple[Sequence, Iterable[int]]]) -> NDArray[np.float32]:
        """Feed each sequence its tokens in one batch. Returns their next logits: (feeds, vocab)."""
        return step(self._engine, feeds)

    def _stream(self, continuation: Continuation) -> TextStream:
        return TextStream(Scheduler(self._engine, speculator=self._speculator), continuation)

    def _continue(
        self, prompt: Prompt, settings: GenerationSettings, reply: bool = False
    ) -> Continuation:
        return Continuation(prompt, settings, self.tokenizer, self.config, reply=reply)

    def close(self) -> None:
        """Free the weights, caches and threads. This also happens when the model is collected."""
        self._engine.close()
        if self._speculator:
            self._speculator.close()


def _many(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"A batch takes a list, not one {type(items).__name__}. Put it in [ ].")
    return items


def _listed(messages: Any) -> Any:
    return list(messages) if isinstance(messages, Iterator) else messages
