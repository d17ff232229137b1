"""BERT's tokenizer as a ``tokenizer.json`` pipeline, for a vocabulary that comes without one."""

from __future__ import annotations

from collections.abc import Sequence

from harness.tokenizer.saving import Json, added_token

SUBWORD_PREFIX = "##"  # It marks a token that continues a word.
SPECIAL_PIECES = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def wordpiece_pipeline(pieces: Sequence[str], lowercase: bool, strip_accents: bool | None) -> Json:
    """If ``strip_accents`` is None, it follows ``lowercase``. Raises KeyError without [CLS]."""
    ids = {piece: token for token, piece in enumerate(pieces)}
    cls, sep, _ = (ids[piece] for piece in ("[CLS]", "[SEP]", "[UNK]"))
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    model = {"type": "WordPiece", "unk_token": "[UNK]", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": [added_token(ids[it], it, True) for it in SPECIAL_PIECES if it in ids],
        "normalizer": normalizer | {"lowercase": lowercase, "strip_accents": strip_accents},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model | {"continuing_subword_prefix": SUBWORD_PREFIX, "vocab": ids},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", cls], "sep": ["[SEP]", sep]},
        "decoder": {"type": "WordPiece", "prefix": SUBWORD_PREFIX, "cleanup": True},
    }
