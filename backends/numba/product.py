"""The matrix product.

A matrix (outputs, inputs) is stored as panels of 16 outputs: (outputs / 16, inputs, 16). One
vector then holds one input's weight for 16 outputs, and each output is a chain of multiply-adds
in input order. A tile keeps several such chains in registers; its shape changes no bit of them.
"""

from __future__ import annotations

from harness_backends.numba.intrinsics import LANES, fma, load, prefetch, splat, store
from harness_backends.numba.jit import Array, kernel
from harness_backends.numba.thread_pool import Worker, claim, claimed

TILE_ROWS, TILE_PANELS = 6, 4
AHEAD = 16  # how many vectors early the weights are prefetched
SHARES_PER_WORKER = 4  # more than one, so that a fast thread can relieve a slow one


def pack(panels: Array, matrix: Array) -> None:
    """Copy a matrix into the first panels. Lanes past its last output are left as they are."""
    whole, rest = divmod(len(matrix), LANES)
    width = matrix.shape[1]
    panels[:whole] = matrix[: whole * LANES].reshape(whole, LANES, width).transpose(0, 2, 1)
    if rest:
        panels[whole, :, :rest] = matrix[-rest:].T


@kernel
def multiply(out: Array, x: Array, panels: Array) -> None:
    """``out = x @ matrix.T``, over as many of the matrix's inputs as x has.

    x is (rows, inputs), and out is (rows, 16 * len(panels)) with each row contiguous.
    """
    if len(x) == 1:
        step = -(-len(panels) // TILE_PANELS)
        for panel in range(step):
            wide_tile(out, x, panels, panel, step)
        return
    for first in range(0, len(panels), TILE_PANELS):  # these stay in cache while the rows pass
        for row in range(0, len(x), TILE_ROWS):
            for panel in range(first, min(first + TILE_PANELS, len(panels))):
                tall_tile(out, x, panels, row, panel)


@kernel
def wide_tile(out: Array, x: Array, panels: Array, p0: int, step: int) -> None:
    """One row by four panels. Memory is the limit, and four streams draw more of it than one."""
    last = len(panels) - 1  # a tile that overhangs the edge computes the last panel again
    p1, p2, p3 = min(p0 + step, last), min(p0 + 2 * step, last), min(p0 + 3 * step, last)
    sum0 = sum1 = sum2 = sum3 = splat(0)
    for i in range(x.shape[1]):
        prefetch(panels, (p0, i + AHEAD, 0))
        prefetch(panels, (p1, i + AHEAD, 0))
        prefetch(panels, (p2, i + AHEAD, 0))
        prefetch(panels, (p3, i + AHEAD, 0))
        value = splat(x[0, i])
        sum0 = fma(load(panels, (p0, i, 0)), value, sum0)
        sum1 = fma(load(panels, (p1, i, 0)), value, sum1)
        sum2 = fma(load(panels, (p2, i, 0)), value, sum2)
        sum3 = fma(load(panels, (p3, i, 0)), value, sum3)
    store(out, (0, p0 * LANES), sum0)
    store(out, (0, p1 * LANES), sum1)
    store(out, (0, p2 * LANES), sum2)
    store(out, (0, p3 * LANES), sum3)


@kernel
def tall_tile(out: Array, x: Array, panels: Array, r0: int, panel: int) -> None:
    """Six rows by one panel. Arithmetic is the limit, so each weight loaded is used six times."""
    last = len(x) - 1  # a tile that overhangs the edge computes the last row again
    r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
    r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = splat(0)
    for i in range(x.shape[1]):
        prefetch(panels, (panel, i + TILE_PANELS * AHEAD, 0))
        weights = load(panels, (panel, i, 0))
        sum0 = fma(weights, splat(x[r0, i]), sum0)
        sum1 = fma(weights, splat(x[r1, i]), sum1)
        sum2 = fma(weights, splat(x[r2, i]), sum2)
        sum3 = fma(weights, splat(x[r3, i]), sum3)
        sum4 = fma(weights, splat(x[r4, i]), sum4)
        sum5 = fma(weights, splat(x[r5, i]), sum5)
    store(out, (r0, panel * LANES), sum0)
    store(out, (r1, panel * LANES), sum1)
    store(out, (r2, panel * LANES), sum2)
    store(out, (r3, panel * LANES), sum3)
    store(out, (r4, panel * LANES), sum4)
    store(out, (r5, panel * LANES), sum5)


@kernel
def shares(worker: Worker, n_panels: int) -> int:
    """How many tasks a matrix is cut into."""
    return min(-(-n_panels // TILE_PANELS), worker.pool_size * SHARES_PER_WORKER)


@kernel
def claimed_panels(worker: Worker, n_panels: int) -> tuple[int, int]:
    """The start and stop of the share in hand."""
    tiles, share, n_shares = -(-n_panels // TILE_PANELS), claimed(worker), shares(worker, n_panels)
    start, stop = tiles * share // n_shares, tiles * (share + 1) // n_shares
    return start * TILE_PANELS, min(stop * TILE_PANELS, n_panels)


@kernel
def project(worker: Worker, out: Array, x: Array, panels: Array) -> None:
    """``multiply`` as one phase. Columns of x past the matrix's inputs are ignored."""
    while claim(worker, shares(worker, len(panels))):
        start, stop = claimed_panels(worker, len(panels))
        multiply(out[:, start * LANES : stop * LANES], x[:, : panels.shape[1]], panels[start:stop])
