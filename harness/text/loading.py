"""Opening a tokenizer of any kind, and checking that it fits its model."""

from __future__ import annotations

from pathlib import Path

from harness.errors import TokenizerError
from harness.gguf_header import is_gguf, read_header
from harness.text.byte_vocabulary import ByteTokenizer, read_alphabet
from harness.text.llama2c import read_vocabulary
from harness.text.merging import MergingTokenizer
from harness.text.saving import PIPELINE, load_own
from harness.text.tokenizer import Tokenizer

_FOLDER_FILES = ("tokenizer.json", "tokenizer.model")  # the first one present wins
_LARGEST_FILE = 256 << 20  # bytes; the largest published tokenizers are about an eighth of this


def load_tokenizer(path: Path, model_vocab_size: int | None = None) -> Tokenizer:
    """Open a llama2.c ``.bin``, a ``.model``, a ``tokenizer.json``, a folder or a GGUF file.

    Any other text file stands for its distinct bytes, which are llama2-notorch's vocabulary.
    """
    try:
        if path.is_dir():
            path = _file_in(path)
        if is_gguf(path):
            return _load_embedded(path, model_vocab_size)
        if _is_training_text(path):
            return ByteTokenizer(read_alphabet(path, model_vocab_size))
        _refuse_impostor(path)
        if path.suffix.lower() in (".json", ".model"):
            tokenizer = _load_with_settings(path)
            # Hugging Face models round their embedding up, or keep a few rows spare.
            padding = max(128, tokenizer.vocab_size // 16)
        else:
            tokenizer, padding = MergingTokenizer(read_vocabulary(path)), 0
    except OSError as error:
        raise TokenizerError(
            f"Cannot read the tokenizer {error.filename or path}: {error.strerror}. Check the path."
        ) from None
    if model_vocab_size is not None and not 0 <= model_vocab_size - tokenizer.vocab_size <= padding:
        raise TokenizerError(
            f"{path} has {tokenizer.vocab_size:,} tokens, but the model has {model_vocab_size:,}. "
            "Give the tokenizer that the model was trained with."
        )
    return tokenizer


def count_tokens(path: Path) -> int | None:
    """The size of a llama2.c tokenizer file, or None, found at once, for any other file."""
    try:
        return len(read_vocabulary(path))
    except (OSError, TokenizerError):
        return None


def _load_embedded(path: Path, model_vocab_size: int | None) -> Tokenizer:
    from harness.text.gguf_tokenizer import PREFIX, from_settings

    settings = read_header(path).settings
    tokenizer = from_settings(path, settings)
    listed = len(settings[f"{PREFIX}tokens"])  # with those that stand for spare rows
    if model_vocab_size is not None and not tokenizer.vocab_size <= model_vocab_size <= listed:
        raise TokenizerError(
            f"{path} has {listed:,} tokens, but the model has {model_vocab_size:,}. "
            "Give the tokenizer that the model was trained with."
        )
    return tokenizer


def _file_in(folder: Path) -> Path:
    for name in _FOLDER_FILES:
        if (folder / name).exists():
            return folder / name
    raise TokenizerError(
        f"{folder} has no {' or '.join(_FOLDER_FILES)}. Put one there, or name a tokenizer file."
    )


def _is_training_text(path: Path) -> bool:
    if path.suffix.lower() in (".bin", ".json", ".model"):
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return bool(head) and 0 not in head  # a llama2.c tokenizer starts with a small int32


def _refuse_impostor(path: Path) -> None:
    """Name the things that a failed download, or a slip, leaves in a tokenizer's place."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise TokenizerError(f"{path} is empty. Download or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise TokenizerError(f"{path} is a Git LFS pointer, not a tokenizer. Run `git lfs pull`.")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise TokenizerError(f"{path} is an HTML page, not a tokenizer. Download the raw file.")
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise TokenizerError(
            f"{path} is {size:,} bytes, too large for a tokenizer. Check that it is not the model."
        )


def _load_with_settings(path: Path) -> Tokenizer:
    # Imported here, so that each kind of file pays for its own library alone.
    from harness.text.settings import Settings

    try:
        if path.name == PIPELINE and (own := load_own(path.parent)):
            return own
        settings = Settings.read(path.parent)
        if path.suffix.lower() == ".json":
            from harness.text.tokenizer_json import JsonTokenizer

            return JsonTokenizer(path, settings)
        from harness.text.sentencepiece_model import SentencePieceTokenizer

        return SentencePieceTokenizer(path, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TokenizerError(
            f"{path}, or a configuration file beside it, has a missing or malformed field "
            f"({error}). Download or export them again."
        ) from error
