"""The results of a run, the machine that they were measured on, and their JSON file."""

from __future__ import annotations

import json
import math
import platform
import re
import shlex
import statistics
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import psutil

from harness.errors import UsageError
from harness.files.atomic import atomic_write
from harness.files.reading import read_json
from harness.system.machine import cpu_name, usable_cores

ABSOLUTE_FOLDERS = re.compile(r"(?<![\w.~/])/(?:[^/\s:'\"]+/)+")
FOLDERS = re.compile(ABSOLUTE_FOLDERS.pattern + r"|/(?:[^/\s:'\"]+/){3,}")
DRIVE_FOLDERS = re.compile(r"(?:(?<!\w)[A-Za-z]:(?!//)|\\(?=\\\w))[\\/]+(?:[^\\/:'\"\n]+[\\/]+)*")

DESCRIBE_COMMIT = "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"

VERSION = 1
NOISY_SPREAD = 0.05
CONTENDED_CORES = 0.25

Status = Literal["ok", "skipped", "failed"]
# The bounds are checked as a file is read. They keep every derived figure finite.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Rate = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]


@dataclass
class Results:
    machine: Machine
    contenders: dict[str, Contender] = field(default_factory=dict)  # in column order
    limits: list[MeasuredLimit] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    complete: bool = False
    command: list[str] = field(default_factory=list)  # what followed `harness bench`

    @property
    def backends(self) -> set[str]:
        """The contenders that are not peers."""
        return {name for name, about in self.contenders.items() if "kernels" in about}

    @property
    def ports(self) -> dict[str, Contender]:
        return {name: about for name, about in self.contenders.items() if "command" in about}

    def about(self, name: str) -> Contender:
        return self.contenders.get(name, {})

    def add(self, cell: Cell) -> None:
        """Add a cell. Of a peer's settings the best is kept, with the outcomes of the others."""
        if cell.setting:
            cell.settings_tried = {cell.setting: cell.tokens_per_s or cell.reason}
        for index, rival in enumerate(self.cells):
            if rival.key == cell.key:
                self.cells[index] = best = max(rival, cell, key=_sort_key)
                best.settings_tried = rival.settings_tried | cell.settings_tried
                return
        self.cells.append(cell)

    def set_limit(self, limit: MeasuredLimit) -> None:
        which = itemgetter("model", "precision", "threads")
        self.limits = [*(each for each in self.limits if which(each) != which(limit)), limit]

    def as_json(self) -> str:
        cells = [cell.as_dict() for cell in self.cells]
        return json.dumps({"version": VERSION, **vars(self), "cells": cells}, indent=1)

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(self.as_json().encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            saved = read_json(path, UsageError)
            if (version := saved["version"]) == VERSION:
                return msgspec.convert(saved, cls)
        except (UsageError, KeyError, ValueError, msgspec.ValidationError) as error:
            cause = error.__context__ or error
            raise UsageError(
                f"{path} does not hold benchmark results ({type(cause).__name__}: {cause}). "
                "Give a file that `harness bench --json` wrote."
            ) from error
        raise UsageError(
            f"{path} is in version {version} of the results format, but this program reads "
            f"version {VERSION}. Upgrade llama-harness, or run the benchmark again."
        )


@dataclass(kw_only=True)
class Cell:
    """One contender on one workload. Saved results hold these fields, and the derived ones."""

    model: str
    backend: str  # or a peer
    workload: str
    threads: Count
    status: Status = "ok"
    reason: str | None = None
    samples: list[Rate] = field(default_factory=list)  # tokens a second; a start is one token
    weights: Literal["real", "random"] = "real"
    precision: str = "float32"
    length: Count = 0
    depth: Count = 0
    batch: Count = 1
    shortened_from: Count | None = None  # the length that was asked for
    setting: str = ""  # the fastest of a peer's settings
    settings_tried: dict[str, float | str | None] = field(default_factory=dict)
    checked: Literal["logits", "tokens", "loss"] | None = None
    own_clock: bool = False
    other_cores: float = 0.0  # that other processes used meanwhile
    group: int = 0  # cells of one model and group took turns
    load_s: Amount | None = None
    warmup_s: Amount | None = None
    peak_memory_bytes: Count | None = None
    ceiling_tokens_per_s: Rate | None = None
    task: str | None = None
    temperature: Amount = 0.0
    guesses: Count = 0  # draft tokens proposed
    guesses_kept: Count = 0  # and accepted
    warmup_tokens: Count = 0
    offered: bool = True  # whether the contender has this workload
    rank: Count = 0  # the LoRA rank
    waits_s: list[Amount] = field(default_factory=list)  # each client's time to first token

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.model, self.backend, self.description, self.threads

    @property
    def description(self) -> str:
        if not self.task:
            return self.workload
        if self.workload == "embed":
            return f"embed ({self.task})"
        sampling = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        return f"{self.workload} ({self.task}, {sampling})"

    @property
    def tokens_per_s(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def spread(self) -> float | None:
        """Half the interquartile range, over the median."""
        if len(self.samples) < 2:
            return None
        low, median, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / median

    @property
    def noisy(self) -> bool:
        """True if the samples vary too much. Replies to different prompts are meant to vary."""
        return (self.spread or 0) > NOISY_SPREAD and self.workload != "generate"

    @property
    def contended(self) -> bool:
        return self.other_cores > CONTENDED_CORES

    @property
    def share(self) -> float | None:
        """The speed as a fraction of the machine's limit, unless it shows that reading too low."""
        speed, ceiling = self.tokens_per_s, self.ceiling_tokens_per_s
        return speed / ceiling if speed and ceiling and speed <= ceiling else None

    @property
    def first_token_s(self) -> float | None:
        speed = self.tokens_per_s
        return self.length / speed if speed and self.workload in ("prefill", "start") else None

    def wait(self, share: float) -> float:
        """Return the seconds within which this fraction of the clients had their first token."""
        return sorted(self.waits_s)[math.ceil(share * len(self.waits_s)) - 1]

    def end(self, status: Status, reason: str) -> None:
        """Leave the cell with a reason and no speed."""
        self.status, self.samples = status, []
        self.reason = " ".join(without_folders(reason).split())

    def as_dict(self) -> dict[str, Any]:
        derived = "tokens_per_s", "spread", "noisy", "contended", "share", "first_token_s"
        return asdict(self) | {name: getattr(self, name) for name in derived}


class Machine(TypedDict, total=False):
    date: str
    cpu: str
    cores: int
    memory_bytes: int
    system: str
    versions: dict[str, str]
    commit: str | None


class PartVerdict(TypedDict):
    """The outcome of checking a port's maths, tokenizer or sampler."""

    passed: Count
    faults: dict[str, str]  # by case
    not_offered: list[str]


class Contender(TypedDict, total=False):
    precision: str
    kernels: str | None  # of a backend
    compile_and_check_s: Amount
    version: str | None  # of a peer
    language: str  # this and the rest: of a port from a ports file
    command: str
    verdicts: dict[str, PartVerdict]


class MeasuredLimit(TypedDict):
    model: str
    precision: str
    threads: int
    weight_bytes: Count
    bytes_per_s: Amount
    flops: Amount | None


def describe() -> Machine:
    """Describe this machine and the installed versions."""
    versions = {"python": platform.python_version()}
    for package in "llama-harness", "numpy", "numba", "cffi":
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
        "commit": git_output(Path(__file__).parents[2], *DESCRIBE_COMMIT),
    }


def git_output(folder: Path, *arguments: str) -> str | None:
    """Return what a git command prints, or None unless the folder is the top of a checkout."""
    if (folder / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.check_output(
                ["git", *arguments], cwd=folder, stderr=subprocess.DEVNULL, text=True, timeout=10
            )
            return output.strip() or None
    return None


def without_folders(text: str) -> str:
    """Strip the folders from absolute paths. Results are published, and errors quote paths."""
    return FOLDERS.sub("", DRIVE_FOLDERS.sub("", text))


def shareable_word(word: str) -> str:
    """Strip the folders from one argument, in which a folder's name may hold spaces."""
    word = DRIVE_FOLDERS.sub("", word)
    start, path = re.split(r"(?:^|(?<==)|(?<=^-\w))(?=/)|$", word, maxsplit=1)
    return ABSOLUTE_FOLDERS.sub("", start) + ":".join(Path(each).name for each in path.split(":"))


def shareable(command: Iterable[str]) -> str:
    """Join a command without its absolute paths. Braces need no quotes, as no shell reads it."""
    words = map(shareable_word, command)
    return " ".join(w if re.fullmatch(r"[\w{}=./:,+@%-]+", w) else shlex.quote(w) for w in words)


def _sort_key(cell: Cell) -> tuple[bool, bool, int, float]:
    return cell.status == "ok", cell.status == "failed", cell.length, cell.tokens_per_s or 0
