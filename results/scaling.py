"""Simulates forward passes on more cores than this machine has: python results/scaling.py MODEL.

A pass is divided into work items as it would be for so many threads. One thread then runs and
times every item, and the items are replayed on simulated cores by the thread pool's rules. Each
core keeps the speed that the real one had, so memory bandwidth is unlimited. The result goes
to scaling.json.
"""

import heapq
import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np

from harness import plugins
from harness.bench import results
from harness.checkpoint import Checkpoint
from harness.contracts import Options
from harness.engine.scheduler import chunk_size
from harness.files.atomic import atomic_write
from harness.sources.model_files import ModelFiles
from harness_backends.native._native import ffi
from harness_backends.native.engine import NativeEngine

THREADS = 4, 8, 16, 64
BARRIER_SECONDS = 1e-6  # for each loop that is shared among threads
STEAL_SECONDS = 0.1e-6  # for each look at another thread's share
MAX_MISSES = 3  # as in pool.c
SLOW_SPEED = 1 / 3
DEPTH = 127  # tokens in the KV cache while decoding
REPEATS = 9  # Each item counts with its median time.
MAX_RECORDS = 1 << 20

Loop = tuple[int, float, list[float]]  # its threads, the serial time before it, its items' times


def record(engine: NativeEngine, threads: int, depth: int, rows: int) -> list[Loop]:
    buffers = ffi.new("LoopRecord[]", MAX_RECORDS), ffi.new("double[]", MAX_RECORDS)
    fields = {"loops": buffers[0], "item_seconds": buffers[1]}
    trace = ffi.new("Trace *", fields | {"max_loops": MAX_RECORDS, "max_items": MAX_RECORDS})
    engine.fix_settings(threads=threads, trace=trace)
    cache, serial, items = engine.new_cache(), [], []
    engine.forward([(cache, range(depth + 1), "none")])
    for _ in range(REPEATS):
        trace.n_loops = trace.n_items = 0
        cache.truncate(depth)
        engine.forward([(cache, range(rows), "last")])
        serial.append([loop.serial_seconds for loop in trace.loops[0 : trace.n_loops]])
        items.append(ffi.unpack(trace.item_seconds, trace.n_items))
    times = iter(np.median(items, axis=0).tolist())
    loops = zip(trace.loops[0 : trace.n_loops], np.median(serial, axis=0), strict=True)
    return [(loop.threads, before, list(islice(times, loop.items))) for loop, before in loops]


def loop_seconds(items: list[float], speeds: list[float]) -> float:
    """Each thread does its own share of the items, and then helps the threads after it."""
    n = len(speeds)
    if n == 1:
        return sum(items) / speeds[0]
    shares = [items[len(items) * i // n : len(items) * (i + 1) // n] for i in range(n)]
    queue = [(0.0, thread, 0, 0) for thread in range(n)]
    while queue:
        now, thread, offset, misses = heapq.heappop(queue)
        if share := shares[(thread + offset) % n]:
            heapq.heappush(queue, (now + share.pop(0) / speeds[thread], thread, offset, -1))
        elif offset + 1 < n and misses + 1 < MAX_MISSES:
            heapq.heappush(queue, (now + STEAL_SECONDS, thread, offset + 1, misses + 1))
    return now + BARRIER_SECONDS


def pass_seconds(loops: list[Loop], speeds: list[float]) -> float:
    return sum(before + loop_seconds(items, speeds[:threads]) for threads, before, items in loops)


def main(checkpoint: Checkpoint) -> None:
    backend = plugins.installed().backend_for(checkpoint, None)
    engine = backend.load(checkpoint, Options(threads=max(THREADS)))
    assert isinstance(engine, NativeEngine)
    efficiency = {}
    passes = {"Decoding": (DEPTH, 1), "Prefill": (0, chunk_size(checkpoint.config))}
    for name, shape in passes.items():
        equal, unequal = [], []
        for n in THREADS:
            alone = pass_seconds(record(engine, 1, *shape), [1])
            loops = record(engine, n, *shape)
            for cells, speeds in (equal, [1.0] * n), (unequal, [1, SLOW_SPEED] * (n // 2)):
                cells.append(alone / pass_seconds(loops, speeds) / sum(speeds))
        efficiency |= {name: equal, f"{name}, every second core at a third of the speed": unequal}
    saved = {"machine": results.describe(), "threads": THREADS, "efficiency": efficiency}
    with atomic_write(Path(__file__).with_name("scaling.json")) as out:
        out.write(json.dumps(saved, indent=1).encode())


if __name__ == "__main__":
    main(ModelFiles(sys.argv[1]).checkpoint)
