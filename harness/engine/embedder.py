"""Embedding and reranking: from texts to tokens, to passes of the model, to vectors or scores.

Each text is pooled, normalised and scored on its own, without BLAS, so that its bits do not depend
on the other texts of its batch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint
from harness.encoder import Encoder, EncoderInput
from harness.engine.request import Group, HiddenStatesRequest, ModelInfo
from harness.engine.runner import Runner
from harness.errors import TextTooLong, UsageError
from harness.formats.embedding_spec import EmbeddingSpec
from harness.sampling import POSITIVE_COUNT
from harness.tokenizer.long_texts import encode_starts

Floats = NDArray[np.float32]

PASS_TOKENS = 4096  # the most tokens in one pass, unless a single text has more
TOKENIZER_BATCH = 256  # texts
# If a query and a text are both cut, the longer keeps the odd token. They are compared this far.
QUERY_TOKENS = 16_384


def _weighted_mean(rows: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
    return np.asarray((rows[first:] * weights[:, None]).sum(axis=0) / weights.sum())


# Each takes a text's rows, and the position of the first row that counts.
POOLING: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, first: rows[first],
    "max": lambda rows, first: rows[first:].max(axis=0),
    "mean": lambda rows, first: np.add.reduce(rows[first:]) / (len(rows) - first),
    "mean_sqrt_len_tokens": lambda rows, first: rows[first:].sum(0) / (len(rows) - first) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, first: rows[-1],
}


class TextReader:
    """What embedding and reranking share: tokenising, the length limit and the passes."""

    def __init__(self, model: ModelInfo, spec: EmbeddingSpec, engine: Encoder | Runner) -> None:
        self._model, self._spec, self._engine = model, spec, engine
        self.max_tokens = min(spec.max_tokens or model.max_context, model.max_context)

    def close(self) -> None:
        engine = self._engine
        (engine.scheduler.engine if isinstance(engine, Runner) else engine).close()

    def limit_memory(self, memory: int) -> None:
        """Keep a decoder's KV caches within so many bytes. Call this before any text is read.

        A text that does not fit is refused. It is never cut shorter, which would change its vector.
        """
        assert isinstance(self._engine, Runner)
        scheduler = self._engine.scheduler
        scheduler.configure(scheduler.max_batch, memory, prefix_memory=0)
        self._model = self._model._replace(max_context=scheduler.context_within(memory))

    def _token_ids(self, texts: Iterable[str], prompt: str, limit: int) -> Iterator[list[int]]:
        """Yield each text's ids without special tokens. Past ``limit``, some may be left out."""
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise UsageError(
                f"Give a list of texts, not one {type(texts).__name__}. Put it in [ ]."
            )
        unread, tokenizer = iter(texts), self._model.tokenizer()
        while batch := list(islice(unread, TOKENIZER_BATCH)):
            for text in batch:
                if not isinstance(text, str):
                    raise UsageError(f"Each text must be a string, and one is {text!r:.40}.")
            batch = [prompt + text for text in batch] if prompt else batch
            batch = [text.lower() for text in batch] if self._spec.lowercase else batch
            yield from encode_starts(tokenizer, batch, limit)

    def _room(self, n_special: int) -> int:
        if self.max_tokens <= n_special:
            raise UsageError(f"This model's limit of {self.max_tokens} tokens holds no text.")
        return self.max_tokens - n_special

    def _last_layer(self, inputs: Iterable[EncoderInput], only: str) -> Iterator[list[Floats]]:
        """Yield each pass's outputs, which are (tokens, dim) for each of its texts.

        If ``only`` is "cls" or "lasttoken", the other rows may be left out.
        """
        for texts in _packed(inputs):
            if isinstance(self._engine, Runner):
                yield _decoder_states(self._engine, self._model, texts, only == "lasttoken")
            elif only == "cls":
                yield list(self._engine.encode(texts, first_only=True)[:, None])
            else:
                rows = self._engine.encode(texts)
                starts = accumulate((len(text.tokens) for text in texts), initial=0)
                yield [rows[start:stop] for start, stop in pairwise(starts)]


class Embedder(TextReader):
    def prompt_for(self, prompt: str | None, name: str | None) -> str:
        """Return the given prompt, the one of that name, or else the model's default."""
        if prompt is not None and name is not None:
            raise UsageError("Give a prompt or a prompt's name, but not both.")
        if name is not None and name not in list(self._spec.prompts):
            known = ", ".join(self._spec.prompts) or "none"
            raise UsageError(
                f"This model has no prompt named {name!r:.40}. It has {known}. "
                "Choose one, or give the prompt itself."
            )
        if not isinstance(prompt, str | None):
            raise UsageError(f"The prompt must be a string, not {prompt!r:.40}.")
        if prompt is None:
            return self._spec.default_prompt if name is None else self._spec.prompts[name]
        return prompt

    def width(self, dimensions: int | None = None) -> int:
        """Return the length of a vector, checking ``dimensions`` if the caller asks for fewer."""
        full = self._model.config.dim * len(self._spec.pooling)
        full = min(full, self._spec.truncate_dim or full)
        if dimensions is not None:
            POSITIVE_COUNT.require("dimensions", dimensions)
            if dimensions > full:
                raise UsageError(f"dimensions is {dimensions:,}, but this model has only {full:,}.")
        return dimensions or full

    def inputs(self, texts: Iterable[str], prompt: str, truncate: bool) -> Iterator[EncoderInput]:
        before, _, after, _ = self._model.tokenizer().special_frame(pair=False)
        room = self._room(len(before) + len(after))
        for index, ids in enumerate(self._token_ids(texts, prompt, room)):
            if len(ids) > room and not truncate:
                raise TextTooLong(index, self.max_tokens)
            if not (before or ids or after):
                raise UsageError(f"The text at index {index} has no tokens. Leave it out.")
            yield EncoderInput(before + ids[:room] + after)

    def passes(
        self, inputs: Iterable[EncoderInput], prompt: str, dimensions: int | None
    ) -> Iterator[Floats]:
        """Yield the vectors of one pass at a time: (texts, width)."""
        spec, width, first = self._spec, self.width(dimensions), 0
        if prompt and not spec.include_prompt:
            before = self._model.tokenizer().special_frame(pair=False).before
            first = len(before) + len(next(self._token_ids([prompt], "", self.max_tokens)))
        only = spec.pooling[0] if len(spec.pooling) == 1 and not first else ""
        pools = [POOLING[mode] for mode in spec.pooling]
        for states in self._last_layer(inputs, only):
            pooled = [pool(it, min(first, len(it) - 1)) for it in states for pool in pools]
            vectors = np.array(pooled, np.float32).reshape(len(states), -1)[:, :dimensions]
            if spec.normalize:
                lengths = np.sqrt((vectors * vectors).sum(axis=1, keepdims=True))
                vectors /= np.maximum(lengths, 1e-12)
            yield vectors[:, :width]


class Reranker(TextReader):
    def __init__(
        self, model: ModelInfo, spec: EmbeddingSpec, encoder: Encoder, checkpoint: Checkpoint
    ) -> None:
        super().__init__(model, spec, encoder)
        names = "pooler", "pooler_bias", "score", "score_bias"
        self._head = [checkpoint.tensors[name].float32() for name in names]

    def inputs(self, query: str, texts: Iterable[str], truncate: bool) -> Iterator[EncoderInput]:
        before, between, after, second_type = self._model.tokenizer().special_frame(pair=True)
        room = self._room(len(before) + len(between) + len(after))
        [query_ids] = self._token_ids([query], self._spec.default_prompt, max(room, QUERY_TOKENS))
        for index, ids in enumerate(self._token_ids(texts, "", max(room, len(query_ids)))):
            if len(query_ids) + len(ids) > room and not truncate:
                raise TextTooLong(index, self.max_tokens, with_query=True)
            n_query = _query_share(len(query_ids), len(ids), room)
            first, second = before + query_ids[:n_query] + between, ids[: room - n_query] + after
            yield EncoderInput(first + second, [0] * len(first) + [second_type] * len(second))

    def passes(self, inputs: Iterable[EncoderInput]) -> Iterator[Floats]:
        """Yield the scores of one pass at a time: (texts,)."""
        pooler, pooler_bias, score, score_bias = self._head
        for states in self._last_layer(inputs, "cls"):
            pooled = (np.tanh((pooler * it[0]).sum(axis=1) + pooler_bias) for it in states)
            yield np.array([(score[0] * it).sum() + score_bias[0] for it in pooled], np.float32)


def _query_share(n_query: int, n_text: int, room: int) -> int:
    """Return the query's tokens that are kept. As in transformers, the longer text is cut first."""
    half = (room + 1) // 2 if n_query > n_text else room // 2
    return min(n_query, max(half, room - n_text))


def _packed(inputs: Iterable[EncoderInput]) -> Iterator[list[EncoderInput]]:
    """Group texts, in order, into passes of at most PASS_TOKENS."""
    texts, n_tokens = list[EncoderInput](), 0
    for text in inputs:
        if texts and n_tokens + len(text.tokens) > PASS_TOKENS:
            yield texts
            texts, n_tokens = [], 0
        texts.append(text)
        n_tokens += len(text.tokens)
    if texts:
        yield texts


def _decoder_states(
    runner: Runner, model: ModelInfo, texts: list[EncoderInput], last_only: bool
) -> list[Floats]:
    """Prefill the texts as one group of requests. Returns each one's rows after the final norm."""
    group, start = Group(), None if last_only else 0
    requests = [
        HiddenStatesRequest(
            list(ids), model, group=group, logits_from=start, use_prefix_cache=False
        )
        for ids, _ in texts
    ]
    try:
        for request in requests:
            runner.want(request, 1, threading.get_ident())
        # The copy frees the other layers' states.
        return [np.concatenate([b[:, -1].copy() for b in runner.logits(it)]) for it in requests]
    finally:
        for request in requests:
            if not request.finished:
                runner.abort(request)
