"""The losses of a run of any length, as a picture."""

from __future__ import annotations

from pathlib import Path

from harness.files.atomic import atomic_write

MOST_POINTS = 256  # even, so that they pair up


class Curve:
    """Means of equal stretches, which double in length whenever there would be too many."""

    def __init__(self) -> None:
        self._sums: list[tuple[int, float, int]] = []  # of steps, of values, and their count
        self._stretch = 1

    def add(self, step: int, value: float) -> None:
        sums = self._sums
        if sums and sums[-1][2] < self._stretch:
            steps, values, count = sums.pop()
            sums.append((steps + step, values + value, count + 1))
            return
        if len(sums) == MOST_POINTS:
            self._stretch *= 2
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums[:] = [(a[0] + b[0], a[1] + b[1], self._stretch) for a, b in pairs]
        sums.append((step, value, 1))

    def points(self) -> list[tuple[float, float]]:
        return [(steps / count, values / count) for steps, values, count in self._sums]


class LossPlot:
    def __init__(self) -> None:
        self._training, self.validation = Curve(), Curve()

    def add(self, step: int, loss: float, val_loss: float | None) -> None:
        self._training.add(step, loss)
        if val_loss is not None:
            self.validation.add(step, val_loss)

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(*zip(*self._training.points(), strict=True), label="training")
        if measured := self.validation.points():
            axes.plot(*zip(*measured, strict=True), marker=".", label="validation")
        axes.set(xlabel="step", ylabel="loss (nats per token)")
        axes.grid(alpha=0.3)
        axes.legend()
        with atomic_write(path) as file:
            figure.savefig(file, format="png", dpi=120)
