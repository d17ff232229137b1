"""How much memory a run will need."""

from __future__ import annotations

from dataclasses import dataclass

from harness.checkpoint import Config

TOKENS_PER_PASS = 512  # what the built-in trainers take at once, unless one row is longer
SCORED_TOKENS = 512  # and the most for which they hold logits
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


def estimate(config: Config, context: int, rows: int, leads: bool = True) -> Need:
    """``rows`` are a step's. Only the rank that ``leads`` updates the weights and samples."""
    # Weights and gradients; then two moments, and the copy that an engine makes for a sample.
    model = (5 if leads else 2) * config.n_parameters + 2 * config.seq_len * config.head_dim
    tokens = max(context, TOKENS_PER_PASS)
    layer = 4 * config.dim + 3 * config.hidden_dim + 2 * (config.q_dim + config.kv_dim)
    # Every layer is kept for the way back, which needs about one more for its gradients.
    activations = tokens * (config.n_layers + 1) * layer + SCORED_TOKENS * config.vocab_size
    return Need(4 * model, 4 * activations, BATCH_BYTES * rows * context)


def in_words(n_bytes: int) -> str:
    if n_bytes >= 1e9:
        return f"{n_bytes / 1e9:,.1f} GB"
    return f"{n_bytes / 1e6:.{0 if n_bytes >= 1e7 else 1}f} MB"
