"""The contents of a tokenizer.json, for a vocabulary that came from a GGUF file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness.text.saving import bos_processor, merging_model, scored_decoder
from harness.text.tokenizer import SPACE_MARK
from harness.text.vocabulary import Kind, Vocabulary

Step = dict[str, Any]


class Splitter(NamedTuple):
    """How a byte-level tokenizer cuts text into words. GGUF stores only a name for it."""

    steps: list[Step]
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # where the file does not say


def _bytes(use_regex: bool) -> Step:
    """Spells each byte as a character. Its own pattern is GPT-2's."""
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


_LLAMA3_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = Splitter(
    [
        {
            "type": "Split",
            "pattern": {"Regex": _LLAMA3_WORD},
            "behavior": "Isolated",
            "invert": False,
        },
        _bytes(use_regex=False),
    ],
    whole_words=True,
    adds_bos=True,
)
_SINGLE_DIGITS = Splitter([{"type": "Digits", "individual_digits": True}, _bytes(use_regex=True)])
SPLITTERS = {
    "gpt-2": Splitter([_bytes(use_regex=True)]),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _SINGLE_DIGITS),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
}


def splitter_name(pipeline: dict[str, Any]) -> str | None:
    """GGUF's name for the way that a byte-level pipeline splits text, if it has one."""
    stage = pipeline.get("pre_tokenizer") or {}
    steps = [
        _bytes(step.get("use_regex", True)) | {"add_prefix_space": step.get("add_prefix_space")}
        if step.get("type") == "ByteLevel"
        else step
        for step in stage.get("pretokenizers", [stage])
    ]
    found = (steps, bool(pipeline["model"].get("ignore_merges")))
    names = (name for name, known in SPLITTERS.items() if (known.steps, known.whole_words) == found)
    return None if pipeline.get("normalizer") else next(names, None)


def byte_level(
    pieces: Sequence[str],
    kinds: Sequence[Kind],
    merges: list[list[str]],
    splitter: Splitter,
    bos: int | None,
) -> dict[str, Any]:
    vocab = {piece: token for token, piece in enumerate(pieces)}
    model = {"vocab": vocab, "merges": merges, "ignore_merges": splitter.whole_words}
    return _pipeline(pieces, kinds, bos, model) | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitter.steps},
        "decoder": _bytes(use_regex=True),
    }


def scored(vocabulary: Vocabulary, adds_bos: bool, adds_space: bool) -> dict[str, Any]:
    """As transformers builds a Llama tokenizer."""
    bos = vocabulary.bos_id if adds_bos else None
    return _pipeline(vocabulary.pieces, vocabulary.kinds, bos, merging_model(vocabulary)) | {
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": "first" if adds_space else "never",
            "split": False,
        },
        "decoder": scored_decoder(adds_space),
    }


def _pipeline(
    pieces: Sequence[str], kinds: Sequence[Kind], bos: int | None, model: dict[str, Any]
) -> dict[str, Any]:
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": token, "content": pieces[token], "special": kind is Kind.CONTROL, **matching}
        for token, kind in enumerate(kinds)
        if kind in (Kind.CONTROL, Kind.USER_DEFINED)
    ]
    pipeline = {"version": "1.0", "added_tokens": added, "model": {"type": "BPE", **model}}
    if bos is not None:
        pipeline["post_processor"] = bos_processor(pieces[bos], bos)
    return pipeline
