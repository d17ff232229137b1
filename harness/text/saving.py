"""A tokenizer as the files of a Hugging Face folder.

A scored vocabulary or a byte alphabet is written twice: as a tokenizer.json for other programs,
and in its own form, which loads with no library and keeps the scores. The OWN entry of
tokenizer_config.json ties the two together, so that an edited tokenizer.json wins.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.files.atomic import atomic_write
from harness.text.byte_level import BYTE_SPELLINGS
from harness.text.llama2c import vocabulary_bytes
from harness.text.settings import CONFIG, GENERATION
from harness.text.tokenizer import SPACE_MARK, Tokenizer
from harness.text.vocabulary import Kind, Vocabulary

PIPELINE, SCORED = "tokenizer.json", "tokenizer.bin"
OWN, VERSION = "llama_harness", 1
# transformers takes this class's pipeline from the file. It would rebuild a LlamaTokenizer's.
PLAIN_CLASS = "PreTrainedTokenizerFast"
PLAIN_CONFIG = {
    "tokenizer_class": PLAIN_CLASS,
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def save_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Write into an existing folder. CONFIG comes last, so it vouches for the rest."""
    files = {GENERATION: as_json(special_ids(tokenizer)), **tokenizer.files}
    for name in sorted(files, key=lambda name: name == CONFIG):
        with atomic_write(folder / name) as file:
            file.write(files[name])


def special_ids(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """For config.json and generation_config.json."""
    if tokenizer is None:
        return {}
    ends = sorted(tokenizer.stop_ids, key=lambda token: (token == tokenizer.bos_id, token))
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
    }


def as_json(contents: Mapping[str, Any]) -> bytes:
    return (json.dumps(contents, indent=2) + "\n").encode()


def merging_model(vocabulary: Vocabulary) -> dict[str, Any]:
    """The arguments of the tokenizers library's BPE, which ranks pairs where we score pieces."""
    normal = vocabulary.ids_of(Kind.NORMAL)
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


def bos_processor(piece: str, token: int) -> dict[str, Any]:
    """A pipeline's post-processor that puts BOS before every text."""
    start = {"SpecialToken": {"id": piece, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {piece: {"id": piece, "ids": [token], "tokens": [piece]}},
    }


def scored_decoder(adds_space: bool) -> dict[str, Any]:
    steps = [_replace({"String": SPACE_MARK}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def scored_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    unknown, bos, eos = vocabulary.pieces[:3]
    markers = vocabulary.ids_of(Kind.USER_DEFINED)
    # A space goes before the text, even one that starts with a space, but not before a marker.
    prefix: dict[str, Any] = {"type": "Prepend", "prepend": SPACE_MARK}
    if markers:
        prefix = _replace({"Regex": rf"\A(?!{'|'.join(map(re.escape, markers))})"}, SPACE_MARK)
    pipeline = {
        "added_tokens": [
            _added(token, piece, special=piece not in markers)
            for piece, token in ({unknown: 0, bos: 1, eos: 2} | markers).items()
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [prefix, _replace({"String": " "}, SPACE_MARK)],
        },
        "post_processor": bos_processor(bos, 1),
        "decoder": scored_decoder(adds_space=True),
        "model": {"type": "BPE", **merging_model(vocabulary)},
    }
    # split_special_tokens: the name of BOS, typed in a prompt, is plain text.
    config = {
        "unk_token": unknown,
        "bos_token": bos,
        "eos_token": eos,
        "split_special_tokens": True,
    }
    return _files(pipeline, config, {SCORED: vocabulary_bytes(vocabulary)}, {})


def byte_files(alphabet: bytes) -> dict[str, bytes]:
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    pieces = {BYTE_SPELLINGS[byte]: token for token, byte in enumerate(alphabet)}
    model = {"type": "BPE", "vocab": pieces, "merges": []}
    pipeline = {"added_tokens": [], "pre_tokenizer": step, "decoder": step, "model": model}
    return _files(pipeline, {}, {}, {"bytes": alphabet.hex()})


def _files(
    pipeline: dict[str, Any], config: dict[str, Any], files: dict[str, bytes], own: dict[str, Any]
) -> dict[str, bytes]:
    files = {PIPELINE: json.dumps({"version": "1.0", **pipeline}).encode(), **files}
    config = {
        **PLAIN_CONFIG,
        **config,
        OWN: {"version": VERSION, "crc32": checksums(files), **own},
    }
    return {**files, CONFIG: as_json(config)}


def checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(data) for name, data in files.items()}


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _added(token: int, piece: str, special: bool) -> dict[str, Any]:
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"id": token, "content": piece, "special": special, **matching}
