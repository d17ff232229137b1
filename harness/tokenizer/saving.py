"""Saving a tokenizer as the files of a Hugging Face folder.

A scored vocabulary or a byte alphabet is written twice: as a tokenizer.json for other programs,
and in a native form that keeps the scores and loads with no library. tokenizer_config.json holds
checksums of both, so that if someone edits tokenizer.json, the native form is ignored.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import TokenizerError
from harness.files.atomic import write_file
from harness.tokenizer.base import BYTE_TO_UNICODE, SPACE_MARK, Tokenizer, TokenType, Vocabulary
from harness.tokenizer.config import (
    CONFIG,
    GENERATION_CONFIG,
    SENTENCEPIECE_SPECIALS,
    AddedToken,
    TokenizerConfig,
    as_json,
    is_always_special,
)
from harness.tokenizer.llama2c import vocabulary_bytes

TOKENIZER_JSON, TOKENIZER_BIN = "tokenizer.json", "tokenizer.bin"
METADATA_KEY, VERSION = "llama_harness", 2
# transformers takes this class's pipeline from the file. It would rebuild a LlamaTokenizer's.
FAST_CLASS = "PreTrainedTokenizerFast"
FAST_CONFIG = {
    "tokenizer_class": FAST_CLASS,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}

Json = dict[str, Any]

# The steps that turn text into SentencePiece's spelling, and back.
MARK_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
SCORED_DECODERS: tuple[Json, ...] = (
    {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
)


def save_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Write into an existing folder. tokenizer_config.json is last, so it marks a whole save."""
    generation = {**tokenizer.config.generation, **special_ids(tokenizer)}
    files = {GENERATION_CONFIG: as_json(generation), **tokenizer.files}
    for name in sorted(files, key=lambda name: name == CONFIG):
        (folder / name).parent.mkdir(exist_ok=True)
        write_file(folder / name, files[name])


def special_ids(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the BOS and EOS entries of config.json and generation_config.json."""
    if tokenizer is None:
        return {}
    eos_token_ids = sorted(tokenizer.stop_ids, key=lambda token: (token == tokenizer.bos_id, token))
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": eos_token_ids
        if len(eos_token_ids) > 1
        else next(iter(eos_token_ids), None),
    }


def scored_files(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, bytes]:
    """Return the files of a BPE tokenizer with scored pieces."""
    roles = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    defaults = {key: vocabulary.pieces[token] for key, token in roles.items() if token is not None}
    if vocabulary.pieces[0] == "<unk>":
        defaults["unk_token"] = "<unk>"
    config = tokenizer.config
    files = {TOKENIZER_JSON: json.dumps(_scored_pipeline(vocabulary, tokenizer)).encode()}
    try:
        files[TOKENIZER_BIN] = vocabulary_bytes(vocabulary)
    except TokenizerError:  # llama2.c's layout cannot hold these pieces.
        return files | config.files(FAST_CONFIG | defaults, tokenizer_class=FAST_CLASS)
    return _with_metadata(files, config, defaults, spacing=config.spacing)


def byte_files(alphabet: bytes, config: TokenizerConfig) -> dict[str, bytes]:
    """Return the files of a tokenizer that has one token for each of these bytes."""
    vocab = {BYTE_TO_UNICODE[byte]: token for token, byte in enumerate(alphabet)}
    pipeline = bpe_pipeline([], {}, None, {"vocab": vocab, "merges": []})
    pipeline["pre_tokenizer"] = pipeline["decoder"] = byte_level_step(use_regex=True)
    files = {TOKENIZER_JSON: json.dumps(pipeline).encode()}
    return _with_metadata(files, config, {}, bytes=alphabet.hex())


def checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(data) for name, data in files.items()}


def bpe_pipeline(
    pieces: Sequence[str], added: Mapping[int, AddedToken], bos: int | None, model: Json
) -> Json:
    """Return the parts of a tokenizer.json that every BPE tokenizer has."""
    listed = [added_token(token, each.piece, each.special) for token, each in added.items()]
    pipeline = {"version": "1.0", "added_tokens": listed, "model": {"type": "BPE", **model}}
    if bos is not None:
        pipeline["post_processor"] = _bos_processor(pieces[bos], bos)
    return pipeline


def bpe_arguments(vocabulary: Vocabulary) -> Json:
    """Return the arguments of tokenizers' BPE model, turning piece scores into ranked merges."""
    normal = vocabulary.ids_of(TokenType.NORMAL)
    ranked = sorted(
        (-vocabulary.scores[token], -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, token in normal.items()
        for cut in range(1, len(piece))
        if piece[:cut] in normal and piece[cut:] in normal
    )
    return {
        "vocab": {piece: token for token, piece in enumerate(vocabulary.pieces)},
        "merges": [(left, right) for *_, left, right in ranked],
        "byte_fallback": True,
    }


def added_token(token: int, piece: str, special: bool) -> Json:
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "id": token,
        "content": piece,
        "special": special or is_always_special(piece),
        **matching,
    }


def byte_level_step(use_regex: bool) -> Json:
    """Return the step that writes bytes as characters. Its built-in regex is GPT-2's."""
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def _with_metadata(
    files: dict[str, bytes], config: TokenizerConfig, defaults: Json, **metadata: str
) -> dict[str, bytes]:
    """Add the config files, with the entry that lets the tokenizer load without a library."""
    overrides = {
        "tokenizer_class": FAST_CLASS,
        "split_special_tokens": False,  # or transformers takes a template's BOS and EOS for text
        METADATA_KEY: {"version": VERSION, "crc32": checksums(files), **metadata},
    }
    return files | config.files(FAST_CONFIG | defaults, **overrides)


def _scored_pipeline(vocabulary: Vocabulary, tokenizer: Tokenizer) -> Json:
    """Return a tokenizer.json that gives the same ids as a scored vocabulary."""
    spacing, bos = tokenizer.config.spacing, tokenizer.bos_id if tokenizer.adds_bos else None
    pipeline = bpe_pipeline(vocabulary.pieces, tokenizer.added, bos, bpe_arguments(vocabulary))
    normalizers, decoders = [MARK_SPACES], list(SCORED_DECODERS)
    control_tokens = [
        it for it in pipeline["added_tokens"] if it["content"] not in SENTENCEPIECE_SPECIALS
    ]
    if spacing == "first":
        # Metaspace adds no ▁ if the text starts with one. So add a space, then turn it into ▁.
        steps = [metaspace_step(" ", "first"), metaspace_step(SPACE_MARK, "never")]
        pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    elif spacing == "llama2.c" and control_tokens:
        # If these are matched after normalising, the text after them gets no prefix space.
        for entry in control_tokens:
            entry |= {"normalized": True, "special": False}
        others = "|".join(re.escape(entry["content"]) for entry in control_tokens)
        normalizers.insert(0, MARK_SPACES | {"pattern": {"Regex": rf"\A(?!{others})"}})
    elif spacing != "never":  # A normaliser runs on each text between added tokens.
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
    if spacing != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return pipeline | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _bos_processor(piece: str, token: int) -> Json:
    """Return a post-processor that puts BOS before every text."""
    start = {"SpecialToken": {"id": piece, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {piece: {"id": piece, "ids": [token], "tokens": [piece]}},
    }


def metaspace_step(mark: str, scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": False}
