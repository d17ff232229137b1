"""``harness run``: llama2.c's ``run``, on any model and backend, for one prompt or many."""

from __future__ import annotations

import json
from typing import Any, BinaryIO

import click

from harness.checkpoint import LIMITS
from harness.cli import options
from harness.cli.options import Command, ModelOptions, heading
from harness.cli.output import as_record, print_pieces, remark, remark_on_ending
from harness.constraints import is_constrained
from harness.engine.request import prompt_ids
from harness.errors import HarnessError
from harness.model import BATCH_SIZE, Model
from harness.sources.resolve import demo_folder
from harness.tokenizer.base import is_chat_model


@click.command("run", cls=Command)
@click.argument("name", metavar="[MODEL]", required=False)
@heading("Prompt")
@options.prompt
@options.sampling_options
@heading("Output")
@options.as_json
@click.option(
    "-n",
    "--steps",
    type=int,
    help="The total length in tokens, including the prompt, as in llama2.c. 0 means the whole "
    "context.",
)
@click.option(
    "--slide", is_flag=True, help="When the context is full, keep its latest half and continue."
)
@heading("Many texts at once")
@click.option(
    "--samples",
    type=click.IntRange(min=1),
    metavar="N",
    help="Generate N texts from the same prompt.",
)
@click.option(
    "--prompts",
    "rows",
    type=click.File("rb"),
    metavar="FILE",
    help="Answer each record of a JSON, CSV, TSV or Parquet file, or of standard input with -.",
)
@click.option(
    "--out",
    metavar="FILE",
    help="Write the rows with their answers to a .csv, .tsv, .jsonl or .parquet file. If the "
    "job is interrupted, the same command resumes it.",
)
@options.force
@options.choices
@click.option("--no-choices", is_flag=True, help="Let a tuned classifier generate freely.")
@options.columns
@options.encoding
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=BATCH_SIZE,
    metavar="N",
    help=f"Texts in progress at once, for --samples and --prompts. [default: {BATCH_SIZE}]",
)
@heading("Chat")
@click.option(
    "-m",
    "--mode",
    type=click.Choice(["generate", "chat"]),
    help="`generate` continues the prompt as raw text, and `chat` makes it the user's message.",
)
@click.option(
    "-y", "--system", help="The system prompt, with escapes as in -i. It implies -m chat."
)
@options.template
@options.variables
@options.model_options
@heading("Model")
@click.option(
    "-pc",
    "--print-config",
    type=bool,
    default=False,
    metavar="0|1",
    help="With 1, print the model's shape, backend and thread count to stderr.",
)
def command(
    name: str | None,
    prompt: str | None,
    steps: int | None,
    samples: int | None,
    rows: BinaryIO | None,
    out: str | None,
    force: bool,
    choices: tuple[str, ...] | None,
    no_choices: bool,
    mode: str | None,
    system: str | None,
    chosen: ModelOptions,
    as_json: bool,
    **values: Any,
) -> None:
    """Continue a prompt, or answer a file of prompts.

    \b
    Example:
      harness run stories15M -t 0.8 -i "One day, Lily met a dragon"
      harness run smollm2-135m --prompts rows.csv -y "Is it spam?" --choices yes,no --out spam.csv

    MODEL is a file, a folder, a name from `harness models` or a Hugging Face id. Without one, a
    tiny bundled model runs.
    """
    settings = options.sampling_settings(values)
    templating = {key: values[key] for key in ("template", "variables")}
    reading = {key: values[key] for key in ("input_column", "output_column", "encoding")}
    chatting = mode == "chat" or system is not None
    if rows and (prompt is not None or samples or steps is not None):
        raise click.UsageError("--prompts cannot go with -i, -f, -n or --samples.")
    if not rows and list(reading.values()) != [None, None, "utf-8"]:
        raise click.UsageError("--input-column, --output-column and --encoding are for --prompts.")
    if not rows and (out is not None or choices or no_choices):
        raise click.UsageError("--out, --choices and --no-choices are for --prompts.")
    if choices and no_choices:
        raise click.UsageError("Give --choices or --no-choices, not both.")
    if force and out is None:
        raise click.UsageError("--force is for --out.")
    if mode == "generate" and system is not None:
        raise click.UsageError("-y is for -m chat.")
    if any(it is not None for it in templating.values()) and not (chatting or rows):
        raise click.UsageError("--template and --variable are for -m chat and --prompts.")
    if chatting and samples and prompt is None:
        raise click.UsageError("--samples in a chat needs a message: give -i or -f.")
    if "logprobs" in settings and not (as_json or rows):
        raise click.UsageError("--logprobs are shown by --json. Add it.")
    if rows and out is not None:
        from harness.cli.batch import check_out

        check_out(rows, out, force)

    if name is None:
        remark(
            "No MODEL, so this is the bundled demo of 0.5M parameters. For a real one, try "
            "`harness run stories15M` or `harness chat smollm2-135m`; `harness models` lists more."
        )
    with chosen.open(chosen.files(demo_folder() if name is None else name), settings) as model:
        ids = [] if chatting or rows else _plain_prompt(prompt or "", model, steps)
        if steps is not None:
            # Each position gives the token after it. In a chat, -n limits each reply.
            by_steps = steps + 1 - max(1, len(ids)) if steps > 0 else None
            limits = [
                limit for limit in (by_steps, settings.get("max_tokens")) if limit is not None
            ]
            settings["max_tokens"] = min(limits, default=None)
        echo = model.tokenizer.decode(ids) if prompt else ""
        if is_constrained(settings) and not as_json:
            echo = ""  # What is printed must match the constraint.

        if values["print_config"]:
            _describe(model)
        batching = settings | templating | {"batch_size": values["batch_size"]}
        if rows:
            from harness.cli.batch import run_prompts

            chat = None if mode is None else mode == "chat"
            batching |= reading | {"choices": () if no_choices else choices}
            run_prompts(model, rows, out, force, system=system, chat=chat, **batching)
        elif samples:
            from harness.cli.batch import run_samples

            turns = [("system", system), ("user", prompt)]
            messages = [{"role": role, "content": it} for role, it in turns if it is not None]
            row: dict[str, Any] = {"messages": messages} if chatting else {"prompt": ids}
            run_samples(model, row, samples, echo, as_json, **batching)
        elif chatting:
            from harness.cli.chat import converse

            converse(model, prompt, system, as_json, settings, **templating)
        else:
            _run_one(model, ids, echo, as_json, settings)


def _plain_prompt(text: str, model: Model, steps: int | None) -> list[int]:
    ids = prompt_ids(text, model.tokenizer, model.config)
    if steps is not None and 0 < steps < len(ids):
        remark(f"The prompt's {len(ids):,} tokens use up -n {steps}. Raise it or use --max-tokens.")
        ids = ids[: steps + 1]
    markers = ("[INST]", *model.tokenizer.control_tokens)
    if text and is_chat_model(model.tokenizer) and not any(marker in text for marker in markers):
        remark("This is a chat model, and `run` only continues text. Try `harness chat`.")
    return ids


def _run_one(
    model: Model, ids: list[int], echo: str, as_json: bool, settings: dict[str, Any]
) -> None:
    stream = model.generate(ids, **settings)
    if as_json:
        for _ in stream:
            pass
        click.echo(json.dumps({"prompt": echo} | as_record(stream)))
    else:
        print_pieces([echo])
        try:
            print_pieces(stream)
        except HarnessError:
            print_pieces(["\n"])  # The error gets a line of its own.
            raise
        print_pieces(["\n"])
    remark_on_ending(model, stream.finish_reason == "context", stream.tokens_per_s)


def _describe(model: Model) -> None:
    shape = ", ".join(f"{field} {getattr(model.config, field)}" for field in LIMITS)
    remark(f"config: {shape}")
    remark(
        f"parameters: {model.config.n_parameters:,}; "
        f"backend: {model.backend}; threads: {model.threads}"
    )
