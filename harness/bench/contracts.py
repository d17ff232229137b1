"""What ``harness bench`` asks of a peer (another Llama runner) and of a probe.

A Peer is pickled into a spawned process, one for each setting and thread count. There it is
prepared, started, checked, warmed up and timed. That process's output is discarded, and it is
killed at the end together with every program that it started. An exception fails the cell.
"""

from __future__ import annotations

import tomllib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint, Config
from harness.contracts import WEIGHT_BYTES, Precision, TrainingPrecision
from harness.errors import HarnessError
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.loading import load_tokenizer

Kind = Literal[
    "decode", "prefill", "batch", "train", "generate", "serve", "start", "embed", "choose"
]
Task = Literal["questions", "copying", "sentences", "paragraphs"]  # a set of prompts or texts
TASKS: dict[Kind, tuple[Task, ...]] = {
    "generate": ("questions", "copying"),
    "embed": ("sentences", "paragraphs"),
}
Arithmetic = Literal["float32", "bf16", "int8"]  # the type of a matmul's inputs
INFERENCE: tuple[Kind, ...] = ("decode", "prefill", "batch")
# These need real files and a tokenizer.
TEXT_KINDS: tuple[Kind, ...] = ("generate", "serve", "start", "embed", "choose")

_tokenizer = lru_cache(maxsize=1)(load_tokenizer)


class Peer(ABC):
    """Another way to run a Llama. It must be picklable, and import nothing heavy until started."""

    name: str  # its column in the tables
    precision: Precision = "float32"
    kinds: tuple[Kind, ...] = INFERENCE  # its other cells are skipped
    rounds_inputs = False  # it rounds activations to bf16 where the weights are bf16
    # As a Backend's: cells of a model that needs any other feature are skipped.
    features: frozenset[str] = frozenset()
    training_features: frozenset[str] = frozenset()
    compile_timeout = 0.0  # further seconds that loading and the check may take

    def unavailable(self) -> str | None:
        """Return why the peer cannot run here and what to do about it, or None if it can."""
        return None

    def arithmetic(self, checkpoint: Checkpoint) -> Arithmetic:
        """Return how it computes this model, which decides the tolerance of its output."""
        rounds = self.rounds_inputs and checkpoint.layer(0, "wo").dtype == "bfloat16"
        return "bf16" if rounds and self.precision == "float32" else self.precision

    def version(self) -> str | None:
        """Return its version for the saved results. The text must hold no path."""
        return None

    def settings(self) -> Sequence[str]:
        """Name the ways to run it. Each is timed, and a cell keeps and names the fastest."""
        return [""]

    def settings_for(self, kinds: Sequence[Kind]) -> Sequence[str]:
        """Return the settings that are worth trying on these workloads, which share a process."""
        return self.settings()

    def training_precisions(self) -> Sequence[TrainingPrecision]:
        """Return the precisions that it can train in. Workloads in any other are skipped."""
        return ["float32"]

    def refuses(self, config: Config, workload: Workload) -> str | None:
        """Return why it cannot run this workload, if that is known before anything is loaded."""
        return None

    def memory(self, config: Config) -> int:
        """Return roughly the bytes that its weights take once loaded."""
        return int(config.loaded_parameters * WEIGHT_BYTES[self.precision])

    def prepare(self, subject: Subject) -> None:  # noqa: B027 - optional
        """Write the files that ``start`` needs, so that this does not count as load time."""

    @abstractmethod
    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        """Load the model. No later workload or check needs more room than one of ``workloads``.

        Only decode, prefill and batch come together. Any other kind has a session of its own.
        """


class Session(ABC):
    """A peer with a model loaded. It must leave the CPU idle between calls."""

    def ready(self, workload: Workload) -> None:  # noqa: B027 - optional
        """Bring the KV caches to ``workload.depth`` tokens. It precedes every ``run``, untimed."""

    @abstractmethod
    def run(self, workload: Workload) -> Timing | None:
        """Do the workload once. Return None to be timed by the harness, which is preferred."""

    def guesses(self) -> Guesses:
        """Return the draft token counts of the latest ``run``."""
        return Guesses(0, 0)

    def waits(self) -> list[float]:
        """Return each client's time to first token in the latest ``run``, in seconds."""
        return []

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32] | None:
        """Return these tokens' logits from an empty context, (len(tokens), vocab), for checking.

        An encoder gives its last layer's output instead, (len(tokens), dim).
        """
        return None

    def greedy(self, count: int) -> list[int] | None:
        """Return up to ``count`` greedy tokens that follow token 1, for checking.

        It is called only if ``logits`` gives None. A peer that gives neither is marked as
        unchecked.
        """
        return None

    def loss(self, workload: Workload) -> float | None:
        """Take the first training step, and return its loss to be checked."""
        return None


class LaunchingSession(Session):
    launch: Launch | None = None  # of the latest run, or None if its tokens came all at once


@dataclass(frozen=True)
class Workload:
    """What one sample times, after ``depth`` untimed tokens. It always fits the model's context.

    decode    ``length`` forward passes of one token, each followed by the greedy choice of the next
    batch     the same for ``batch`` sequences at once
    prefill   one prompt of ``length`` tokens, and the greedy choice from its last logits
    train     one step on ``batch`` sequences of ``length`` tokens
    generate  a reply of up to ``length`` tokens, after its first
    serve     ``batch`` clients get ``length`` tokens
    start     a new process, from its launch until it prints its first token
    embed     vectors for about ``length`` tokens of short texts, tokenising included
    choose    a probability for each of 77 labels, for ``length`` queries in turn
    """

    kind: Kind
    length: int
    depth: int = 0
    batch: int = 1
    training_precision: TrainingPrecision = "float32"
    task: Task | None = None
    prompt: int | None = None  # an index into the task's prompts; None is the warm-up prompt
    temperature: float = 0.0
    rank: int = 0  # of the adapters that a train workload trains, or 0 for every weight

    @property
    def adapters(self) -> Adapters | None:
        return Adapters(self.rank, 2.0 * self.rank) if self.rank else None

    @property
    def seed(self) -> int:
        return 1 + (self.prompt or 0)

    @property
    def tokens(self) -> int:
        return self.length * self.batch


@dataclass(frozen=True)
class Subject:
    """The model that is being timed."""

    checkpoint: Checkpoint
    scratch: Path  # shared by all who run this model, and removed afterwards
    tokenizer_path: Path | None = None  # given for the workloads in TEXT_KINDS
    path: Path | None = None  # of its weights, unless they are random

    @property
    def packed_file(self) -> Path | None:
        """The model's own file, if that is a GGUF file of under 8 bits a weight."""
        return self.path if any(it.packed for it in self.checkpoint.tensors.values()) else None

    def tokenizer(self) -> Tokenizer:
        assert self.tokenizer_path
        return _tokenizer(self.tokenizer_path, self.checkpoint.config.vocab_size)

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        """Return the scratch file of this name, which ``write`` makes unless it exists."""
        path, whole = self.scratch / name, self.scratch / f"{name}.whole"
        if not whole.exists():  # contenders are prepared one at a time
            write(path)
            whole.touch()
        return path


class Unsupported(HarnessError):
    """Raised by a peer that cannot do a model or a workload. The cell is skipped, with the text."""


@lru_cache
def prompts() -> dict[str, Any]:
    """Return the texts in prompts.toml."""
    return tomllib.loads(resources.files(__package__).joinpath("prompts.toml").read_text("utf-8"))


def prompt_tokens(config: Config, count: int, sequence: int = 0) -> list[int]:
    """Return the input that every contender gets. Sequence 0 starts with 1, llama2.c's BOS."""
    return [(1 + 131 * sequence + 7919 * index) % config.vocab_size for index in range(count)]


def decoding_prompts(config: Config, workload: Workload) -> list[list[int]]:
    """Return a prompt for each sequence, whose prefill is untimed. Only the last tokens differ."""
    length = max(1, workload.depth)
    shared = prompt_tokens(config, length - 1)
    return [[*shared, prompt_tokens(config, length, row)[-1]] for row in range(workload.batch)]


class Timing(NamedTuple):
    """A sample whose start and end the peer found itself."""

    tokens: int
    seconds: float
    own_clock: bool = True  # False if the harness's clock timed the program's output


class Guesses(NamedTuple):
    """The draft tokens of speculative decoding: how many were proposed, and how many accepted."""

    made: int
    kept: int


class Probe(Protocol):
    """Measures ceilings that no backend can pass. Each call takes a second or less."""

    def read_bandwidth(self, n_bytes: int, threads: int) -> float:
        """Return bytes a second, when reading a buffer of this size again and again."""

    def peak_flops(self, threads: int) -> float:
        """Return float32 operations a second. A fused multiply-add counts as two."""


class Launch(NamedTuple):
    """Where the time went in one run of a program that starts afresh for each sample."""

    startup_s: float  # until its first token
    warmup_s: float  # spent on the slow tokens after that, as while a JIT compiles
    warmup_tokens: int
    token_s: float  # for each of the rest
