"""The contents of a tokenizer.json, for a vocabulary that came in another form."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from harness.text.byte_level import BYTE_SPELLINGS
from harness.text.description import Added, Description, is_always_special
from harness.text.splitters import Splitter, byte_step
from harness.text.tokenizer import SPACE_MARK
from harness.text.vocabulary import Kind, Vocabulary

Json = dict[str, Any]


def byte_level(
    pieces: Sequence[str],
    added: Mapping[int, Added],
    merges: list[list[str]],
    splitter: Splitter,
    bos: int | None,
) -> Json:
    vocab = {piece: token for token, piece in enumerate(pieces)}
    model = {"vocab": vocab, "merges": merges, "ignore_merges": splitter.whole_words}
    return _pipeline(pieces, added, bos, model) | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter.steps},
        "decoder": byte_step(use_regex=True),
    }


def single_bytes(alphabet: bytes) -> Json:
    vocab = {BYTE_SPELLINGS[byte]: token for token, byte in enumerate(alphabet)}
    stages = {"pre_tokenizer": byte_step(True), "decoder": byte_step(True)}
    return _pipeline([], {}, None, {"vocab": vocab, "merges": []}) | stages


def scored(vocabulary: Vocabulary, description: Description) -> Json:
    spacing, bos = (
        description.settings.spacing,
        description.bos_id if description.adds_bos else None,
    )
    pipeline = _pipeline(vocabulary.pieces, description.added, bos, merging_model(vocabulary))
    normalizers = [_replace({"String": " "}, SPACE_MARK)]
    decoders = [_replace({"String": SPACE_MARK}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    markers = [
        it for it in pipeline["added_tokens"] if it["content"] not in ("<s>", "</s>", "<unk>")
    ]
    if spacing == "first":
        # Metaspace adds no mark before one that is there, so it adds a space, and then marks that.
        steps = [_metaspace(" ", "first"), _metaspace(SPACE_MARK, "never")]
        pipeline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    elif spacing == "llama2.c" and markers:
        # Matched after normalising, they leave the text after them without a space.
        for marker in markers:
            marker |= {"normalized": True, "special": False}
        others = "|".join(re.escape(marker["content"]) for marker in markers)
        normalizers.insert(0, _replace({"Regex": rf"\A(?!{others})"}, SPACE_MARK))
    elif spacing != "never":  # normalisers see each text between added tokens apart
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
    if spacing != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return pipeline | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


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


def added_token(token: int, piece: str, special: bool) -> Json:
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "id": token,
        "content": piece,
        "special": special or is_always_special(piece),
        **matching,
    }


def _pipeline(
    pieces: Sequence[str], added: Mapping[int, Added], bos: int | None, model: Json
) -> Json:
    listed = [added_token(token, each.piece, each.special) for token, each in added.items()]
    pipeline = {"version": "1.0", "added_tokens": listed, "model": {"type": "BPE", **model}}
    if bos is not None:
        pipeline["post_processor"] = _bos_processor(pieces[bos], bos)
    return pipeline


def _bos_processor(piece: str, token: int) -> dict[str, Any]:
    """A pipeline's post-processor that puts BOS before every text."""
    start = {"SpecialToken": {"id": piece, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {piece: {"id": piece, "ids": [token], "tokens": [piece]}},
    }


def _replace(pattern: dict[str, str], content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _metaspace(mark: str, scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": False}
