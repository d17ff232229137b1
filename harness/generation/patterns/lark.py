"""Writing rules in Lark, llguidance's notation.

llguidance's lexer is greedy and never goes back, while GBNF has no lexer at all. The two agree
if there is no choice of where a lexeme ends: if it is the whole text, or a single character.
"""

from __future__ import annotations

from harness.generation.patterns import limits, rewriting
from harness.generation.patterns.graphs import depth
from harness.generation.patterns.rules import (
    ROOT,
    Characters,
    Item,
    Repeat,
    Rules,
    Tokens,
    edges,
    references,
)

MOST_LEXEME_PARTS = 1_000  # uses of rules, once every use is written out
MOST_LEXEME_CHARACTERS = limits.MAX_LENGTH


def as_lark(rules: Rules, by_character: bool) -> str:
    """One lexeme is the quicker, and is the default where the rules allow it."""
    rules = rewriting.without_dead_ends(rules)
    if not by_character and _fits_one_lexeme(rules):
        return _written(rules, "R")
    return _written(rewriting.with_prefixes_shared(rewriting.with_loops_on_the_left(rules)), "r")


def _fits_one_lexeme(rules: Rules) -> bool:
    parts: dict[str, int] = {}
    characters: dict[str, int] = {}
    for name, alternatives in rules.items():
        used, items = references(alternatives), [item for each in alternatives for item in each]
        recursive = any(other not in parts for other in used)
        if recursive or any(isinstance(item, Tokens) for item in items):
            return False
        parts[name] = 1 + sum(parts[other] for other in used)
        characters[name] = len(items) + sum(characters[other] for other in used)
        if parts[name] > MOST_LEXEME_PARTS or characters[name] > MOST_LEXEME_CHARACTERS:
            return False
    return True


def _written(rules: Rules, initial: str) -> str:
    """In Lark, a name in capitals is part of a lexeme, and any other is the parser's."""
    levels = depth(edges(rules), ROOT, lambda _: 1)
    limits.require_within(limits.MAX_GRAMMAR_DEPTH, levels, "levels of rules and groups")
    names = {name: f"{initial}{number}" for number, name in enumerate(rules)}
    lines = [f"start: {names[ROOT]}"]
    for name, alternatives in rules.items():
        texts = (" ".join(_item(item, names) for item in each) or '""' for each in alternatives)
        lines.append(f"{names[name]}: {' | '.join(texts)}")
    return "\n".join(lines)


def _item(item: Item, names: dict[str, str]) -> str:
    if isinstance(item, Characters):
        ranges = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in item.ranges)
        return f"/[{ranges}]/"
    if isinstance(item, Tokens):
        assert not isinstance(item.named, str)
        return f"<[{item.named[0][0]}]>"  # by now, one stand-in
    if isinstance(item, Repeat):
        return f"{names[item.rule]}{{{item.least},{item.most or ''}}}"
    return names[item]
