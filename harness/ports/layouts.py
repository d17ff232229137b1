"""The layouts that llama2.c's tokenizer.bin has had. A port reads that of the day it was made."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from harness.ports.template import Template
from harness.ports.working_folder import TOKENIZER
from harness.text.llama2c import vocabulary_bytes
from harness.text.tokenizer import SPACE_MARK
from harness.text.vocabulary import BYTE_PIECES, Vocabulary

Layout = Literal["current", "characters", "unscored"]
OLDER_LAYOUTS = {
    "characters": "spells byte tokens as characters",
    "unscored": "has no header and no scores",
}


def pack(texts: Sequence[str], scores: Sequence[float], layout: Layout) -> bytes:
    pieces = [text.encode() for text in texts]
    records = [struct.pack("<i", len(piece)) + piece for piece in pieces]
    if layout == "unscored":
        return b"".join(records)
    scored = (struct.pack("<f", s) + record for s, record in zip(scores, records, strict=True))
    return struct.pack("<i", max(map(len, pieces))) + b"".join(scored)


def tokenizer_bytes(vocabulary: Vocabulary, layout: Layout, twins: bool = False) -> bytes:
    """In the older layouts, a byte token can be spelt just like a piece.

    A port that confuses such twins would fail every prompt, so they are written only on request.
    """
    if layout == "current":
        return vocabulary_bytes(vocabulary)
    texts = [piece.replace(SPACE_MARK, " ") for piece in vocabulary.pieces]
    for token in (vocabulary.bos_id, vocabulary.eos_id):
        texts[token] = f"\n{texts[token]}\n"
    taken = set() if twins else set(texts)
    spelt = {name: chr(byte) for byte, name in enumerate(BYTE_PIECES) if chr(byte) not in taken}
    return pack([spelt.get(text, text) for text in texts], vocabulary.scores, layout)


def shipped_layout(template: Template) -> Layout | None:
    """That of the port's own file: in its folder, or else beside a file that its command names."""
    named = [(template.folder / word).parent for word in template.words]
    for folder in (template.folder, *named, template.folder.parent):
        with suppress(OSError):
            if (folder / TOKENIZER).is_file():
                with (folder / TOKENIZER).open("rb") as file:
                    start = file.read(256)
                if start[4:9] == b"<unk>":
                    return "unscored"
                if start[12:17] == b"<unk>":
                    return "current" if BYTE_PIECES[0].encode() in start else "characters"
    return None
