"""Small models with parts switched off, which localise a wrong forward pass to an operation.

Each lets one more operation show in the logits than those before it. So the first that fails names
the fault. A backend runs them as it runs any model, and only the weights hide an operation:

- A block is off if its matrices are tiny. Zeros would also test a quantiser's division by 0.
- An operation is hidden if its output is the same for every token, or in every column.
- A block's scale is hidden if its output dwarfs the stream, since the final norm then removes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Tensor
from harness.conformance.context import Cause
from harness.conformance.golden_models import GOLDEN_MODELS, GoldenModel
from harness.formats.seeded import uniform_tensor
from harness.rope import LinearScaling

Array = NDArray[Any]
Change = Callable[[Array], Array]  # It makes a tensor from its seeded random values.
Recipe = Mapping[str, Change]  # by the tensor's name within a layer; the others stay random

CONFIG = replace(GOLDEN_MODELS["plain"].config, n_layers=1, seq_len=8, tied=False)
NO_ROTATION = replace(CONFIG, rope_scaling=LinearScaling(1e12))
SIGNS = np.resize([1.0, -1.0], CONFIG.dim)  # Its mean is 0 and its RMS is 1, so no norm changes it.


def _times(factor: float) -> Change:
    return lambda values: values * factor


def _signs(values: Array) -> Array:
    """Rows that differ, but each have a mean of 0 and an RMS of 1."""
    half = np.sign(values[:, : CONFIG.dim // 2])
    return np.hstack([half, -half])


def _uneven_rows(values: Array) -> Array:
    """Rows with different sizes, and a mean that is not 0."""
    return np.asarray((8 * values + 1) * 2.0 ** (np.arange(len(values))[:, None] % 5))


def _constant(output: float) -> Change:
    """An input of ones gives ``output`` in every column, in whatever order the matrix is read."""
    return lambda values: np.full_like(values, output / values.shape[1])


def _large(values: Array) -> Array:
    """An input of ones gives from 16 to about 200. SiLU keeps numbers that large as they are."""
    return np.asarray((16 + 2e6 * values[:, :1] ** 6) * _constant(1)(values))


def _shared(values: Array) -> Array:
    """The same random matrix for every tensor of this shape."""
    return uniform_tensor("shared", values.shape, 0, 0.0, 0.4).float32()


def _last_column(factor: float) -> Change:
    """Keep each head's last column. However RoPE pairs the columns, that one hardly turns."""
    is_last = np.arange(CONFIG.q_dim)[:, None] % CONFIG.head_dim == CONFIG.head_dim - 1
    return lambda values: values * np.where(is_last, factor, 2.0**-24)


RANDOM, OFF, DOMINANT = _times(1), _times(2.0**-24), _times(2.0**20)
UNIT_GAINS: Recipe = dict.fromkeys(["attention_norm", "ffn_norm"], np.ones_like)
ONES: Recipe = {"embedding": np.ones_like}
NO_ATTENTION: Recipe = dict.fromkeys(["wq", "wk", "wv", "wo"], OFF)
NO_FFN: Recipe = dict.fromkeys(["gate", "up", "down"], OFF)

# Every token's stream is a multiple of SIGNS throughout, whatever the layer does or leaves out.
_UNIFORM: Recipe = {
    **UNIT_GAINS,
    "embedding": lambda values: np.tile(8 * SIGNS, (len(values), 1)),
    **dict.fromkeys(["wq", "wk"], OFF),
    **dict.fromkeys(["wv", "wo"], lambda _: np.outer(SIGNS, SIGNS) / CONFIG.dim),
    **dict.fromkeys(["gate", "up"], lambda values: np.tile(SIGNS / 4, (len(values), 1))),
    "down": lambda values: np.outer(SIGNS, np.full(values.shape[1], 2.0**-15)),
    "final_norm": np.ones_like,
}

# Each step is a name, its likely cause, and what it changes in the step before it.
_STEPS: list[tuple[str, Cause, Recipe]] = [
    ("final_norm", Cause.FINAL_NORM, {"final_norm": RANDOM}),
    ("residual", Cause.RESIDUAL, {**NO_ATTENTION, **NO_FFN, **dict.fromkeys(UNIT_GAINS, RANDOM)}),
    ("embedding", Cause.EMBEDDING, {"embedding": _signs}),
    ("mean_square", Cause.NORM_STATISTIC, {"embedding": _uneven_rows}),
    # The FFN alone.
    (
        "down_projection",
        Cause.DOWN,
        {**UNIT_GAINS, **ONES, "gate": _constant(16), "up": _constant(16), "down": DOMINANT},
    ),
    ("up_projection", Cause.UP, {"up": _large}),
    ("gate_projection", Cause.GATE, {"gate": _large, "up": _constant(16)}),
    ("activation", Cause.ACTIVATION, {"embedding": _signs, "gate": _shared, "up": _shared}),
    ("gate_and_up", Cause.GATE_AND_UP, {"gate": RANDOM, "up": RANDOM}),
    ("ffn_residual", Cause.RESIDUAL, {"down": RANDOM}),
    ("ffn_norm", Cause.FFN_NORM, {"embedding": _times(16), "ffn_norm": RANDOM, "down": _times(2)}),
    # Attention alone. While Q and K are off, it is the mean of the values.
    (
        "output_projection",
        Cause.OUTPUT_PROJECTION,
        {**NO_FFN, **ONES, "wv": _constant(1), "wo": DOMINANT},
    ),
    ("value_projection", Cause.VALUES, {"wv": RANDOM}),
    ("causal_mask", Cause.MASK, {"embedding": _signs}),
    ("softmax", Cause.SOFTMAX, {"wo": _times(2)}),
    # The scores are so large that each head picks one position, whatever their scale.
    ("queries_and_keys", Cause.SCORES, dict.fromkeys(["wq", "wk"], _last_column(256))),
    ("score_scale", Cause.SCORE_SCALE, dict.fromkeys(["wq", "wk"], _last_column(2))),
    ("rope", Cause.ROPE, {"wq": RANDOM, "wk": RANDOM}),
    ("attention_norm", Cause.ATTENTION_NORM, {"embedding": _times(16), "attention_norm": RANDOM}),
    # Both blocks.
    ("one_layer", Cause.BLOCK_ORDER, {"gate": RANDOM, "up": RANDOM, "down": _times(2)}),
    ("two_layers", Cause.LAYERS, {}),
]
_CONFIGS = {
    **dict.fromkeys(["output_projection", "queries_and_keys", "score_scale"], NO_ROTATION),
    "two_layers": replace(CONFIG, n_layers=2),
}


def _model(name: str, recipe: Recipe) -> GoldenModel:
    def alter(tensor: Tensor) -> Tensor:
        change = recipe.get(tensor.name.rpartition(".")[2], RANDOM)
        return Tensor.from_array(tensor.name, change(tensor.float32()).astype(np.float32))

    return GoldenModel(name, _CONFIGS.get(name, CONFIG), alter, residual_gain=1.0)


def _ablations() -> list[tuple[GoldenModel, Cause]]:
    models, recipe = [], _UNIFORM
    for name, cause, changes in _STEPS:
        recipe = {**recipe, **changes}
        models.append((_model(name, recipe), cause))
    return [*models, (GoldenModel("tied", replace(CONFIG, n_layers=2, tied=True)), Cause.TIED)]


UNIFORM, ABLATIONS = _model("uniform", _UNIFORM), _ablations()
ABLATED_MODELS = {model.name: model for model in [UNIFORM, *(model for model, _ in ABLATIONS)]}
