"""Judging an int8 port's greedy text, which rounding may rightly turn at any near tie.

So no one text is expected. The port's own tokens are fed to the reference pass, on the weights as
the port got them, and each must be the best or nearly so.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint
from harness.formats import read_checkpoint
from harness.formats.llama2c_writer import write_checkpoint
from harness.numpy_pass import reference_logits


def shortfalls(
    checkpoint: Checkpoint, start: Sequence[int], tokens: Sequence[int]
) -> tuple[NDArray[np.float32], list[int]]:
    """How far each token's logit trails the best, over the logits' spread; and the best tokens."""
    with tempfile.TemporaryDirectory(prefix="harness-margins-") as scratch:
        write_checkpoint(path := Path(scratch) / "model.bin", checkpoint, version=2)
        [logits] = reference_logits(read_checkpoint(path), [[*start, *tokens[:-1]]])
    logits = logits[-len(tokens) :]
    chosen = logits[np.arange(len(tokens)), tokens]
    return (logits.max(axis=1) - chosen) / logits.std(axis=1), logits.argmax(axis=1).tolist()
