"""Arrays of strings in a GGUF header, which are parsed many at a time."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import CheckpointError
from harness.files import gguf_header

# Empty strings, NULs, bytes that are not UTF-8, and lengths whose low byte is zero.
AWKWARD = [b"", b"\0", b"a\0", b"\0a", b"a" + bytes(7) + b"b", b"\xc4", b"\xa0", b"x" * 256]


def write(path, strings):
    def string(data):
        return struct.pack("<Q", len(data)) + data

    array = string(b"words") + struct.pack("<IIQ", 9, 8, len(strings))
    after = string(b"after") + struct.pack("<II", 4, 7)
    body = array + b"".join(map(string, strings)) + after
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + body)
    return path


@settings(deadline=None, derandomize=True)
@given(
    strings=st.lists(st.sampled_from([*AWKWARD, *["Ġa b".encode(), b"c"] * 12]), max_size=40),
    window=st.sampled_from([5, 30, 1000]),
)
def test_strings_are_read_whatever_they_hold(tmp_path_factory, strings, window):
    path = write(tmp_path_factory.getbasetemp() / "strings.gguf", strings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf_header, "WINDOW_BYTES", window)
        patch.setattr(gguf_header, "SLOW_STRINGS", 1)
        metadata = gguf_header.read_header(path).metadata
    assert metadata == {"words": [it.decode(errors="replace") for it in strings], "after": 7}


def test_ordinary_strings_are_not_read_one_by_one(tmp_path, monkeypatch):
    strings = [str(number) * (number % 90 + 1) for number in range(5000)]
    path = write(tmp_path / "m.gguf", [it.encode() for it in strings])
    read, calls = gguf_header._Parser._string, []
    monkeypatch.setattr(gguf_header._Parser, "_string", lambda it: calls.append(1) or read(it))
    assert gguf_header.read_header(path).metadata["words"] == strings
    assert len(calls) == 2  # the keys


def test_a_header_that_ends_anywhere_is_cut_short(tmp_path):
    path = write(tmp_path / "m.gguf", [b"one", b"two", b"three"])
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="cut short"):
            gguf_header.read_header(path)
