"""``harness eval``: print what ``harness.evaluate`` measures."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import format_table, progress_bar, remark, remark_on_default
from harness.system.terminal import for_terminal
from harness.training.evaluation import DEFAULT_CONTEXT, evaluate
from harness.training.settings import DOCUMENT_KINDS

MISSES_SHOWN = CONFUSIONS_SHOWN = 10
LABEL_WIDTH = 60
RATES = ("precision", "recall", "f1")


@click.command("eval", cls=Command)
@click.argument("name", metavar="MODEL")
@click.argument(
    "text_file", metavar="DATA", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@heading("Model")
@options.backend
@heading("Comparing")
@click.option(
    "--against",
    metavar="BACKEND_OR_MODEL",
    help="Compare with this backend or model, which serves as the reference.",
)
@click.option(
    "--generate", is_flag=True, help="Also answer each conversation, and count exact matches."
)
@options.choices
@heading("Model")
@options.adapter
@heading("Data")
@options.columns
@options.system
@click.option(
    "--max-tokens",
    type=click.IntRange(1, sys.maxsize),
    metavar="N",
    help="Read only the text's first N tokens. [default: all]",
)
@click.option(
    "--context",
    "--ctx",
    type=click.IntRange(min=2),
    metavar="N",
    help=f"Score the text in windows of N tokens. "
    f"[default: {DEFAULT_CONTEXT}, or the model's context if less]",
)
@click.option(
    "--documents",
    type=click.Choice(DOCUMENT_KINDS),
    help="Divide plain text into documents, as `harness train` does. [default: as in training "
    "if MODEL is a run, and otherwise not divided]",
)
@options.template
@options.encoding
@heading("Model")
@options.tokenizer
@options.threads
@options.cache
@heading("Comparing")
@options.as_json
def command(name: str, text_file: Path, as_json: bool, **keywords: Any) -> None:
    """Measure loss or a classifier's accuracy, alone or beside another model or backend.

    \b
    Examples:
      harness eval runs/tuned test.jsonl --generate --against smollm2-135m
      harness eval smollm2-135m reviews.jsonl --choices positive,negative
      harness eval smollm2-135m book.txt --backend quant_int8 --against c_ref

    DATA is a file of plain text, or of records in any format that `harness train` reads.
    """
    with progress_bar(text_file.name, "") as update:
        result = evaluate(name, text_file, **keywords, progress=update)
    remark_on_default(result["backend"], keywords["backend"])
    for note in result.pop("notes"):
        remark(note)
    click.echo(json.dumps(result) if as_json else for_terminal("\n".join(_lines(name, result))))


def _lines(name: str, result: dict[str, Any]) -> Iterator[str]:
    against = result.get("against")
    if against and "model" in against:
        labelled = [(f"of {name}", result), (f"of {against['model']}", against)]
    else:
        labelled = [(f"on {side['backend']}", side) for side in (result, against) if side]
    yield f"tokens predicted: {result['tokens']:,}, in windows of {result['context']:,}"
    for label, side in labelled:
        yield f"bits per byte {label}: {side['bits_per_byte']:.4f}"
    if all("loss" in side for _, side in labelled):
        for label, side in labelled:
            yield f"loss {label}: {side['loss']:.4f}"
        for label, side in labelled:
            yield f"perplexity {label}: {side['perplexity'] or math.inf:.6g}"
    if against and "mean_kl" in against:
        yield f"mean KL divergence: {against['mean_kl']:.3g}"
        yield f"top-1 agreement: {against['top1_agreement']:.2%}"
    if "classification" in result:
        yield from _classification(result["classification"])
        for label, side in labelled:
            report = side["classification"]
            yield (
                f"accuracy {label}: {report['accuracy']:.2%}, {report['correct']:,} of "
                f"{report['examples']:,}; macro F1: {report['macro_f1']:.2%}"
            )
    if "misses" not in result:
        return
    for label, side in labelled:
        yield f"exact match {label}: {side['matches']:,} of {side['examples']:,}"
    for miss in result["misses"][:MISSES_SHOWN]:
        yield f"\nMissed {miss['place']}: {miss['prompt_text']!r:.200}"
        yield f"  expected: {miss['expected']!r:.300}"
        yield f"  got:      {miss['error'] or miss['got']!r:.300}"
    if len(result["misses"]) > MISSES_SHOWN:
        yield "\n--json lists every miss."


def _classification(report: dict[str, Any]) -> Iterator[str]:
    """The weakest labels come last, so that they stay on the screen however many there are."""
    used = {label: it for label, it in report["labels"].items() if it["f1"] is not None}
    yield _table(
        ["label", "precision", "recall", "F1", "rows"],
        [
            [_short(label), *(_percent(it[key]) for key in RATES), f"{it['support']:,}"]
            for label, it in sorted(used.items(), key=lambda item: -item[1]["f1"])
        ],
    )
    if confusions := report["confusions"][:CONFUSIONS_SHOWN]:
        rows = [
            [f"{_short(it['expected'])} -> {_short(it['got'])}", f"{it['count']:,}"]
            for it in confusions
        ]
        yield _table(["commonest confusions (expected -> got)", "rows"], rows)
    if bins := report["calibration"]["bins"]:
        yield _table(
            ["probability of the answer", "mean", "accuracy", "rows"],
            [
                [
                    f"{it['above']:.0%} to {it['up_to']:.0%}",
                    _percent(it["probability"]),
                    _percent(it["accuracy"]),
                    f"{it['count']:,}",
                ]
                for it in bins
            ],
        )
    yield f"\nexpected calibration error: {_percent(report['calibration']['expected_error'])}"


def _table(headers: list[str], rows: list[list[str]]) -> str:
    return "\n" + format_table(rows, headers, colalign=["left", *["right"] * (len(headers) - 1)])


def _short(label: str) -> str:
    """An expected reply that is no label may be of any length."""
    line = " ".join(label.split())
    return line if len(line) <= LABEL_WIDTH else f"{line[: LABEL_WIDTH - 3]}..."


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
