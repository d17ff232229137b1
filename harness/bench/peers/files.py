"""The timed model in the peers' formats. Each file is written once and shared."""

from __future__ import annotations

import functools
import gzip
import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Peer, Subject, Unsupported, Workload
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import Precision
from harness.conversion import Conversion
from harness.engine.speculative.corpus import CORPUS
from harness.errors import CheckpointError
from harness.formats.architectures import ARCHITECTURES
from harness.formats.gguf import for_llama_cpp
from harness.formats.llama2c import write_checkpoint
from harness.ports.fixtures import (
    BOS,
    FIRST_PIECE,
    Layout,
    labelled_vocabulary,
    labels_of,
    pack,
    tokenizer_bytes,
)
from harness.tokenizer.base import SPACE_MARK


class GgufPeer(Peer):
    """A peer that is built on llama.cpp, and so reads GGUF."""

    rounds_inputs = True
    features = frozenset().union(*(family.features for family in ARCHITECTURES))

    def refuses(self, config: Config, workload: Workload) -> str | None:
        try:
            fitted = for_llama_cpp(config)
        except CheckpointError as error:
            return str(error)
        return None if fitted == config else "it ignores this model's sliding window"

    def prepare(self, subject: Subject) -> None:
        gguf_file(subject, self.precision)


def gguf_file(subject: Subject, precision: Precision) -> Path:
    if subject.packed_file and precision == "int8":
        return subject.packed_file

    def write(path: Path) -> None:
        from harness.formats.gguf_writer import write_gguf

        size = subject.checkpoint.config.vocab_size
        vocabulary = labelled_vocabulary(size, {}) if size >= FIRST_PIECE else None
        write_gguf(
            path, subject.checkpoint, "q8_0" if precision == "int8" else "stored", vocabulary
        )

    return subject.file(f"{precision}.gguf", write)


def gguf_with_tokenizer(subject: Subject, precision: Precision) -> Path:
    if subject.packed_file and precision == "int8":
        return subject.packed_file

    def write(path: Path) -> None:
        kind = "gguf-q8_0" if precision == "int8" else "gguf"
        Conversion(subject.checkpoint, subject.tokenizer(), path, kind).write(lambda *_: None)

    return subject.file(f"{precision}-text.gguf", write)


def corpus_as_json(subject: Subject) -> Path:
    """Return our draft corpus as a list of texts, for ik_llama.cpp's suffix tree."""
    return subject.file("corpus.json", lambda path: path.write_text(json.dumps(_corpus())))


def corpus_as_ngram_cache(subject: Subject) -> Path:
    """Return our draft corpus as llama.cpp's static n-gram cache, which counts what follows a pair.

    Each record is int32s: the pair, two of -1, a length, and that many (token, count).
    """

    def write(path: Path) -> None:
        following: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        for ids in map(subject.tokenizer().encode, _corpus()):
            for first, second, third in zip(ids, ids[1:], ids[2:], strict=False):
                following[first, second][third] += 1
        records = (
            [*pair, -1, -1, len(counts), *chain(*counts.items())]
            for pair, counts in following.items()
        )
        np.fromiter(chain.from_iterable(records), np.int32).tofile(path)

    return subject.file("corpus.ngrams", write)


def _corpus() -> list[str]:
    return gzip.decompress(CORPUS.read_bytes()).decode().split("\f")


def llama2c_file(subject: Subject, precision: Precision) -> Path:
    version = 2 if precision == "int8" else 0
    try:
        return subject.file(
            f"{precision}.bin", lambda path: write_checkpoint(path, subject.checkpoint, version)
        )
    except CheckpointError as error:
        raise Unsupported(str(error)) from error


def labels_file(subject: Subject, layout: Layout) -> Path:
    """Return a llama2.c tokenizer in which every token prints its id.

    That includes the byte tokens, most of which a program would not print. It can encode nothing.
    """

    def write(path: Path) -> None:
        size = subject.checkpoint.config.vocab_size
        path.write_bytes(pack([labels_of([token]) for token in range(size)], [0] * size, layout))

    return subject.file("unscored.bin" if layout == "unscored" else "labels.bin", write)


def files_with_bytes(subject: Subject, precision: Precision, layout: Layout) -> tuple[Path, Path]:
    """Return a model and a well-formed tokenizer, for a port that needs the byte tokens.

    The model's tokens move up past the fixed ones, and still print the ids that they had.
    """
    size = subject.checkpoint.config.vocab_size
    pieces = dict.fromkeys([SPACE_MARK, *(labels_of([token]) for token in range(size))], 0.0)
    vocabulary = labelled_vocabulary(FIRST_PIECE + len(pieces), pieces)
    folder = subject.scratch / "with-bytes"
    folder.mkdir(exist_ok=True)
    moved = Subject(_shift_tokens(subject.checkpoint, len(vocabulary) - size), folder)
    tokenizer = moved.file(
        f"{layout}.bin", lambda path: path.write_bytes(tokenizer_bytes(vocabulary, layout))
    )
    return llama2c_file(moved, precision), tokenizer


def _shift_tokens(checkpoint: Checkpoint, count: int) -> Checkpoint:
    """The same model with ``count`` tokens before its own, except that BOS keeps its id.

    The new rows are the mean of the old. Their logit is then the mean logit, which never wins.
    """

    def moved(tensor: Tensor) -> Tensor:
        @functools.cache
        def rows() -> NDArray[np.float32]:
            old = tensor.float32()
            new = np.concatenate([np.tile(old.mean(axis=0), (count, 1)), old])
            new[[BOS, count + BOS]] = new[[count + BOS, BOS]]
            return new

        shape = (tensor.shape[0] + count, tensor.shape[1])
        return Tensor(tensor.name, shape, "float32", lambda start, stop: rows()[start:stop])

    config, tensors = checkpoint.config, checkpoint.tensors
    outer = {name: moved(tensors[name]) for name in {"embedding", "classifier"} & tensors.keys()}
    return Checkpoint(replace(config, vocab_size=config.vocab_size + count), {**tensors, **outer})
