"""What a run is asked to time, and how that becomes a workload for each model."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import get_args

from harness.bench.contracts import INFERENCE, Kind, Task, Workload
from harness.checkpoint import Config
from harness.contracts import TrainingPrecision

KINDS: tuple[Kind, ...] = get_args(Kind)
FEWEST_REPEATS = 3  # what a slow cell is cut down to, before its length is

# A default length depends on the model alone, never on the machine, so that runs can be compared.
# (fewest tokens, most tokens, tokens times parameters: up to a second on two cores)
DEFAULT_LENGTHS = {"decode": (8, 128, 1e10), "prefill": (32, 256, 8e10), "batch": (4, 32, 2.5e9)}
TRAINING_LENGTH = REPLY_LENGTH = 256
SERVED_LENGTH = 128
DEFAULT_BATCHES = {"batch": 8, "train": 1, "serve": 8}


def default_length(kind: Kind, config: Config) -> int:
    if kind == "train":
        return TRAINING_LENGTH
    if kind == "generate":
        return REPLY_LENGTH
    if kind == "serve":
        return SERVED_LENGTH
    fewest, length, work = DEFAULT_LENGTHS[kind]
    while length > fewest and length * config.n_parameters > work:
        length //= 2
    return length


@dataclass(frozen=True, kw_only=True)
class Plan:
    kinds: tuple[Kind, ...] = INFERENCE
    threads: tuple[int, ...] = (1,)
    length: int | None = None
    depth: int = 0
    batch: int | None = None
    training_precision: TrainingPrecision = "float32"
    rank: int = 0
    tasks: tuple[Task, ...] = get_args(Task)
    temperatures: tuple[float, ...] = (0.0, 0.8)
    repeats: int = 5
    budget: float = 6.0  # seconds for all the samples of one cell
    timeout: float = 60.0  # seconds until a sample counts as hung
    load_timeout: float = 120.0  # the same for compiling and loading; large models get longer

    @property
    def longest_sample(self) -> float:
        return self.budget / min(self.repeats, FEWEST_REPEATS)

    def parts(self) -> list[Plan]:
        """Those that need processes of their own. Each fills one cell for each of its kinds."""
        inference = tuple(kind for kind in self.kinds if kind in INFERENCE)
        parts = [replace(self, kinds=inference)] if inference else []
        if "generate" in self.kinds:
            for task, temperature in itertools.product(self.tasks, self.temperatures):
                one = replace(self, tasks=(task,), temperatures=(temperature,))
                parts.append(replace(one, kinds=("generate",)))
        return parts + [replace(self, kinds=(it,)) for it in self.kinds if it in ("serve", "train")]

    def workload(self, kind: Kind, config: Config) -> Workload:
        """Cut to the model's context. Its length is 0 if the depth leaves no room."""
        depth = self.depth if kind in INFERENCE else 0
        room = max(0, config.seq_len - depth)
        length = min(self.length or default_length(kind, config), room)
        if kind == "generate":
            return Workload(kind, length, task=self.tasks[0], temperature=self.temperatures[0])
        batch = (self.batch or DEFAULT_BATCHES[kind]) if kind in DEFAULT_BATCHES else 1
        precision = self.training_precision if kind == "train" else "float32"
        return Workload(kind, length, depth, batch, precision, rank=self.rank * (kind == "train"))
