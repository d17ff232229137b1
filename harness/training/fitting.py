"""Refusing a run that some host has no room for."""

from __future__ import annotations

from collections.abc import Sequence

from harness.checkpoint import Config
from harness.errors import UsageError
from harness.training.memory import TOKENS_PER_PASS, estimate, in_words
from harness.training.settings import TrainingSettings
from harness.training.team import Member


def require_room(
    settings: TrainingSettings, config: Config, context: int, members: Sequence[Member]
) -> int:
    """Returns the bytes that rank 0's host needs."""
    rows, totals = settings.batch * settings.accumulate, []
    for host in dict.fromkeys(member.host for member in members):
        ranks = [rank for rank, member in enumerate(members) if member.host == host]
        needs = [estimate(config, context, rows, leads=rank == 0) for rank in ranks]
        totals.append(sum(need.total for need in needs))
        free = min(members[rank].free_bytes for rank in ranks)
        if totals[-1] <= free:
            continue
        smaller = "lower --dim, --layers or the --tokenizer's size"
        if settings.init_from:
            smaller = "give --init-from a smaller model"
        parts = [
            (sum(n.model for n in needs), f"{config.n_parameters:,} parameters", smaller),
            (
                sum(n.activations for n in needs),
                "activations",
                "lower --ctx" if context > TOKENS_PER_PASS else smaller,
            ),
            (sum(n.batch for n in needs), "a step's rows", "lower --batch or --accumulate"),
        ]
        large = [
            part for part in sorted(parts, reverse=True) if part[0] >= sum(p[0] for p in parts) / 10
        ]
        remedies = [remedy for *_, remedy in large]
        if len(ranks) > 1:
            remedies.insert(0, "start fewer ranks there (mpiexec -n)")
        where = f" on {host}" if len(members) > 1 else ""
        raise UsageError(
            f"This run needs about {in_words(totals[-1])} of memory{where}, and {in_words(free)} "
            f"is free: {', '.join(f'{in_words(size)} for {use}' for size, use, _ in large)}. "
            f"Free some, or {', or '.join(dict.fromkeys(remedies))}."
        )
    return totals[0]
