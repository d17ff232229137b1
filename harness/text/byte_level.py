"""Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 upwards."""

_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
TO_LATIN_1 = dict(enumerate(sorted(set(range(256)) - _VISIBLE), start=0x100))
BYTE_SPELLINGS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(code) for code, byte in TO_LATIN_1.items()
}
