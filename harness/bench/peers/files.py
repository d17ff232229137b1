"""The timed model in the peers' formats. Each file is written once and shared."""

from __future__ import annotations

from pathlib import Path

from harness.bench.contracts import Peer, Subject, Unsupported, Workload
from harness.checkpoint import Config
from harness.contracts import Precision
from harness.conversion import Conversion
from harness.errors import CheckpointError
from harness.formats.architectures import ARCHITECTURES
from harness.formats.gguf_settings import settings_for
from harness.formats.llama2c_writer import write_checkpoint
from harness.ports.labels import FIRST_PIECE, labelled_vocabulary, spell
from harness.ports.layouts import Layout, pack


class GgufPeer(Peer):
    """One that is built on llama.cpp."""

    rounds_inputs = True
    features = frozenset().union(*(family.features for family in ARCHITECTURES))

    def refuses(self, config: Config, workload: Workload) -> str | None:
        try:
            ignored = settings_for(config)[2]
        except CheckpointError as error:
            return str(error)
        return f"it ignores {' and '.join(ignored)}" if ignored else None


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


def llama2c_file(subject: Subject, precision: Precision) -> Path:
    version = 2 if precision == "int8" else 0
    try:
        return subject.file(
            f"{precision}.bin", lambda path: write_checkpoint(path, subject.checkpoint, version)
        )
    except CheckpointError as error:
        raise Unsupported(str(error)) from error


def labels_file(subject: Subject, layout: Layout) -> Path:
    """A llama2.c tokenizer in which every token prints its id.

    That includes the byte tokens, most of which a program would not print. It can encode nothing.
    """

    def write(path: Path) -> None:
        size = subject.checkpoint.config.vocab_size
        path.write_bytes(pack([spell([token]) for token in range(size)], [0] * size, layout))

    return subject.file("unscored.bin" if layout == "unscored" else "labels.bin", write)
