"""One run of the program on crafted files, and what is kept when it goes wrong."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.errors import UsageError
from harness.files.atomic import atomic_write
from harness.formats.llama2c_writer import write_checkpoint
from harness.ports.program import Arguments, ProgramResult, run_program
from harness.text.llama2c import write_vocabulary
from harness.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Invocation:
    name: str
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    arguments: Arguments
    expected: str  # what llama2.c's text holds after the prompt


@dataclass(frozen=True)
class Failure:
    case: str
    problem: str
    cause: str | None  # None when the program crashed or hung
    command: str  # reproduces it, on the kept files
    result: ProgramResult


@dataclass
class Verdict:
    """The outcome for one part of a program: its maths, tokenizer or sampler."""

    part: str
    passed: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.passed) and not self.failures

    @property
    def hung(self) -> bool:
        return any(failure.result.stopped for failure in self.failures)


# From a run's stdout to what is wrong and its likely cause, or to None when it is right.
Judge = Callable[[str], tuple[str, str] | None]


class Candidate:
    """The program under test. Failing cases go to ``keep``, or else to a new temporary folder."""

    def __init__(self, words: Sequence[str], timeout: float, keep: Path | None) -> None:
        self._words, self._timeout, self._keep = words, timeout, keep

    def attempt(self, invocation: Invocation, judge: Judge, verdict: Verdict) -> None:
        """Add the invocation's outcome to the verdict. One hang is enough to wait for."""
        if verdict.hung:
            return
        with tempfile.TemporaryDirectory(prefix="harness-invocation-") as scratch:
            result = run_program(self._prepare(invocation, Path(scratch)), self._timeout)
        fault = (f"the program {result.trouble}", None) if result.trouble else judge(result.stdout)
        if fault is None:
            verdict.passed.append(invocation.name)
        else:
            problem, cause = fault
            command = self._preserve(invocation, result, f"{verdict.part}-{invocation.name}")
            verdict.failures.append(Failure(invocation.name, problem, cause, command, result))

    def _prepare(self, invocation: Invocation, folder: Path) -> list[str]:
        model, tokenizer = folder / "model.bin", folder / "tokenizer.bin"
        write_checkpoint(model, invocation.checkpoint)
        write_vocabulary(tokenizer, invocation.vocabulary)
        return [*self._words, *invocation.arguments.words(model, tokenizer)]

    def _preserve(self, invocation: Invocation, result: ProgramResult, name: str) -> str:
        self._keep = self._keep or Path(tempfile.mkdtemp(prefix="harness-check-"))
        folder = self._keep.absolute() / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"Cannot keep a failing case in {folder}: {error.strerror}. Choose another folder."
            ) from error
        command = shlex.join(self._prepare(invocation, folder))
        texts = {"command": command + "\n", "expected": invocation.expected + "\n"}
        for stem, text in (texts | {"stdout": result.stdout, "stderr": result.stderr}).items():
            with atomic_write(folder / f"{stem}.txt") as file:
                file.write(text.encode(errors="surrogateescape"))
        return command


def hollow_checkpoint(embedding: NDArray[np.float32], seq_len: int) -> Checkpoint:
    """A model whose one layer adds nothing, so that hardly any fault in the maths can show.

    The logit of token j after token i is the mean of ``embedding[j] * rms_normed(embedding[i])``.
    """
    vocab_size, dim = embedding.shape
    config = Config(dim, dim, 1, n_heads=1, n_kv_heads=1, vocab_size=vocab_size, seq_len=seq_len)
    arrays = {name: np.zeros(shape, np.float32) for name, shape in config.tensor_shapes().items()}
    arrays["embedding"] += embedding
    arrays["final_norm"] += 1 / dim
    return Checkpoint(config, {name: Tensor.from_array(name, a) for name, a in arrays.items()})
