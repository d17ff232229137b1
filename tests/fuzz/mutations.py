"""Ways to damage bytes, text and trees of values. Each takes a seeded ``random.Random`` first."""

import json
import math
import re
import struct

EDGES = [0, 1, 2, 3, 7, 8, 31, 32, 255, 256, 1023, 1025, 65535, 65536, 1 << 20, 1 << 21]
EDGES += [(1 << bits) - less for bits in (31, 32, 63, 64) for less in (0, 1)]
INTEGERS = [*EDGES, -1, -2, -(1 << 31), -(1 << 63), 10**30, 10**400]
REALS = [0.0, -0.0, 0.5, 1.0, -1.0, 8.0, 1e-45, 1e-29, 1e29, 3e38, 1e308, math.inf, math.nan]
STRINGS = ["", " ", "a", "8", "-1", "4294967296", "true", "<s>", "</s>", "<unk>", "<0x41>", "▁"]
STRINGS += ["<|im_end|>", "\0", "\ud800", "東京", "../x", "(", "(a+)+$", "{{", "x" * 5000]
DEEP = "__deep__"  # becomes nesting that json.dumps itself would refuse
VALUES = [None, True, False, [], {}, [None], [[]], ["a"], [1, 2], {"a": 1}, {"type": "a"}, DEEP]


def damage_bytes(rng, data, reach=None):
    """Cut, extend or overwrite. Most damage falls in the first ``reach`` bytes."""
    at = rng.randrange(max(1, min(len(data), reach if reach and rng.random() < 0.8 else len(data))))
    match rng.randrange(7):
        case 0:
            return data[:at]
        case 1:
            return data + rng.randbytes(rng.choice([1, 4, 64]))
        case 2:
            return data[:at] + data[at + rng.choice([1, 4, 8]) :]
        case 3:
            return data[:at] + rng.randbytes(rng.choice([1, 4])) + data[at:]
        case 4:
            new = rng.randbytes(1)
        case 5:
            new = (rng.choice(INTEGERS) % (1 << 64)).to_bytes(8, "little")[: rng.choice([4, 8])]
            at -= at % 4
        case _:
            new, at = struct.pack("<f", float32(rng.choice(REALS))), at - at % 4
    return data[:at] + new + data[at + len(new) :]


def float32(value):
    return math.inf if value > 3.4e38 else value


def odd_value(rng, old, words=()):
    """Half the time of the old value's type, so that it passes a check of the type alone."""
    if rng.random() < 0.5:
        if type(old) is bool:
            return not old
        if type(old) is int:
            return rng.choice([old + 1, old - 1, old * 2, old // 2, -old, rng.choice(INTEGERS)])
        if type(old) is float:
            return rng.choice(REALS)
        if type(old) is str:
            return rng.choice(rng.choice([STRINGS, words or STRINGS, [old[1:], old * 2]]))
    return rng.choice(rng.choice([VALUES, INTEGERS, REALS, STRINGS]))


def damage_tree(rng, tree, extras=None, words=()):
    """A copy with one node changed. ``extras`` are optional keys of the root, with sound values."""
    if extras and isinstance(tree, dict) and rng.random() < 0.35:
        key = rng.choice(list(extras))
        value = extras[key]
        return tree | {key: value if rng.random() < 0.4 else damage_tree(rng, value, None, words)}
    if not (isinstance(tree, dict | list) and tree) or rng.random() < 0.08:
        return odd_value(rng, tree, words)
    tree = tree.copy()
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    key, choice = rng.choice(keys), rng.random()
    if choice < 0.1:
        del tree[key]
    elif choice < 0.15:
        tree[key] = tree[rng.choice(keys)]
    elif choice < 0.2 and isinstance(tree, dict):
        tree[rng.choice([*STRINGS, *words])] = tree.pop(key)
    elif choice < 0.2:
        tree.insert(key, tree[key])
    else:
        tree[key] = damage_tree(rng, tree[key], None, words)
    return tree


def times(rng):
    return range(rng.choice([1, 1, 1, 2, 3]))


def damage_json(rng, data, extras=None, words=()):
    if rng.random() < 0.08:
        return damage_bytes(rng, data)
    tree = json.loads(data)
    for _ in times(rng):
        tree = damage_tree(rng, tree, extras, words)
    depth = rng.choice([100, 900, 5000])
    return json.dumps(tree).replace(f'"{DEEP}"', "[" * depth + "]" * depth).encode()


def damage_text(rng, data, words):
    """Drop, repeat or replace words and signs."""
    if rng.random() < 0.08:
        return damage_bytes(rng, data)
    parts = re.findall(
        r"\{[{%].*?[%}]\}|\S+|\s+" if rng.random() < 0.5 else r"\w+|\W", data.decode()
    )
    for _ in times(rng):
        at, word = rng.randrange(len(parts)), rng.choice(words)
        parts[at] = rng.choice(["", parts[at] * 2, word, parts[at] + word, rng.choice(parts)])
    return "".join(parts).encode()
