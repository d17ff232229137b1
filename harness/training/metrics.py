"""Writing a run's metrics.jsonl and loss.png. A failure to write either never stops the run."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import msgspec

from harness.files.atomic import atomic_write

MAX_POINTS = 256  # A curve's most bins. It must be even, since bins are merged in pairs.


@dataclass
class Measurement:
    """The figures of one training step, which are also a line of ``metrics.jsonl``.

    Attributes:
        step: The step's number, counting from 1.
        loss: The mean training loss of its batch, in nats per token.
        lr: The learning rate that the schedule gave.
        gradient_norm: The gradient's norm before clipping.
        tokens_per_s: The step's speed, not counting padding.
        val_loss: The validation loss, if it was measured after this step.
        start_val_loss: The validation loss before training. Only the first step has it.
    """

    step: int
    loss: float
    lr: float = 0.0
    gradient_norm: float = 0.0
    tokens_per_s: float = 0.0
    val_loss: float | None = None
    start_val_loss: float | None = None


class MetricsLog:
    def __init__(self, path: Path, saved_step: int) -> None:
        """Lines past ``saved_step`` are dropped, since those steps will be taken again."""
        self.faults: dict[Path, str] = {}  # for each file that could not be written, the reason
        self.last: Measurement | None = None  # the latest that this process added
        self._path, self._training, self._validation = path, Curve(), Curve()
        self._file: BinaryIO | None = None
        with self._noting_faults(path), atomic_write(path) as file:
            file.writelines(self._kept_lines(saved_step) if path.exists() else [])
        with self._noting_faults(path):  # This may work even if the file could not be replaced.
            self._file = path.open("ab", buffering=0)

    def add(self, measurement: Measurement) -> None:
        self.last = measurement
        self._add_to_curves(measurement)
        fields = {name: value for name, value in asdict(measurement).items() if value is not None}
        if self._file:
            with self._noting_faults(self._path):
                self._file.write(json.dumps(fields).encode() + b"\n")

    def sync(self) -> None:
        if self._file:
            with self._noting_faults(self._path):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()

    def plot(self) -> None:
        """Draw loss.png beside the log, if matplotlib is installed."""
        path = self._path.with_name("loss.png")
        with self._noting_faults(path):
            if not find_spec("matplotlib"):
                return
            from matplotlib.figure import Figure

            figure = Figure(figsize=(7, 4), layout="constrained")
            axes = figure.subplots()
            axes.plot(*zip(*self._training.points(), strict=True), label="training")
            if points := self._validation.points():
                axes.plot(*zip(*points, strict=True), marker=".", label="validation")
            axes.set(xlabel="step", ylabel="loss (nats per token)")
            axes.grid(alpha=0.3)
            axes.legend()
            with atomic_write(path) as file:
                figure.savefig(file, format="png", dpi=120)

    def _add_to_curves(self, measurement: Measurement) -> None:
        self._training.add(measurement.step, measurement.loss)
        if measurement.start_val_loss is not None:
            self._validation.add(measurement.step - 1, measurement.start_val_loss)
        if measurement.val_loss is not None:
            self._validation.add(measurement.step, measurement.val_loss)

    def _kept_lines(self, saved_step: int) -> Iterator[bytes]:
        """Yield the lines to keep on resuming, and add their measurements to the curves.

        Truncating at a saved byte offset would fail if an editor or git had rewritten the file.
        """
        decode = msgspec.json.Decoder(Measurement).decode
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line in file:
                data = line.strip().encode(errors="surrogateescape")
                try:
                    measurement = decode(data)
                except (ValueError, RecursionError, msgspec.DecodeError):
                    # Keep a line that the user added. One with no newline is an interrupted write.
                    if data and line.endswith("\n"):
                        yield data + b"\n"
                    continue
                if measurement.step <= saved_step:
                    self._add_to_curves(measurement)
                    yield data + b"\n"

    @contextmanager
    def _noting_faults(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A broken matplotlib can raise anything.
            self.faults[path] = str(error)


class Curve:
    """A series in bounded memory: the means of equal bins, which double in size when needed."""

    def __init__(self) -> None:
        self._bins: list[tuple[int, float, int]] = []  # the sum of steps, of values, and the count
        self._bin_size = 1

    def add(self, step: int, value: float) -> None:
        bins = self._bins
        if bins and bins[-1][2] < self._bin_size:
            steps, values, count = bins.pop()
            bins.append((steps + step, values + value, count + 1))
            return
        if len(bins) == MAX_POINTS:
            self._bin_size *= 2
            pairs = zip(bins[::2], bins[1::2], strict=True)
            bins[:] = [(a[0] + b[0], a[1] + b[1], self._bin_size) for a, b in pairs]
        bins.append((step, value, 1))

    def points(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for steps, values, count in self._bins]
