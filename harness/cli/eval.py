"""``harness eval``."""

from __future__ import annotations

import json
import math
import sys
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import click

from harness import plugins
from harness.cli import options
from harness.cli.output import remark, remark_on_default
from harness.cli.progress import progress_bar
from harness.contracts import CacheType
from harness.errors import UsageError
from harness.generation.scoring import Score, score_window
from harness.sources.model_files import ModelFiles
from harness.training.data.settings import DOCUMENT_KINDS, DataSettings
from harness.training.scored_text import ScoredText

DEFAULT_CONTEXT = 1024


@click.command("eval")
@click.argument("name", metavar="MODEL")
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.backend
@click.option(
    "--against",
    metavar="BACKEND",
    help="Compare with this backend, as the reference (float32 cache).",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1, sys.maxsize),
    metavar="N",
    help="Read only the text's first N tokens. [default: all]",
)
@click.option(
    "--context",
    type=click.IntRange(min=2),
    metavar="N",
    help=f"Tokens in a window. [default: {DEFAULT_CONTEXT}, or the model's context if less]",
)
@click.option(
    "--documents",
    type=click.Choice(DOCUMENT_KINDS),
    help="Divide the text as `harness train` does. [default: as a run did, or else not at all]",
)
@click.option("--encoding", default="utf-8", show_default=True, help="The text's encoding.")
@options.tokenizer
@options.threads
@options.cache
@options.as_json
def command(
    name: str,
    text_file: Path,
    backend: str | None,
    against: str | None,
    max_tokens: int | None,
    context: int | None,
    documents: str | None,
    encoding: str,
    tokenizer: str | None,
    threads: int | None,
    cache: CacheType,
    as_json: bool,
) -> None:
    """Measure perplexity on a text or on chats, and how far one backend strays from another.

    \b
    Example:
      harness eval smollm2-135m book.txt --backend quant_int8 --against c_ref
    """
    names = [backend] if against is None else [backend, against]
    for each in names:  # a mistyped one is refused before any download
        plugins.installed().backend(each)
    files = ModelFiles(name, tokenizer)
    backends = [plugins.installed().backend_for(files.checkpoint, each) for each in names]
    remark_on_default(backends[0].name, backend)
    hows = [plugins.options_for(backends[0], threads, cache)]
    hows += [plugins.options_for(reference, threads) for reference in backends[1:]]
    context = context or min(DEFAULT_CONTEXT, max(2, files.config.seq_len))
    if context > files.config.seq_len:
        raise UsageError(
            f"--context is {context:,}, but the model holds {files.config.seq_len:,}. Lower it."
        )
    asked = DataSettings(documents=documents, encoding=encoding)
    text = ScoredText(text_file, asked, files, context)
    remaining = text.windows(max_tokens)
    if (first := next(remaining, None)) is None:
        raise UsageError(f"{text_file} gives no token to predict. Give more text.")

    score = Score()
    with ExitStack() as stack:
        update = stack.enter_context(progress_bar(text_file.name, "tokens"))
        engine, *others = [
            stack.enter_context(plugins.open_engine(each, files.checkpoint, how))
            for each, how in zip(backends, hows, strict=True)
        ]
        for window in chain([first], remaining):
            for _ in score_window(score, window, engine, others[0] if others else None):
                update(score.tokens, min(filter(None, [text.estimate, max_tokens]), default=None))
    for note in text.notes():
        remark(note)

    result = {"backend": backends[0].name, "context": context, "tokens": score.tokens}
    result |= _fit(score.loss / score.tokens)
    if against is not None:
        result["against"] = {
            "backend": against,
            **_fit(score.reference_loss / score.tokens),
            "mean_kl": score.kl / score.tokens,
            "top1_agreement": score.agreements / score.tokens,
        }
    click.echo(json.dumps(result) if as_json else _describe(result))


def _fit(loss: float) -> dict[str, Any]:
    """JSON has no infinity, so a perplexity past the largest float is None."""
    fits = loss < math.log(sys.float_info.max)
    return {"loss": loss, "perplexity": math.exp(loss) if fits else None}


def _describe(result: dict[str, Any]) -> str:
    def perplexity(fit: dict[str, Any]) -> str:
        return f"perplexity on {fit['backend']}: {fit['perplexity'] or math.inf:.6g}"

    lines = [
        f"tokens predicted: {result['tokens']:,}, in windows of {result['context']:,}",
        perplexity(result),
    ]
    if against := result.get("against"):
        lines += [
            perplexity(against),
            f"mean KL divergence: {against['mean_kl']:.3g}",
            f"top-1 agreement: {against['top1_agreement']:.2%}",
        ]
    return "\n".join(lines)
