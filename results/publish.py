"""Rewrite the published tables and chart from the results in this folder.

    python results/publish.py

A page marks each table's place with ``<!-- table: NAME -->`` and ``<!-- end of table -->``.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.bench import chart, tables
from harness.bench.results import Cell, Results
from harness.files.atomic import atomic_write

FOLDER = Path(__file__).parent
OURS = ("c_ref", "quant_int8")
PEER_NAMES = {
    "ik": "ik_llama.cpp",
    "mojo": "llama2.mojo",
    "onnxruntime": "ONNX Runtime",
    "pytorch": "PyTorch",
    "peft": "PEFT",
}
OUR_LANGUAGES = {"c_ref": "C", "quant_int8": "C, int8", "numba": "Numba", "pure_python": "Python"}
PAGES = [FOLDER.parent / name for name in ("README.md", "docs/performance.md", "docs/checking.md")]
PLACE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
COLUMNS = ["Ours", "Best peer", "Ratio"]
PASSES = "decode", "prefill"
LLAMAS = "stories", "tinyllama", *(f"smollm2-{it}" for it in PASSES)
FAMILIES = [f"{name}-{it}" for name in ("granite", "hybrids", "gemma") for it in PASSES]
RUNS = (
    *(*LLAMAS, *FAMILIES, "long-context", "replies-bf16", "replies"),
    *("serve", "start", "embed", "train", "lora"),
)
# The results of other programs: `bench --ports`, latency.py, quality.py and scaling.py.
OTHER_RESULTS = "ports", "latency", "quality", "scaling"
UNCACHED_BYTES = 128e6  # Smaller weights fit partly in a CPU's cache, so no one bandwidth applies.
HEADLINES = (
    ("Decoding", "decode", "stories110M float32"),
    ("Decoding", "decode", "smollm2-360m Q8_0"),
    ("Decoding", "decode", "smollm2-1.7b Q4_0"),
    ("Decoding", "decode", "qwen3.5-0.8b Q4_0"),
    ("Whole replies", "generate", "smollm2-135m Q8_0"),
    ("Whole replies", "generate", "smollm2-135m Q4_0"),
    ("Prefill", "prefill", "smollm2-360m Q8_0"),
    ("Prefill", "prefill", "smollm2-1.7b Q4_0"),
    ("Prefill", "prefill", "granite-3.1-1b-a400m Q4_0"),
    ("Serving 8 clients", "serve", "smollm2-135m Q8_0"),
    ("Embedding", "embed", "all-minilm-l6-v2 float32"),
    ("Embedding", "embed", "all-minilm-l6-v2 int8"),
    ("Training", "train", "stories15M"),
    ("Training LoRA", "train", "smollm2-135m"),
    ("Start-up", "start", "smollm2-360m Q4_0"),
)


class Matchup(NamedTuple):
    """One of our C backends beside the fastest peer of its precision, in one stored run."""

    ours: Cell
    peer: Cell
    plain: Cell | None  # ours without speculation
    weight_bytes: int  # that a token reads, or 0 if no limit was measured

    @property
    def ratio(self) -> float:
        return speed(self.ours) / speed(self.peer)

    @property
    def model(self) -> str:
        cell, kind = self.ours, self.ours.precision
        if kind == "float32" and cell.model.startswith("smollm") and not cell.rank:
            kind = "bf16"  # as it is published, and as every contender keeps it
        return model_label(cell.model, kind, cell.weights == "random")

    def columns(self) -> list[str]:
        peer = f"{tables.figure(speed(self.peer))} {peer_name(self.peer)}"
        peer += "" if self.peer.checked else " (unchecked)"
        return [tables.figure(speed(self.ours)), peer, f"{self.ratio:.2f}x"]


def peer_name(cell: Cell) -> str:
    name = cell.backend.removesuffix("-int8")
    return PEER_NAMES.get(name, name)


def model_label(name: str, kind: str = "", is_random: bool = False) -> str:
    if match := re.fullmatch(r"(.*?)(-random)?-(q\d\w+)\.gguf", name):
        name, is_random, kind = match[1], bool(match[2]), match[3].upper()
    return f"{name} {kind}, random weights" if is_random else f"{name} {kind}"


def pages() -> Iterator[tuple[Path, str]]:
    """Yield each page's path, and what it should hold."""
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        yield path, PLACE.sub(lambda place: f"{place[1]}{TABLES[place[2]]()}\n{place[3]}", text)
    reports = (f"## {run}\n\n{tables.render(load(run), 'markdown')}\n" for run in RUNS)
    yield FOLDER / "contenders.md", "\n".join(reports)
    yield FOLDER / "ports.md", ports_report() + "\n"
    yield FOLDER / "ports.html", chart.page(load("ports")) + "\n"


def table(rows: Iterable[Iterable[object]], *headers: str) -> str:
    return tables.table(map(list, rows), headers, markdown=True)


def stored(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def headlines() -> list[tuple[str, Matchup]]:
    """Return a fixed choice of matchups, and the one with the lowest ratio of all."""
    found = matchups(RUNS)

    def first(workload: str, model: str) -> Matchup:
        return next(
            it for it in found if it.ours.workload == workload and it.model.startswith(model)
        )

    worst = min(found, key=lambda each: each.ratio)
    chosen = [(work, first(*where)) for work, *where in HEADLINES]
    is_listed = any(each is worst for _, each in chosen)
    return chosen if is_listed else [*chosen, (f"Our worst ({worst.ours.workload})", worst)]


def chart_text() -> str:
    """What the chart shows. It is stored in the image, so a test can see that it is current."""
    return "; ".join(f"{work}, {each.model}: {each.ratio:.2f}x" for work, each in headlines())


def share(each: Matchup) -> str:
    is_from_memory = each.weight_bytes > UNCACHED_BYTES
    return f"{each.ours.share:.0%}" if each.ours.share and is_from_memory else ""


def ratios(workload: str, files: Iterable[str] = RUNS) -> str:
    return table(([it.model, *it.columns()] for it in matchups(files, workload)), "Model", *COLUMNS)


def decoding(files: Iterable[str]) -> str:
    rows = ([each.model, *each.columns(), share(each)] for each in matchups(files, "decode"))
    return table(rows, "Model", *COLUMNS, "Share of bandwidth")


def prefill(files: Iterable[str]) -> str:
    rows = ([each.model, each.ours.length, *each.columns()] for each in matchups(files, "prefill"))
    return table(rows, "Model", "Tokens", *COLUMNS)


def embeddings() -> str:
    rows = ([each.model, each.ours.task, *each.columns()] for each in matchups(RUNS, "embed"))
    return table(rows, "Model", "Texts", *COLUMNS)


def start() -> str:
    rows = []
    for cell in (cell for cell in load("start").cells if cell.samples):
        speeds = cell.settings_tried or {"its defaults": speed(cell)}
        name = "harness run" if cell.backend in OURS else peer_name(cell)
        rows.append([name, *(f"{1 / float(it or 0):.2f} s" for it in speeds.values()), ""][:3])
    return table(rows, "Program", "With no flags", "With no warm-up or repacking, short context")


def ports() -> str:
    """Give each port's and backend's best speed on stories15M, at any thread count."""
    results, best = load("ports"), dict[str, float]()
    for cell in sorted(results.cells, key=speed, reverse=True):
        if cell.model == "stories15M" and cell.samples:
            best.setdefault(cell.backend, speed(cell))
    rows = (
        [
            f"Our {name}" if name in results.backends else name,
            OUR_LANGUAGES.get(name) or tables.language(results, name),
            tables.figure(tokens_per_s),
            re.sub(r" \(\d+\)", "", tables.verdict(results, name)),
        ]
        for name, tokens_per_s in best.items()
    )
    return table(rows, "Program", "Language", "Tokens a second", "Our check")


def scaling() -> str:
    saved = stored("scaling")
    rows = ([name, *(f"{it:.0%}" for it in row)] for name, row in saved["efficiency"].items())
    return table(rows, "Simulated efficiency", *(f"{n} threads" for n in saved["threads"]))


def replies() -> str:
    rows = []
    for each in matchups(RUNS, "generate"):
        assert each.plain
        ours, plain = each.ours, tables.figure(speed(each.plain))
        accepted = f"{ours.guesses_kept / ours.guesses:.0%}" if ours.guesses else ""
        rows.append([each.model, accepted, plain, *each.columns()])
    return table(rows, "Model", "Drafts accepted", "Ours, without speculation", *COLUMNS)


def serving() -> str:
    rows = []
    for each in matchups(RUNS, "serve"):
        waits = (
            f"{1e3 * cell.wait(0.5):.0f} / {1e3 * cell.wait(0.95):.0f}"
            for cell in (each.ours, each.peer)
        )
        rows.append([each.model, *each.columns(), *waits])
    return table(rows, "Model", *COLUMNS, "Our first token, ms", "The peer's")


def latency() -> str:
    rows = (
        [model_label(row["model"])]
        + [f"{1e3 * row[key]:,.0f} ms" for key in ("cold_s", "follow_up_s")]
        + [f"{row['follow_up_s'] / row['cold_s']:.1%}"]
        for row in stored("latency")["models"]
    )
    return table(rows, "Model", "First turn", "Follow-up", "Share")


def formats() -> str:
    rows = []
    for file in stored("quality")["files"]:
        about = file["model"], file["format"], file["maker"], f"{file['bytes'] / 1e6:.0f}"
        rows.append([*about, *(f"{kl:.3f}" for kl in file["kl"].values())])
    return table(rows, "Model", "Format", "Made by", "MB", "KL: prose", "Code", "Chat")


def training() -> str:
    rows = (
        [it.model, it.ours.rank or "", it.ours.batch, *it.columns()]
        for it in matchups(RUNS, "train")
    )
    return table(rows, "Model", "LoRA rank", "Batch", *COLUMNS)


TABLES: dict[str, Callable[[], str]] = {
    "decode": lambda: decoding(LLAMAS),
    "long-context": lambda: ratios("decode", ["long-context"]),
    "prefill": lambda: prefill(LLAMAS),
    "families-decode": lambda: decoding(FAMILIES),
    "families-prefill": lambda: prefill(FAMILIES),
    "batch": lambda: ratios("batch"),
    "embeddings": embeddings,
    "start": start,
    "scaling": scaling,
    "ports": ports,
    "replies": replies,
    "serving": serving,
    "latency": latency,
    "formats": formats,
    "training": training,
    "port-verdicts": lambda: tables.table(*tables.port_verdicts(load("ports")), markdown=True),
}


def ports_report() -> str:
    results = load("ports")
    commands = (f"- {name}: `{about['command']}`" for name, about in results.ports.items())
    rerun = f"```sh\nharness bench {shlex.join(results.command)}\n```"
    return "\n\n".join([tables.render(results, "markdown"), rerun, "\n".join(commands)])


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    rows = headlines()
    figure = Figure(figsize=(8.5, 0.27 * len(rows) + 0.8), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    ratios = [each.ratio for _, each in rows]
    bars = axes.barh(places, ratios, color=["#1f66b0" if it >= 1 else "#e07b18" for it in ratios])
    texts = [f"{each.ratio:.2f}x {peer_name(each.peer)}" for _, each in rows]
    axes.bar_label(bars, texts, padding=4, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(places, [f"{work}: {each.model}" for work, each in rows])
    axes.set(xlim=(0, max(ratios) * 1.55), xticks=[1], xticklabels=["the fastest peer"])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Our speed over the fastest peer's, on two CPU cores")
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110, metadata={"Description": chart_text()})


def load(name: str) -> Results:
    return Results.load(FOLDER / f"{name}.json")


def speed(cell: Cell) -> float:
    return cell.tokens_per_s or 0


def matchups_in(file: str) -> Iterator[Matchup]:
    results = load(file)
    timed = [cell for cell in results.cells if cell.samples]
    for ours in (cell for cell in timed if cell.backend in OURS):
        row = [
            cell
            for cell in timed
            if (cell.model, cell.description, cell.precision)
            == (ours.model, ours.description, ours.precision)
            and cell is not ours
        ]
        if peers := [cell for cell in row if cell.backend not in results.backends]:
            plain = next((cell for cell in row if cell.backend.startswith(ours.backend)), None)
            sizes = (it["weight_bytes"] for it in results.limits if it["model"] == ours.model)
            yield Matchup(ours, max(peers, key=speed), plain, next(sizes, 0))


def matchups(files: Iterable[str], workload: str | None = None) -> list[Matchup]:
    found = (each for file in files for each in matchups_in(file))
    return [each for each in found if workload in (None, each.ours.workload)]


if __name__ == "__main__":
    for path, content in pages():
        with atomic_write(path) as file:
            file.write(content.encode())
    draw(FOLDER / "speed.png")
