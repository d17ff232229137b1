"""Tiny binary files, damaged field by field and then written with their lengths made right."""

import json
import math
import struct

import numpy as np
from fuzz.mutations import (
    INTEGERS,
    REALS,
    STRINGS,
    damage_bytes,
    damage_json,
    damage_tree,
    float32,
    odd_value,
    times,
)

LARGEST_BODY = 1 << 18  # bytes
LLAMA2C_FIELDS = (8, 12, 2, 2, 1, 16, 8, 1, 4)


def _floats(count):
    return np.resize(np.linspace(-1, 1, 37, dtype="<f4"), count).tobytes()


def _int32(value):
    return struct.pack("<I", value % (1 << 32))


def _odd_integer(rng, old):
    return rng.choice([old * 2, old // 2, old + 1, -old, rng.randrange(17), rng.choice(INTEGERS)])


def _utf8(text):
    return text.encode(errors="surrogatepass")


def llama2c(version, fields=LLAMA2C_FIELDS):
    """``fields`` are the shape, whether it is tied, and the group size. The body fits them."""
    dim, hidden, layers, heads, kv_heads, vocab, context, tied, group = fields
    head = dim // (heads or 1)
    matrices = [dim * dim, dim * kv_heads * head] * 2 + [dim * hidden] * 3
    tables = [abs(vocab) * dim] * (1 if (tied if version else vocab > 0) else 2)
    norms = (2 * layers + 1) * dim
    count = layers * sum(matrices) + sum(tables)
    header = b"".join(map(_int32, fields[:7]))
    if version:
        header = b"24ka" + _int32(version) + header + bytes([tied % 256]) + _int32(group)
        header = header.ljust(256, b"\0")
    if version < 2:
        size = 4 * (norms + count + (0 if version else context * head))
    else:
        size = 4 * norms + count + 4 * (count // (group or 1))
    size = size if 0 <= size <= LARGEST_BODY else 4096
    # Any four of version 2's bytes make a finite scale.
    return header + (_floats(size // 4) if version < 2 else (b"\x3c\x11\xbd" * size)[:size])


def damage_llama2c(rng, data, version):
    if rng.random() < 0.3:
        return damage_bytes(rng, data, 44)
    fields = list(LLAMA2C_FIELDS)
    for _ in times(rng):
        at = rng.randrange(len(fields))
        fields[at] = _odd_integer(rng, fields[at])
    return llama2c(version, fields)


def notorch(rng=None):
    """Its .meta file is NOTORCH_META."""
    hidden = rng.choice([12, 12, 12, 0, 1, 33]) if rng else 12
    layer = [(8,), *[(8, 8)] * 4, (8,), (hidden, 8), (hidden, 8), (8, hidden)]
    shapes = [(16, 8), *layer, (8,), (16, 8)]
    headers = [[len(shapes)], *([len(shape), *shape] for shape in shapes)]
    if rng and rng.random() < 0.6:
        header = rng.choice(headers)
        at = rng.randrange(len(header))
        header[at] = _odd_integer(rng, header[at])
    bodies = [b"", *(_floats(math.prod(shape)) for shape in shapes)]
    records = (b"".join(map(_int32, h)) + body for h, body in zip(headers, bodies, strict=True))
    data = b"ROTN" + b"".join(records)
    return damage_bytes(rng, data) if rng and rng.random() < 0.4 else data


NOTORCH_META = b"10\n2.5\n16\n8\n2\n1\n8\n"


def damage_safetensors(rng, data):
    body = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.25:
        return damage_bytes(rng, data, rng.choice([8, body, len(data)]))
    words = ["F32", "F16", "BF16", "I32", "F64", "U8", "lm_head.weight", "__metadata__"]
    end = len(data) - body
    empty = {"dtype": "F32", "shape": [0, 8], "data_offsets": [end, end]}
    extras = {"model.rotary_emb.inv_freq": empty, "lm_head.weight": empty}
    header = damage_json(rng, data[8:body], extras, words)
    return len(header).to_bytes(8, "little") + header + data[body:]


def _gguf_value(value):
    """Its type's number and its bytes. What GGUF cannot hold becomes a string."""
    if type(value) is bool:
        return 7, bytes([value])
    if type(value) is int:
        if 0 <= value < 1 << 31:
            return 4, _int32(value)
        return 11 if value < 0 else 10, (value % (1 << 64)).to_bytes(8, "little")
    if type(value) is float:
        return (12, struct.pack("<d", value)) if value > 3.4e38 else (6, struct.pack("<f", value))
    if type(value) is list:
        items = list(map(_gguf_value, value))
        kind = items[0][0] if items else 8
        same = [data for own, data in items if own == kind]
        return 9, struct.pack("<IQ", kind, len(same)) + b"".join(same)
    data = _utf8(str(value))
    return 8, struct.pack("<Q", len(data)) + data


def gguf(settings, tensors):
    """``tensors`` maps a name to its extents (innermost first), type and offset, in one list."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(settings))]
    for key, value in settings.items():
        kind, data = _gguf_value(value)
        parts += [_gguf_value(key)[1], _int32(kind), data]
    for name, (*extents, kind, offset) in tensors.items():
        wide = [(number % (1 << 64)).to_bytes(8, "little") for number in (*extents, offset)]
        parts += [_gguf_value(name)[1], _int32(len(extents)), *wide[:-1], _int32(kind), wide[-1]]
    header = b"".join(parts)
    # Positive and finite as any type of float, at any offset.
    return header + bytes(-len(header) % 32) + b"\x2c\x11\x3d" * (17_000 if tensors else 0)


def damage_gguf(rng, _, settings, tensors, extras, words):
    if rng.random() < 0.2:
        return damage_bytes(rng, gguf(settings, tensors), 1500)
    tensors = dict(tensors)
    for _ in times(rng):
        if tensors and rng.random() < 0.4:
            name = rng.choice(list(tensors))
            entry = list(tensors.pop(name))
            at = rng.choice([-2, rng.randrange(len(entry))])
            entry[at] = rng.randrange(42) if at == -2 else _odd_integer(rng, entry[at])
            entry = rng.choice([entry] * 8 + [entry[-2:], [1, *entry]])
            tensors[rng.choice([name] * 9 + ["output.weight", "blk.0.attn_q.bias"])] = entry
        elif isinstance(changed := damage_tree(rng, settings, extras, words), dict):
            settings = changed
    return gguf(settings, tensors)


def scored_records(records):
    """llama2.c's tokenizer file."""
    pieces = [(_utf8(piece), score) for piece, score in records]
    body = (struct.pack("<fI", float32(score), len(data)) + data for data, score in pieces)
    return _int32(12) + b"".join(body)


def damage_scored_records(rng, data, records):
    if rng.random() < 0.35:
        return damage_bytes(rng, data)
    records = list(records)
    for _ in times(rng):
        at = _telling_token(rng, records)
        piece = rng.choice([*STRINGS, "\n", "\n<|a|>\n", "a b", records[at - 1][0]])
        changed = [(piece, records[at][1])], [(records[at][0], rng.choice(REALS))], []
        records[at : at + 1] = rng.choice(changed)
    return scored_records(records)


def _telling_token(rng, tokens):
    """Mostly not one of the 256 bytes, which are all read alike."""
    return rng.choice([rng.randrange(3), rng.randrange(len(tokens)), rng.randrange(-20, -1)])


def _varint(number):
    number %= 1 << 64
    digits = [number >> shift & 127 for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


def _message(fields):
    """A protobuf message, from values by their field numbers."""
    parts = []
    for number, value in fields.items():
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        elif isinstance(value, float):
            parts += [_varint(number << 3 | 5), struct.pack("<f", float32(value))]
        elif isinstance(value, str | bytes):
            data = _utf8(value) if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


# Its trainer: BPE, byte fallback, a space as prefix, the special ids and their pieces.
_TRAINER = {3: 2, 35: True, 24: False, 40: 0, 41: 1, 42: 2, 44: "?", 45: "<unk>", 46: "<s>"}
# Its normaliser: a name, a table, a leading space, no trimming, marked spaces.
_NORMALISER = {1: "identity", 2: "", 3: True, 4: False, 5: True}


def sentencepiece(pieces, rng=None):
    """``pieces`` are (spelling, score, kind)."""
    messages = [dict(enumerate(piece, 1)) for piece in pieces]
    trainer, normaliser = dict(_TRAINER), dict(_NORMALISER)
    for _ in times(rng) if rng else ():
        fields = rng.choice([messages[_telling_token(rng, pieces)]] * 2 + [trainer, normaliser])
        number = rng.choice(list(fields))
        old = fields[number]
        small = type(old) is int and rng.random() < 0.6
        fields[number] = rng.randrange(7) if small else odd_value(rng, old)
    numbered = [*((1, fields) for fields in messages), (2, trainer), (3, normaliser)]
    return b"".join(_message({number: _message(fields)}) for number, fields in numbered)


def damage_sentencepiece(rng, data, pieces):
    return damage_bytes(rng, data) if rng.random() < 0.3 else sentencepiece(pieces, rng)


def as_json(tree):
    return json.dumps(tree).encode()
