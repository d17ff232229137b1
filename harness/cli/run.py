"""``harness run``: llama2.c's ``run``, on any model and backend."""

from __future__ import annotations

import json
from typing import BinaryIO

import click

from harness.checkpoint import LIMITS
from harness.cli import options
from harness.cli.output import print_pieces, remark
from harness.generation.continuation import prompt_ids
from harness.generation.settings import Settings
from harness.model import Model
from harness.model_files import ModelFiles


@click.command("run")
@click.argument("name", metavar="MODEL")
@options.prompt
@click.option(
    "-n",
    "--steps",
    type=int,
    help="Length in positions, prompt included, as in llama2.c; 0 means the whole context.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Length in new tokens. [default: {Settings.max_tokens}]",
)
@click.option(
    "-t", "--temperature", default=Settings.temperature, show_default=True, help="0 is greedy."
)
@click.option(
    "-p",
    "--top-p",
    default=Settings.top_p,
    show_default=True,
    help="Sample among the likeliest tokens that hold this much probability; 1 is off.",
)
@click.option("-s", "--seed", type=int, help="Repeat a run. [default: a fresh one]")
@click.option(
    "-m", "--mode", type=click.Choice(["generate"]), expose_value=False, help="As in llama2.c."
)
@options.backend
@options.tokenizer
@options.threads
@click.option(
    "-pc",
    "--print-config",
    type=bool,
    default=False,
    metavar="0|1",
    help="Describe the model on stderr.",
)
@options.as_json
def command(
    name: str,
    prompt: str | None,
    prompt_file: BinaryIO | None,
    no_escape: bool,
    steps: int | None,
    max_tokens: int | None,
    temperature: float,
    top_p: float,
    seed: int | None,
    backend: str | None,
    tokenizer: str | None,
    threads: int | None,
    print_config: bool,
    as_json: bool,
) -> None:
    """Continue a prompt.

    MODEL is a file, a folder, a name from `harness models` or a Hugging Face id.

    \b
    Example:
      harness run stories15M -t 0.8 -i "One day, Lily met a dragon"
    """
    text = options.prompt_text(prompt, prompt_file, no_escape)
    files = ModelFiles(name, tokenizer)
    ids = prompt_ids(text, files.tokenizer, files.config)
    if steps is not None and 0 < steps < len(ids):
        remark(f"The prompt's {len(ids):,} tokens use up -n {steps}. Raise it or use --max-tokens.")
        ids = ids[: steps + 1]
    limit = _new_token_limit(steps, max_tokens, len(ids))

    with Model(files, backend, threads) as model:
        if print_config:
            _describe(model)
        stream = model.generate(
            ids, max_tokens=limit, temperature=temperature, top_p=top_p, seed=seed
        )
        echo = model.tokenizer.decode(ids) if text else ""
        if as_json:
            result = {"prompt": echo, "prompt_tokens": ids, "text": "".join(stream)}
            fields = ("tokens", "finish_reason", "seed", "tokens_per_s")
            click.echo(json.dumps(result | {field: getattr(stream, field) for field in fields}))
        else:
            for part in ([echo], stream, ["\n"]):
                print_pieces(part)
    if stream.finish_reason == "context":
        remark(f"Stopped: the model's context of {model.config.seq_len:,} tokens is full.")
    if stream.tokens_per_s is not None:
        remark(f"achieved tok/s: {stream.tokens_per_s:.1f}")


def _new_token_limit(steps: int | None, max_tokens: int | None, prompt_length: int) -> int | None:
    if steps is None:
        return Settings.max_tokens if max_tokens is None else max_tokens
    if steps <= 0:
        return max_tokens
    by_steps = steps + 1 - prompt_length  # each position gives the token after it
    return by_steps if max_tokens is None else min(by_steps, max_tokens)


def _describe(model: Model) -> None:
    shape = ", ".join(f"{field} {getattr(model.config, field)}" for field in LIMITS)
    remark(f"config: {shape}")
    remark(
        f"parameters: {model.config.n_parameters:,}; "
        f"backend: {model.backend}; threads: {model.threads}"
    )
