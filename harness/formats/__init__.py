"""One module per file format, each reading a Checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from harness.checkpoint import Checkpoint
from harness.errors import CheckpointError
from harness.files.gguf_header import is_gguf
from harness.files.reading import read_start
from harness.formats import embedding_spec, gguf, huggingface, llama2c, notorch
from harness.formats.embedding_spec import EmbeddingSpec
from harness.formats.weights_file import PICKLE_REMEDY, WeightsFile, is_pickle_name


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a model of any format. Weights are read only when asked for."""
    try:
        if folder := huggingface.folder_of(path):
            return huggingface.read(folder, path if path.suffix == ".safetensors" else None)
        file = WeightsFile(path)
        if is_gguf(path):
            return gguf.read(file)
        if notorch.is_notorch(path):
            return notorch.read(file)
        _refuse_other_formats(file)
        return llama2c.read(file)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


def read_embedding_spec(path: Path, checkpoint: Checkpoint) -> EmbeddingSpec | None:
    """Return how the model at ``path`` embeds or reranks, or None if it generates text."""
    is_encoder = checkpoint.config.encoder is not None
    if checkpoint.metadata is not None:
        return embedding_spec.from_gguf(path, checkpoint.metadata, is_encoder)
    folder = huggingface.folder_of(path)
    if not (folder and (is_encoder or embedding_spec.has_pooling(folder))):
        return None
    return embedding_spec.from_folder(folder)


def _refuse_other_formats(file: WeightsFile) -> None:
    """Refuse a file that is clearly not llama2.c's, whose version 0 has no signature."""
    start = read_start(file.path, CheckpointError)
    # A dim of 640 also starts 80 02, but goes on with a zero where a pickle has an opcode.
    pickled = re.match(rb"\x80[\x02-\x05][^\x00]", start)
    if pickled or start.startswith(b"PK\x03\x04") or is_pickle_name(file.path.name):
        raise CheckpointError(
            f"{file.path} is a zip archive or pickled PyTorch weights. {PICKLE_REMEDY}"
        )
    if file.path.suffix.lower() == ".gguf" and file.size:
        raise CheckpointError(
            f"{file.path} does not start as a GGUF file does. Download it again or, if it is in "
            "another format, rename it."
        )
    if start[4:10] == b'\0\0\0\0{"':
        raise CheckpointError(
            f"{file.path} holds safetensors. Name it model.safetensors and put it in a folder "
            "with its config.json."
        )
