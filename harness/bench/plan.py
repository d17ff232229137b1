"""What a run is asked to time: its models, and a workload for each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from harness.bench.contracts import INFERENCE, TASKS, Kind, Task, Workload
from harness.checkpoint import Checkpoint, Config
from harness.contracts import TrainingPrecision
from harness.errors import UsageError
from harness.formats import read_checkpoint
from harness.formats.huggingface import is_adapter
from harness.formats.seeded import RANDOM_TAG, seeded_checkpoint
from harness.sources import find_on_disk, load_catalogue, locate_model, locate_tokenizer
from harness.sources.resolve import ModelSource
from harness.training.settings import TrainingSettings

STANDARD_MODELS = ("stories260K", "stories15M", "stories42M", "stories110M", "tinyllama")
PORT_MODELS = STANDARD_MODELS[:2]  # small enough for an interpreted port
BABY, BABY_VOCABULARY = "baby", 98  # the default shape of `harness train`, on a text's characters

KINDS: tuple[Kind, ...] = get_args(Kind)
FEWEST_REPEATS = 3  # what a slow cell is cut down to, before its length is

# A default length depends on the model alone, never on the machine, so that runs can be compared.
# (fewest tokens, most tokens, tokens times parameters: up to a second on two cores)
DEFAULT_LENGTHS = {"decode": (8, 128, 1e10), "prefill": (32, 256, 8e10), "batch": (4, 32, 2.5e9)}
TRAINING_LENGTH = REPLY_LENGTH = 256
SERVED_LENGTH = 128
EMBEDDED_LENGTH = 16384  # So many texts leave a peer little padding, once it has sorted them.
CHOSEN_QUERIES = 4
DEFAULT_BATCHES = {"batch": 8, "train": 1, "serve": 8}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The command's options: which workloads to time, at what sizes, and for how long."""

    kinds: tuple[Kind, ...] = INFERENCE
    threads: tuple[int, ...] = (1,)
    length: int | None = None
    depth: int = 0
    batch: int | None = None
    training_precision: TrainingPrecision = "float32"
    rank: int = 0
    tasks: tuple[Task, ...] = get_args(Task)
    temperatures: tuple[float, ...] = (0.0, 0.8)
    settings: tuple[str, ...] = ()  # A peer that has any of these is timed with no others.
    repeats: int = 5
    budget: float = 6.0  # seconds for all the samples of one cell
    timeout: float = 60.0  # seconds until a sample counts as hung
    load_timeout: float = 120.0  # the same for compiling and loading; large models get longer

    @property
    def longest_sample(self) -> float:
        return self.budget / min(self.repeats, FEWEST_REPEATS)

    def parts(self) -> list[Plan]:
        """Split the plan into parts that each need processes of their own."""
        inference = tuple(kind for kind in self.kinds if kind in INFERENCE)
        parts = [replace(self, kinds=inference)] if inference else []
        for kind in (kind for kind in self.kinds if kind not in INFERENCE):
            if kind not in TASKS:
                parts.append(replace(self, kinds=(kind,)))
                continue
            tasks = [task for task in self.tasks if task in TASKS[kind]] or TASKS[kind]
            temperatures = self.temperatures if kind == "generate" else (0.0,)
            for task, temperature in itertools.product(tasks, temperatures):
                parts.append(
                    replace(self, kinds=(kind,), tasks=(task,), temperatures=(temperature,))
                )
        return parts

    def workload(self, kind: Kind, config: Config) -> Workload:
        """Return a workload cut to the model's context. Its length is 0 if there is no room."""
        if kind == "start":
            return Workload(kind, 1)
        if kind == "embed":
            return Workload(kind, self.length or EMBEDDED_LENGTH, task=self.tasks[0])
        if kind == "choose":
            return Workload(kind, self.length or CHOSEN_QUERIES)
        depth = self.depth if kind in INFERENCE else 0
        room = max(0, config.seq_len - depth)
        length = min(self.length or default_length(kind, config), room)
        if kind == "generate":
            return Workload(kind, length, task=self.tasks[0], temperature=self.temperatures[0])
        batch = (self.batch or DEFAULT_BATCHES[kind]) if kind in DEFAULT_BATCHES else 1
        precision = self.training_precision if kind == "train" else "float32"
        rank = self.rank if kind == "train" else 0
        return Workload(kind, length, depth, batch, precision, rank=rank)


def default_length(kind: Kind, config: Config) -> int:
    if kind == "train":
        return TRAINING_LENGTH
    if kind == "generate":
        return REPLY_LENGTH
    if kind == "serve":
        return SERVED_LENGTH
    fewest, length, work = DEFAULT_LENGTHS[kind]
    while length > fewest and length * config.active_parameters > work:
        length //= 2
    return length


@dataclass(frozen=True)
class BenchModel:
    """A model to time, described well enough for another process to open the same weights."""

    name: str
    config: Config
    path: Path | None = None  # None means seeded random weights
    source: ModelSource | None = field(default=None, compare=False)
    tagged_random: bool = False  # The file says that its weights are random.

    @property
    def is_random(self) -> bool:
        return self.tagged_random or not self.path

    @property
    def label(self) -> str:
        return f"{self.name} (random weights)" if self.is_random else self.name

    def tokenizer_path(self) -> Path:
        assert self.source
        return locate_tokenizer(self.source, self.config.vocab_size)

    def open(self) -> Checkpoint:
        return read_checkpoint(self.path) if self.path else seeded_checkpoint(self.config)


def find_model(name: str, download: bool = False) -> BenchModel:
    if name == BABY and not Path(name).is_file():
        settings = TrainingSettings()
        return BenchModel(BABY, settings.config(BABY_VOCABULARY, settings.ctx))
    known = None if Path(name).is_file() else load_catalogue().find(name)
    if known and not download and not find_on_disk(known):
        return BenchModel(known.name, known.config)
    source = locate_model(name)
    if is_adapter(source.weights):
        raise UsageError(
            f"{name} holds an adapter. Merge it with `harness convert`, and time that."
        )
    checkpoint, name = read_checkpoint(source.weights), known.name if known else source.name
    tags = (checkpoint.metadata or {}).get("general.tags")
    tagged_random = isinstance(tags, list) and RANDOM_TAG in tags
    return BenchModel(name, checkpoint.config, source.weights, source, tagged_random)


def find_models(names: Iterable[str], download: bool = False) -> list[BenchModel]:
    """Return each model once, under a name that no other has."""
    models: dict[str, BenchModel] = {}
    for model in dict.fromkeys(find_model(name, download) for name in names):
        name = f"{model.name} ({len(models) + 1})" if model.name in models else model.name
        models[name] = replace(model, name=name)
    return list(models.values())
