"""The learning rate: a linear warm-up from 0, then a cosine to a tenth, or a line to 0."""

import math


def learning_rate(
    step: int, steps: int, peak: float, warmup: int | None, shape: str = "cosine"
) -> float:
    """``step`` counts from 0. By default the warm-up is a tenth of the run."""
    warmup = steps // 10 if warmup is None else warmup
    if step < warmup:
        return peak * step / warmup
    progress = (step - warmup) / max(1, steps - warmup)
    if shape == "linear":
        return peak * (1 - progress)
    return peak * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
