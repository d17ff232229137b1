"""Rules for the same texts, in the shapes that suit an Earley parser."""

from __future__ import annotations

from collections import Counter, defaultdict

from harness.generation.patterns.graphs import circles
from harness.generation.patterns.limits import PatternError
from harness.generation.patterns.rules import (
    ROOT,
    Alternative,
    Characters,
    Item,
    Repeat,
    Rules,
    add_rule,
    edges,
    references,
)

MOST_COPIES = 10_000  # of alternatives, in turning loops round
MOST_UNFACTORED = 8  # alternatives


def without_dead_ends(rules: Rules) -> Rules:
    """The rules in use, less the alternatives that no text completes: a model would stick there."""
    everything = [(name, each) for name in rules for each in rules[name]]
    needs = [{_needed(item) for item in alternative} - {None} for _, alternative in everything]
    users = defaultdict(list)
    for index, needed in enumerate(needs):
        for name in needed:
            users[name].append(index)
    live: Rules = {}
    ready = [index for index, needed in enumerate(needs) if not needed]
    for index in ready:  # which grows
        name, alternative = everything[index]
        live.setdefault(name, []).append(alternative)
        for user in users.pop(name, ()):
            needs[user].remove(name)
            if not needs[user]:
                ready.append(user)
    if ROOT not in live:
        raise PatternError("no text matches it. Check that every rule has a way to end.")
    for alternatives in live.values():
        alternatives[:] = (
            tuple(it for it in each if not isinstance(it, Repeat) or it.rule in live)
            for each in alternatives
        )
    return in_use(live)


def _needed(item: Item) -> str | None:
    """The rule without which the item matches nothing. No rule has the empty name."""
    if isinstance(item, Repeat):
        return item.rule if item.least else None
    if isinstance(item, Characters):
        return None if item.ranges else ""
    return item if isinstance(item, str) else None


def in_use(rules: Rules) -> Rules:
    """Those that the root reaches. Unless they form a circle, each follows the ones it uses."""
    return {name: rules[name] for circle in circles(edges(rules), ROOT) for name in circle}


def with_loops_on_the_left(rules: Rules) -> Rules:
    """GBNF loops on the right, ``a ::= "x" a | "y"``, where each round costs more than the last.

    This gives ``a ::= before "y"`` and ``before ::= | before "x"``, for loops of any length.
    """
    rules = dict(rules)
    tails = {
        name: [each[-1] for each in alternatives if each and isinstance(each[-1], str)]
        for name, alternatives in rules.items()
    }
    uses = Counter([ROOT, *references(each for name in rules for each in rules[name])])
    copies = 0
    for loop in circles(tails | {"": list(rules)}, ""):
        if len(loop) == 1 and loop[0] not in tails.get(loop[0], ()):
            continue
        uses_within = Counter(tail for name in loop for tail in tails[name])
        entries = [name for name in loop if uses[name] > uses_within[name]]
        cost = len(entries) * sum(len(rules[name]) for name in loop)
        if copies + cost <= MOST_COPIES:
            copies += cost
            rules |= {entry: _turned(rules, loop, entry) for entry in entries}
    return in_use(rules)


def _turned(rules: Rules, loop: list[str], entry: str) -> list[Alternative]:
    # Each matches the text on the way from the entry to one rule of the loop.
    before: dict[Item, str] = {name: add_rule(rules, [()] * (name == entry)) for name in loop}
    exits: list[Alternative] = []
    for name in loop:
        for each in rules[name]:
            if each and each[-1] in before:
                rules[before[each[-1]]].append((before[name], *each[:-1]))
            else:
                exits.append((before[name], *each))
    return exits


def with_prefixes_shared(rules: Rules) -> Rules:
    """Long lists of alternatives as trees, so that the parser follows few at a time."""
    rules, names = dict(rules), list(rules)
    for name in names:  # which grows
        if len(rules[name]) <= MOST_UNFACTORED:
            continue
        groups = defaultdict(list)
        for alternative in dict.fromkeys(rules[name]):
            groups[alternative[:1]].append(alternative)
        rules[name] = []
        for group in groups.values():
            if len(group) > 1:
                columns = enumerate(zip(*group, strict=False))
                shortest = min(map(len, group))
                shared = next((at for at, items in columns if len(set(items)) > 1), shortest)
                names.append(add_rule(rules, [each[shared:] for each in group]))
                rules[name].append((*group[0][:shared], names[-1]))
            else:
                rules[name] += group
    return rules
