"""Results as bar charts: an image, or one HTML page that loads nothing else and runs no script."""

from __future__ import annotations

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.bench import tables
from harness.bench.results import Cell, Results
from harness.errors import UsageError
from harness.files.atomic import atomic_write
from harness.system.terminal import for_terminal

SUFFIXES = (".png", ".svg", ".pdf")
# By (is a backend, precision)
COLOURS = {
    (True, "float32"): "#1f66b0",
    (True, "int8"): "#e07b18",
    (True, "bf16"): "#2a8c55",
    (False, "bf16"): "#aedcc0",
    (False, "float32"): "#a9c3de",
    (False, "int8"): "#f3cda3",
}

TEMPLATE = Path(__file__).with_name("page.html")


def page(results: Results) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    html = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        results=results,
        backends=results.backends,
        colours=_colours(results),
        rerun=results.command and f"harness bench {shlex.join(results.command)} --format html",
        tables=tables,
    )
    return for_terminal(html)


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"The chart's name must end in {', '.join(SUFFIXES)}, unlike {path}.")
    if not find_spec("matplotlib"):
        raise UsageError("The chart needs matplotlib. Run `pip install matplotlib`.")


def draw(results: Results, path: Path) -> None:
    """Save an image with a panel for each model and workload, each on its own scale."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    if not results.cells:
        raise UsageError("There are no cells to draw. Run the benchmark again.")
    sections, names = tables.sections(results), tables.contenders(results)
    models = {cell.model: tables.model_label(cell) for cell in results.cells}
    panels = [(model, title) for model in models for title in sections]
    columns = len(sections) if len(sections) > 1 else min(3, len(models))
    rows = -(-len(panels) // columns)
    size = 1.6 + 3.4 * max(2, columns), 1.2 + rows * (0.55 + 0.2 * len(names))
    backends = results.backends
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=size, layout="constrained")
        grid = list(figure.subplots(rows, columns, squeeze=False, sharey=True).flat)
        for axes, (model, title) in zip(grid, panels, strict=False):
            _panel(axes, [cell for cell in sections[title] if cell.model == model], names, backends)
            axes.set_title(f"{tables.plain(models[model])}\n{title}", loc="left", fontsize=9)
        for axes in grid[len(panels) :]:
            axes.set_visible(False)
        keys = [
            Patch(color=colour, label=f"{'backend' if kind[0] else 'peer'}, {kind[1]}")
            for kind, colour in _colours(results).items()
        ]
        used = "".join(map(tables.marks, results.cells))
        notes = [
            f"{mark} {text.split(':')[0]}" for mark, text in tables.MARKS.items() if mark in used
        ]
        title = "    ".join(notes)
        figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, title=title)
        machine = tables.plain(tables.machine_line(results))
        figure.suptitle(f"Tokens a second: median, and range of the samples\n{machine}", fontsize=9)
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _panel(axes: Any, cells: list[Cell], names: list[str], backends: set[str]) -> None:
    widest = max((sample for cell in cells for sample in cell.samples), default=1.0)
    for cell in cells:
        y, speed = names.index(cell.backend), cell.tokens_per_s
        if speed is None:
            axes.text(widest * 0.02, y, cell.status, va="center", color="grey", parse_math=False)
            continue
        axes.barh(y, speed, color=COLOURS.get((cell.backend in backends, cell.precision)))
        axes.hlines(y, min(cell.samples), max(cell.samples), color="black", linewidth=0.8)
        label = f"{tables.headline(cell)} {tables.marks(cell)}"
        label += " (shortened)" if cell.shortened_from else ""
        axes.text(max(cell.samples) + widest * 0.02, y, label, va="center")
    axes.set(xlim=(0, widest * 1.35), ylim=(len(names) - 0.4, -0.6), xticks=[])
    axes.set_yticks(range(len(names)), [tables.plain(name) for name in names])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _colours(results: Results) -> dict[tuple[bool, str], str]:
    """Return the entries of COLOURS that these results use."""
    backends = results.backends
    used = {(cell.backend in backends, cell.precision) for cell in results.cells}
    return {kind: colour for kind, colour in COLOURS.items() if kind in used}
