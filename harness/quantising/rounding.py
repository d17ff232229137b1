"""Rounding a matrix so that its outputs change least, rather than its weights.

Columns are rounded one at a time, the most active first, and the rest make up for each error as far
as the inputs' correlations allow. That is GPTQ, in the form that needs only one Cholesky factor.
"""

from __future__ import annotations

import numpy as np

from harness.quantising.grids import FORMATS, Array, Grid, inverse

DAMPING = 0.01  # of the mean activity, added to each column's
# How much of the error in its input a matrix is asked to undo. All of it would fit the sample.
CORRECTION = 0.5
ROWS, COLUMNS = 128, 64  # at a time, to stay in the CPU's cache


class Inputs:
    """What some matrices are given: ``exact`` in the original, ``rough`` in the rounded model."""

    def __init__(self, exact: Array, rough: Array) -> None:
        exact, rough = (each.reshape(-1, each.shape[-1]) for each in (exact, rough))
        moments = (rough.T @ rough).astype(np.float64)
        activity = moments.diagonal().copy()
        moments[np.diag_indices_from(moments)] += DAMPING * activity.mean() + 1e-20
        self._moments, self._errors = moments, (exact - rough).T @ rough
        # Factored from the last column to the first, each error spreads only to later ones.
        rising = np.argsort(activity, kind="stable")
        factor = np.linalg.cholesky(moments[np.ix_(rising, rising)])[::-1, ::-1]
        self.order = rising[::-1]
        self.feedback = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
        # What an error in each column still costs once the later ones have made up for it.
        self.importance = np.empty(len(moments))
        self.importance[self.order] = np.square(factor.diagonal() / factor.diagonal().max())

    def corrected(self, weights: Array) -> Array:
        """Weights whose outputs on the rough inputs are nearer the original outputs."""
        change = np.linalg.solve(self._moments, (weights @ self._errors).T).T
        return np.asarray(weights + CORRECTION * change, np.float32)


def round_matrix(weights: Array, kind: str, inputs: Inputs | None) -> Array:
    """The rows as GGUF stores them."""
    rows, columns = weights.shape
    importance = inputs.importance if inputs else np.ones(columns)
    weights = inputs.corrected(weights) if inputs else weights
    parts = [FORMATS[kind].fit(weights[at : at + ROWS], importance) for at in range(0, rows, ROWS)]
    grid = parts[0]._replace(
        scales=np.concatenate([part.scales for part in parts]),
        offsets=np.concatenate([part.offsets for part in parts]),
        header=np.concatenate([part.header for part in parts]),
    )
    codes = _with_feedback(weights, grid, inputs) if inputs else _nearest(weights, grid)
    unsigned = (codes - grid.lowest).astype(np.uint8).reshape(rows, grid.header.shape[1], -1)
    return FORMATS[kind].pack(grid.header, unsigned).reshape(rows, -1)


def _nearest(weights: Array, grid: Grid) -> Array:
    groups = weights.reshape(*grid.scales.shape, -1) - grid.offsets[..., None]
    codes = np.rint(groups * inverse(grid.scales)[..., None]).clip(grid.lowest, grid.highest)
    return np.asarray(codes.reshape(weights.shape))


def _with_feedback(weights: Array, grid: Grid, inputs: Inputs) -> Array:
    """Every array here has a column of the matrix in each row, in the order of rounding."""
    order, feedback = inputs.order, inputs.feedback
    groups = order // (weights.shape[1] // grid.scales.shape[1])
    scales, offsets = (np.ascontiguousarray(each.T) for each in (grid.scales, grid.offsets))
    inverses, wanted = inverse(scales), np.ascontiguousarray(weights.T[order])
    errors, codes = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, len(order), COLUMNS):
        block = slice(start, start + COLUMNS)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for at, target in enumerate(targets, start):
            group = groups[at]
            target += feedback[at, start:at] @ errors[start:at]
            code = np.rint((target - offsets[group]) * inverses[group])
            codes[order[at]] = code = np.minimum(np.maximum(code, grid.lowest), grid.highest)
            errors[at] = wanted[at] - offsets[group] - code * scales[group]
    return np.ascontiguousarray(codes.T)
