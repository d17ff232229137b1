"""Files that are often mistaken for a checkpoint, recognised so that the refusal can name them."""

from __future__ import annotations

import re

from harness.errors import CheckpointError
from harness.files.reading import read_start
from harness.formats.weights_file import WeightsFile

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
PICKLE_REMEDY = (
    "Pickles can run code when opened, so they are never read. If you trust the model, save it as "
    "safetensors with transformers' save_pretrained, or export it with llama2.c's export.py."
)


def is_pickle_name(name: str) -> bool:
    return name.endswith(PICKLE_SUFFIXES) or bool(re.fullmatch(r"pytorch_model.*\.bin", name))


def refuse_foreign(file: WeightsFile) -> None:
    """Refuse what is known not to be a llama2.c checkpoint, whose version 0 has no signature."""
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
