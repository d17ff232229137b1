"""How much memory a run will need, and refusing one that some host has no room for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.errors import UsageError
from harness.trainer import ADAPTER_TOKENS_PER_PASS, TOKENS_PER_PASS
from harness.training.process_group import Rank
from harness.training.settings import TrainingSettings

BATCH_BYTES = 32  # for each token of a step, while its rows are gathered
OTHER_BYTES = 100_000_000  # the tokenizer, libraries loaded later, and each thread's scratch


@dataclass(frozen=True)
class Need:
    """One process's bytes, beyond what it holds on starting."""

    model: int
    activations: int
    batch: int

    @property
    def total(self) -> int:
        return self.model + self.activations + self.batch + OTHER_BYTES


def stored_bytes(checkpoint: Checkpoint) -> int:
    def size(tensor: Tensor) -> int:
        read = tensor.packed.read_rows if tensor.packed else tensor.read_rows
        return int(tensor.shape[0] * read(0, 1).nbytes * (1.125 if tensor.group_size else 1))

    return sum(map(size, checkpoint.tensors.values()))


def estimate(
    config: Config,
    context: int,
    rows: int,
    leads: bool = True,
    adapters: Adapters | None = None,
    frozen: int = 0,
) -> Need:
    """``rows`` are a step's. Only the rank that ``leads`` updates the weights and samples."""
    # Weights and gradients; then two moments, and the copy that an engine makes for a sample.
    model, per_pass = (5 if leads else 2) * config.n_parameters, TOKENS_PER_PASS
    if adapters:  # a sample's int8 copy takes the place of the activations
        trained = sum(math.prod(spec.shape) for spec in adapters.tensor_specs(config).values())
        model, per_pass = (4 if leads else 2) * trained + frozen // 4, ADAPTER_TOKENS_PER_PASS
    model, tokens = model + 2 * context * config.head_dim, max(context, per_pass)
    layer = 4 * config.dim + 3 * config.hidden_dim + 2 * (config.q_dim + config.kv_dim)
    layer += config.qk_norm * (config.q_dim + config.kv_dim) + config.post_norms * 2 * config.dim
    # Every layer is kept for the way back, which needs about one more for its gradients.
    activations = tokens * (config.n_layers + 1) * layer + per_pass * config.vocab_size
    if adapters and leads:
        activations = max(activations, config.n_parameters * 9 // 32)
    return Need(4 * model, 4 * activations, BATCH_BYTES * rows * context)


def require_room(
    settings: TrainingSettings, config: Config, context: int, ranks: Sequence[Rank], frozen: int = 0
) -> int:
    """Returns the bytes that rank 0's host needs. ``frozen`` is those of a LoRA run's base."""
    rows, totals = settings.batch * settings.accumulate, []
    for host in dict.fromkeys(rank.host for rank in ranks):
        there = [number for number, rank in enumerate(ranks) if rank.host == host]
        needs = [
            estimate(config, context, rows, number == 0, settings.adapters, frozen)
            for number in there
        ]
        totals.append(sum(need.total for need in needs))
        free = min(ranks[number].free_bytes for number in there)
        if totals[-1] <= free:
            continue
        smaller = "lower --dim, --layers or the --tokenizer's size"
        if settings.init_from:
            smaller = "give --init-from a smaller model" + " or add --lora 16" * (not settings.lora)
        per_pass = ADAPTER_TOKENS_PER_PASS if settings.lora else TOKENS_PER_PASS
        parts = [
            (sum(n.model for n in needs), f"{config.n_parameters:,} parameters", smaller),
            (
                sum(n.activations for n in needs),
                "activations",
                "lower --ctx" if context > per_pass else smaller,
            ),
            (sum(n.batch for n in needs), "a step's rows", "lower --batch or --accumulate"),
        ]
        large = [
            part for part in sorted(parts, reverse=True) if part[0] >= sum(p[0] for p in parts) / 10
        ]
        remedies = [remedy for *_, remedy in large]
        if len(there) > 1:
            remedies.insert(0, "start fewer ranks there (mpiexec -n)")
        where = f" on {host}" if len(ranks) > 1 else ""
        raise UsageError(
            f"This run needs about {in_words(totals[-1])} of memory{where}, and {in_words(free)} "
            f"is free: {', '.join(f'{in_words(size)} for {use}' for size, use, _ in large)}. "
            f"Free some, or {', or '.join(dict.fromkeys(remedies))}."
        )
    return totals[0]


def in_words(n_bytes: int) -> str:
    if n_bytes >= 1e9:
        return f"{n_bytes / 1e9:,.1f} GB"
    return f"{n_bytes / 1e6:.{0 if n_bytes >= 1e7 else 1}f} MB"
