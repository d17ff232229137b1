"""Quantising a whole model to GGUF's 4-bit formats, one layer at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from harness import numpy_pass, plugins
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.conversion.calibration import Progress
from harness.conversion.rounding import Array, Inputs, round_matrix
from harness.errors import CheckpointError
from harness.formats.gguf import GGML_TYPES, block_tensor
from harness.model import Model
from harness.perplexity import Score, Window

Mix = Literal["q4_0", "q4_k_m"]

_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for row lengths that are not a multiple of 256
ROWS = 1 << 14  # An embedding or a classifier is rounded this many rows at a time.


def quantise(
    checkpoint: Checkpoint, mix: Mix, sequences: Sequence[Sequence[int]], progress: Progress
) -> Checkpoint:
    """Quantise each matrix with GPTQ, using ``sequences`` as the calibration data.

    The original (``exact``) and the quantised model run in step, to give each matrix's inputs.
    The two forward passes are generators. Each pauses before a group of matmuls that share an
    input, yields the matrices' names with that input, and is sent the products.
    """
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    total, done = config.n_parameters // 10**6, 0  # Progress is reported in millions of weights.

    def rounded(name: str, inputs: Inputs | None) -> Tensor:
        nonlocal done
        tensors[name] = _rounded(tensors[name], type_for(name, config, mix), inputs)
        done += math.prod(tensors[name].shape)
        progress(done // 10**6, max(1, total), "Rounding the weights")
        return tensors[name]

    if table := tensors.get("ple_embedding"):  # It is too large to hold, even in 4 bits.
        tensors["ple_embedding"] = _rounded_on_reading(
            table, type_for("ple_embedding", config, mix)
        )
        total -= math.prod(table.shape) // 10**6
    routes: dict[str, Array] = {}
    exact = numpy_pass.forward(checkpoint, checkpoint.tensors["embedding"], sequences, routes)
    quantised = numpy_pass.forward(checkpoint, rounded("embedding", None), sequences, routes)
    (names, x), (_, quantised_x) = next(exact), next(quantised)
    while names != ["embedding"]:  # A tied model ends on its embedding, which is rounded already.
        if not (np.isfinite(x).all() and np.isfinite(quantised_x).all()):
            raise CheckpointError(f"The input of {names[0]} overflows. Check the model's weights.")
        inputs = Inputs(x, quantised_x)
        matrices = [rounded(name, inputs) for name in names]
        if names == ["classifier"]:
            break
        del inputs  # Free its Hessian before the next matmuls.
        _, quantised_x = quantised.send([_matmul(quantised_x, matrix) for matrix in matrices])
        names, x = exact.send([_matmul(x, checkpoint.tensors[name]) for name in names])
    return Checkpoint(config, tensors)


def divergence(original: Checkpoint, rounded: Checkpoint, windows: list[list[int]]) -> Score:
    """Score the rounded model against the original, each on the backend that would run it."""
    score, registry = Score(), plugins.installed()
    models = []
    for checkpoint in (rounded, original):
        backend = registry.backend_for(checkpoint)
        models.append(Model(backend, checkpoint, plugins.options_for(backend, None)))
    with models[0], models[1]:
        for window in windows:
            score.add(Window(window), models)
    return score


def type_for(name: str, config: Config, mix: Mix) -> str:
    """Return the GGML type of a matrix in this mix."""
    layer, _, own = name.removeprefix("layers.").partition(".")
    spec = config.layer_tensors(int(layer))[own] if own else config.tensor_specs()[name]
    wanted = "Q4_0" if mix == "q4_0" else "Q4_K"
    if name == ("embedding" if config.tied else "classifier"):
        wanted = "Q6_K"
    elif mix == "q4_k_m" and spec.layer is not None and name.endswith((".wv", ".down")):
        # As in llama.cpp, the first and last eighth of the layers, and every third, get more bits.
        index, eighth = spec.layer, config.n_layers // 8
        if index < eighth or index >= 7 * config.n_layers // 8 or (index - eighth) % 3 == 2:
            wanted = "Q6_K"
    if spec.shape[1] % 32:
        return "F16"
    return _FALLBACKS.get(wanted, wanted) if spec.shape[1] % 256 else wanted


def _matmul(x: Array, matrix: Tensor) -> Array:
    return np.asarray(x.reshape(-1, x.shape[-1]) @ matrix.float32().T).reshape(*x.shape[:-1], -1)


def _rounded(tensor: Tensor, kind: str, inputs: Inputs | None) -> Tensor:
    if kind == "F16":  # Its rows do not divide into blocks of 32, so it is not quantised.
        return tensor
    starts = range(0, tensor.shape[0], ROWS)
    rows = np.concatenate([_round_rows(tensor, kind, inputs, at, at + ROWS) for at in starts])
    number = GGML_TYPES[kind]
    return block_tensor(tensor.name, tensor.shape, number, lambda start, stop: rows[start:stop])


def _rounded_on_reading(tensor: Tensor, kind: str) -> Tensor:
    """Round each weight to nearest whenever its row is read, and keep nothing."""
    if kind == "F16":
        return tensor
    read_bytes = partial(_round_rows, tensor, kind, None)
    return block_tensor(tensor.name, tensor.shape, GGML_TYPES[kind], read_bytes)


def _round_rows(tensor: Tensor, kind: str, inputs: Inputs | None, start: int, stop: int) -> Array:
    try:
        with np.errstate(over="raise"):
            return round_matrix(tensor.float32(start, stop), kind, inputs)
    except FloatingPointError:
        raise CheckpointError(f"{tensor.name} has values too large for {kind}.") from None
