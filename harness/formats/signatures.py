"""Files that are often mistaken for a checkpoint, recognised so that the refusal can name them."""

from __future__ import annotations

import re

from harness.errors import CheckpointError
from harness.formats.weights_file import WeightsFile

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")
PICKLE_REMEDY = (
    "Pickles can run code when opened, so they are never read. If you trust the model, save it as "
    "safetensors with transformers' save_pretrained, or export it with llama2.c's export.py."
)


def is_pickle_name(name: str) -> bool:
    return name.endswith(PICKLE_SUFFIXES) or bool(re.fullmatch(r"pytorch_model.*\.bin", name))


def refuse_placeholder(file: WeightsFile) -> None:
    """Refuse the text that a failed download leaves under a model's name."""
    start = _start(file)
    if start.startswith(b"version https://git-lfs"):
        size = re.search(rb"^size (\d+)", start, re.MULTILINE)
        weights = f"{int(size[1]):,} bytes of weights" if size else "weights"
        raise CheckpointError(
            f"{file.path} is a Git LFS pointer of {file.size:,} bytes, not the {weights} that it "
            "stands for. Run `git lfs pull` in its repository, or download the file itself."
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        raise CheckpointError(
            f"{file.path} is an HTML page of {file.size:,} bytes, not a model. Download the file "
            "itself: on Hugging Face its address has /resolve/ where the page's has /blob/."
        )


def refuse_foreign(file: WeightsFile) -> None:
    """Refuse what is known not to be a llama2.c checkpoint, whose version 0 has no signature."""
    refuse_placeholder(file)
    start = _start(file)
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


def _start(file: WeightsFile) -> bytes:
    return file.head(min(file.size, 256))
