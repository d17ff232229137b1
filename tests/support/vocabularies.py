"""Small llama2.c tokenizer files that need no reference data."""

import itertools
import string
import struct

FIXED = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_records(path, records):
    """Write (piece, score) pairs in llama2.c's layout."""
    records = [(piece.encode(), score) for piece, score in records]
    header = struct.pack("<i", max(len(piece) for piece, _ in records))
    body = (struct.pack("<fi", score, len(piece)) + piece for piece, score in records)
    path.write_bytes(header + b"".join(body))
    return path


def write_tokenizer(path, vocab_size, extra=()):
    """Write ``vocab_size`` tokens: the fixed 259, then printable pieces, then ``extra``."""
    count = vocab_size - len(FIXED) - len(extra)
    assert count > 0, "no room for any printable piece"
    letters = string.ascii_lowercase
    words = (
        first + "".join(rest)
        for length in itertools.count(1)
        for first in " " + letters
        for rest in itertools.product(letters, repeat=length)
    )
    printable = itertools.chain(" " + letters + ".," + string.ascii_uppercase, words)
    scored = [(piece, -rank) for rank, piece in enumerate(itertools.islice(printable, count))]
    return write_records(path, [*((p, 0) for p in FIXED), *scored, *((p, 0) for p in extra)])
