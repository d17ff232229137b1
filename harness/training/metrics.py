"""metrics.jsonl, a line for each step, and the plot made from it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from harness.files.atomic import atomic_write


@dataclass
class Measurement:
    step: int
    loss: float
    lr: float
    gradient_norm: float
    tokens_per_s: float
    val_loss: float | None = None


class MetricsLog:
    def __init__(self, path: Path, saved_bytes: int) -> None:
        """Lines past ``saved_bytes`` are of steps that were lost and will be taken again."""
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._file.truncate(min(saved_bytes, path.stat().st_size))

    def add(self, measurement: Measurement) -> None:
        fields = {name: value for name, value in asdict(measurement).items() if value is not None}
        self._file.write(json.dumps(fields).encode() + b"\n")

    def sync(self) -> int:
        """Put the lines so far on disk, and return their size."""
        os.fsync(self._file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()

    def plot(self) -> None:
        """Draw loss.png beside the log, if matplotlib is installed."""
        rows = [json.loads(line) for line in self._path.read_bytes().splitlines()]
        if not rows or not find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        training = np.array([(row["step"], row["loss"]) for row in rows])
        means = [part.mean(axis=0) for part in np.array_split(training, min(len(rows), 200))]
        axes.plot(*np.transpose(means), label="training")
        if measured := [(row["step"], row["val_loss"]) for row in rows if "val_loss" in row]:
            axes.plot(*np.transpose(measured), marker=".", label="validation")
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic_write(self._path.with_name("loss.png")) as file:
            figure.savefig(file, format="png", dpi=120)
