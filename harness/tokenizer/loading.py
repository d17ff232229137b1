"""Opening a tokenizer of any kind, and checking that it fits its model."""

from __future__ import annotations

import hashlib
import re
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from harness.errors import TokenizerError
from harness.files.gguf_header import is_gguf, read_header
from harness.files.reading import read_text, require_small
from harness.tokenizer.base import MAX_FILE_BYTES, Tokenizer
from harness.tokenizer.bpe import BPETokenizer, ByteTokenizer, read_alphabet
from harness.tokenizer.config import (
    LLAMA2C_CONFIG,
    MAX_TOKENS,
    SAMPLING_KEYS,
    Spacing,
    TokenizerConfig,
    read_tokenizer_config,
)
from harness.tokenizer.llama2c import read_vocabulary
from harness.tokenizer.saving import METADATA_KEY, TOKENIZER_BIN, TOKENIZER_JSON, VERSION, checksums

TOKENIZER_FILES = (TOKENIZER_JSON, "tokenizer.model")  # in a Hugging Face folder, best first


Builder = Callable[[], Tokenizer]
Metadata = Mapping[str, Any]

# Each LoRA run has a copy of its base's tokenizer, which takes tens of megabytes once it is built.
_in_use: weakref.WeakValueDictionary[bytes, Tokenizer] = weakref.WeakValueDictionary()


def load_tokenizer(
    path: Path,
    model_vocab_size: int | None = None,
    *,
    model: Path | None = None,
    base: Path | None = None,
    version_1: bool = False,
) -> Tokenizer:
    """Open a llama2.c ``.bin``, a ``.model``, a ``tokenizer.json``, a folder or a GGUF file.

    Any other text file stands for its distinct bytes, which are llama2-notorch's vocabulary.
    ``model`` and ``base`` are the model and, for an adapter, its base: see ``_find_config``.
    ``version_1`` is for resuming a training run of data version 1.
    """
    return read_tokenizer(path, model_vocab_size, model, base, version_1=version_1)()


def read_tokenizer(
    path: Path,
    model_vocab_size: int | None,
    model: Path | None,
    base: Path | None,
    metadata: Metadata | None = None,
    version_1: bool = False,
) -> Builder:
    """Read the files now, and return a function that does the slow rest of ``load_tokenizer``.

    ``metadata`` is that of ``model``, if it is a GGUF file whose header has been read.
    """
    try:
        path = _file_in(path) if path.is_dir() else path
        if is_gguf(path):
            own = metadata if metadata and path == model else read_header(path).metadata
            return partial(_from_gguf, path, own, model_vocab_size)
        if _is_training_text(path):
            alphabet = read_alphabet(path, model_vocab_size)
            return partial(_fitting, ByteTokenizer(alphabet), path, model_vocab_size)
        require_small(path, TokenizerError, MAX_FILE_BYTES)
        if not path.stat().st_size:
            raise TokenizerError(f"{path} is empty. Download or export it again.")
        if path.suffix.lower() not in (".json", ".model"):
            return partial(_fitting, BPETokenizer(read_vocabulary(path)), path, model_vocab_size)
        config = _find_config(path.parent, model, base, metadata)
        build = _read(path, replace(config, embedding_rows=model_vocab_size))
    except OSError as error:
        raise TokenizerError(
            f"Cannot read the tokenizer {error.filename or path}: {error.strerror}. Check the path."
        ) from None

    def finish() -> Tokenizer:
        tokenizer = build()
        if version_1:
            from harness.tokenizer.version1 import as_version_1

            tokenizer = as_version_1(tokenizer, path)
        # Hugging Face models round their embedding up, or keep a few rows spare.
        return _fitting(tokenizer, path, model_vocab_size, max(128, tokenizer.vocab_size // 16))

    return finish


def _from_gguf(path: Path, metadata: Metadata, model_vocab_size: int | None) -> Tokenizer:
    from harness.tokenizer.gguf import PREFIX, tokenizer_from_metadata

    tokenizer = tokenizer_from_metadata(path, metadata)
    padding = len(metadata[f"{PREFIX}tokens"]) - tokenizer.vocab_size
    return _fitting(tokenizer, path, model_vocab_size, padding)


def _fitting(
    tokenizer: Tokenizer, path: Path, model_vocab_size: int | None, padding: int = 0
) -> Tokenizer:
    """Check the size. The embedding may have up to ``padding`` rows beyond the vocabulary."""
    size = tokenizer.vocab_size
    if size > MAX_TOKENS:
        reason = f"the limit is {MAX_TOKENS:,}"
    elif model_vocab_size is not None and not size <= model_vocab_size <= size + padding:
        reason = f"the model has {model_vocab_size:,}"
    else:
        return tokenizer
    raise TokenizerError(
        f"{path} has {size:,} tokens, but {reason}. "
        "Give the tokenizer that the model was trained with."
    )


def count_tokens(path: Path) -> int | None:
    """Return the size of a llama2.c tokenizer file, or None for any other file."""
    try:
        return len(read_vocabulary(path))
    except (OSError, TokenizerError):
        return None


def _file_in(folder: Path) -> Path:
    for name in TOKENIZER_FILES:
        if (folder / name).exists():
            return folder / name
    raise TokenizerError(
        f"{folder} has no {' or '.join(TOKENIZER_FILES)}. Put one there, or name a tokenizer file."
    )


def _is_training_text(path: Path) -> bool:
    if path.suffix.lower() in (".bin", ".json", ".model") or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return bool(head) and 0 not in head  # a llama2.c tokenizer starts with a small int32


def _find_config(
    folder: Path, model: Path | None, base: Path | None, metadata: Metadata | None
) -> TokenizerConfig:
    """Return the config in the tokenizer's folder, or else the model's, or else llama2.c's.

    Sampling defaults always come from the model. An adapter that has no generation_config.json
    takes that of its base, and also stops at the base's EOS tokens.
    """
    config = read_tokenizer_config(folder) or _config_of(model, metadata) or LLAMA2C_CONFIG
    if model and folder != model:
        sampling_keys = (*SAMPLING_KEYS, "do_sample")
        generation = {k: v for k, v in config.generation.items() if k not in sampling_keys}
        if model_config := _config_of(model, metadata):
            generation |= model_config.generation
        config = replace(config, generation=generation)
    base_config = None if config.generation else _config_of(base)
    if base_config:
        eos_tokens = [*config.eos_tokens, *base_config.eos_tokens]
        config = replace(config, eos_tokens=eos_tokens, generation=base_config.generation)
    return config


def _config_of(model: Path | None, metadata: Metadata | None = None) -> TokenizerConfig | None:
    if model and is_gguf(model):
        from harness.tokenizer.gguf import config_from_metadata

        return config_from_metadata(metadata or read_header(model).metadata)
    return read_tokenizer_config(model) if model and model.is_dir() else None


def _read(path: Path, config: TokenizerConfig) -> Builder:
    """Read a .json or .model file, and import only the library that it needs."""
    native = _load_native(path.parent, config) if path.name == TOKENIZER_JSON else None
    if native:
        return lambda: native
    if path.suffix.lower() == ".json":
        return partial(_from_json, path, config, read_text(path, TokenizerError, MAX_FILE_BYTES))
    from harness.tokenizer.sentencepiece import SentencePieceTokenizer

    tokenizer = SentencePieceTokenizer(path, config)
    return lambda: tokenizer


def _from_json(path: Path, config: TokenizerConfig, text: str) -> Tokenizer:
    from harness.tokenizer.huggingface import HuggingFaceTokenizer

    key = hashlib.sha256(ascii(config).encode() + text.encode()).digest()
    if (tokenizer := _in_use.get(key)) is None:
        tokenizer = _in_use[key] = HuggingFaceTokenizer(path, config, text)
    return tokenizer


def _load_native(folder: Path, config: TokenizerConfig) -> Tokenizer | None:
    """Load a tokenizer that we saved, with no library. Return None if its files have changed."""
    metadata = config.config_json.get(METADATA_KEY)
    if not isinstance(metadata, dict) or metadata.get("version") not in range(1, VERSION + 1):
        return None
    files = {}
    for name in [TOKENIZER_JSON] if "bytes" in metadata else [TOKENIZER_JSON, TOKENIZER_BIN]:
        if (folder / name).exists():
            require_small(folder / name, TokenizerError, MAX_FILE_BYTES)
            files[name] = (folder / name).read_bytes()
    if metadata.get("crc32") != checksums(files):
        return None
    if "bytes" in metadata:
        alphabet = metadata["bytes"]
        is_hex = isinstance(alphabet, str) and re.fullmatch("([0-9a-f]{2}){1,256}", alphabet)
        return ByteTokenizer(bytes.fromhex(alphabet), config) if is_hex else None
    spacing = metadata.get("spacing", "first")  # Version 1 has no such key.
    if spacing not in get_args(Spacing):
        return None
    config = replace(config, spacing=spacing, stops_at_bos=True)
    return BPETokenizer(read_vocabulary(folder / TOKENIZER_BIN), config)
