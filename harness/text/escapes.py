"""Text on its way in from a shell and out to a terminal."""

import re

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def expand_escapes(text: str) -> str:
    r"""Expand ``\n``, ``\t`` and ``\\``. Any other backslash stays as typed."""
    return re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], text)


def for_terminal(text: str) -> str:
    r"""Spell out control characters, ESC as ``\x1b``, so that they cannot drive a terminal."""
    return text.translate(_CONTROLS)
