"""A summary of the skipped tests that stays short, however many there are."""

import re
import textwrap
from collections import Counter

MAX_REASONS, WIDTH = 8, 92


def summarise_skips(reasons):
    """Return lines that count the reasons, commonest first. Missing packages count as one."""
    counts, packages = Counter(), set()
    for reason in reasons:
        if missing := re.match(r"could not import '(\w+)", reason):
            packages.add(missing[1])
        counts[None if missing else textwrap.shorten(reason, WIDTH, placeholder=" ...")] += 1
    not_installed = f"optional packages are not installed: {', '.join(sorted(packages))}"
    rows = counts.most_common()
    if rest := rows[MAX_REASONS:]:
        rows[MAX_REASONS:] = [("other reasons", sum(count for _, count in rest))]
    return [f"{count:5}  {not_installed if reason is None else reason}" for reason, count in rows]
