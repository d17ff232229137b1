"""``harness serve``."""

from __future__ import annotations

import ipaddress
import os
import secrets
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from harness.cli import options
from harness.cli.options import Command, ModelOptions, heading, model_options
from harness.cli.output import remark
from harness.engine.params import SETTINGS
from harness.errors import UsageError
from harness.model import BATCH_SIZE, PREFIX_MEMORY, Model
from harness.sources.resolve import DEMO, demo_folder
from harness.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from harness.server.pool import ModelPool

MEGABYTE = 10**6
KEY_VARIABLE = "HARNESS_API_KEY"


@click.command("serve", cls=Command)
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@heading("Address and access")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port to listen on. 0 takes any free port. [default: 8000]",
)
@click.option(
    "--api-key",
    metavar="KEY",
    help=f"Require this API key. {KEY_VARIABLE} sets it too. "
    "[default: none on a loopback address, and a new random key on any other]",
)
@click.option(
    "--no-api-key",
    is_flag=True,
    help="Require no key, so that anyone who can reach the address may use it.",
)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A host name, besides localhost, by which clients may reach the server. May be repeated.",
)
@click.option(
    "--allow-origin",
    "origins",
    metavar="URL",
    multiple=True,
    help="A web origin whose pages may call the server (CORS). May be repeated.",
)
@heading("Load")
@click.option(
    "--parallel",
    type=click.IntRange(min=1),
    default=BATCH_SIZE,
    metavar="N",
    help=f"The most replies in one forward pass. [default: {BATCH_SIZE}]",
)
@click.option(
    "--queue",
    type=click.IntRange(min=0),
    default=128,
    metavar="N",
    help="How many more replies may wait for a turn. Past that, a request gets a 429. "
    "[default: 128]",
)
@click.option(
    "--memory",
    type=click.IntRange(min=1),
    metavar="MB",
    help="The memory budget for all weights and KV caches. [default: the size of the largest "
    "model, plus half of the free memory that remains]",
)
@click.option(
    "--prefix-memory",
    type=click.IntRange(min=0),
    default=PREFIX_MEMORY // MEGABYTE,
    metavar="MB",
    help=f"The most memory for each model's prefix cache. [default: {PREFIX_MEMORY // MEGABYTE}]",
)
@heading("Speed")
@click.option("--no-speculate", is_flag=True, help=SETTINGS["speculate"].help)
@heading("Chat")
@options.template
@options.variables
@model_options
def command(
    names: tuple[str, ...],
    host: str,
    port: int,
    api_key: str | None,
    no_api_key: bool,
    hosts: tuple[str, ...],
    origins: tuple[str, ...],
    parallel: int,
    queue: int,
    memory: int | None,
    prefix_memory: int,
    no_speculate: bool,
    template: str | None,
    variables: dict[str, Any] | None,
    chosen: ModelOptions,
) -> None:
    """Serve models over OpenAI's and Anthropic's APIs, with a playground at /.

    \b
    Examples:
      harness serve smollm2-135m
      harness serve smollm2-135m runs/my-lora all-minilm-l6-v2
      harness serve model.gguf --host 0.0.0.0 --api-key KEY

    With several models, a request names the one that it wants. Without a MODEL, it serves the
    bundled demo.
    """
    from harness.server import connection
    from harness.server.app import application
    from harness.server.exchange import Service
    from harness.server.guards import Access
    from harness.server.pool import Limits, ModelPool

    api_key = _given_key(api_key, no_api_key)
    defaults = {"speculate": not no_speculate, "template": template, "variables": variables}
    if len(names) > 1 and (chosen.adapter or chosen.tokenizer or chosen.draft):
        raise click.UsageError(
            "--adapter, --tokenizer and --draft are for one MODEL. To serve an adapter beside "
            "other models, give it as a MODEL."
        )
    limits = Limits(parallel, memory and memory * MEGABYTE, prefix_memory * MEGABYTE)
    with connection.listen(host, port) as listener:
        files = {name: chosen.files(name, task=None) for name in names}
        files = files or {DEMO: chosen.files(demo_folder(), task=None)}
        models = ModelPool(files, chosen.backend, partial(chosen.open, settings=defaults), limits)
        generators = [served for served in models.served if served.task == "generate"]
        for served in generators:
            _try_template(served.tokenizer, template, variables)
        serving = ", ".join(served.name for served in models.served)
        if len(models.served) == 1:
            serving += f" on {_preload(models).backend}"
        address, fragment = connection.address_of(listener), ""
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not (api_key or no_api_key or is_loopback):
            api_key = secrets.token_urlsafe(24)
            fragment = f"#key={api_key}"
            remark(
                f"Other machines can reach this address, so clients need this key: {api_key}\n"
                "--api-key sets one that lasts, and --no-api-key serves anyone."
            )
        access = Access(api_key, (*hosts, host), [origin.rstrip("/") for origin in origins])
        playground = f" The playground is at {address}/{fragment}" if generators else ""
        remark(f"Serving {serving}.{playground}")
        click.echo(f"{address}/v1")
        connection.run(application(Service(models, parallel + queue, defaults), access), listener)


def _try_template(
    tokenizer: Tokenizer, template: str | None, variables: dict[str, Any] | None
) -> None:
    """This also starts the template's sandbox process."""
    from harness.chat.template import ChatTemplate

    chat_template = ChatTemplate(tokenizer, template, variables)
    try:
        chat_template.ids([{"role": "user", "content": "Hi"}])
    except UsageError as error:
        remark(f"Warning: a short chat fails. {error}")


def _preload(models: ModelPool) -> Model:
    model = models.load_now(models.served[0])
    if model.task == "generate" and model.max_context < model.config.seq_len:
        remark(
            f"The memory budget of {models.budget / MEGABYTE:,.0f} MB limits "
            f"a request to {model.max_context:,} tokens. --memory changes it."
        )
    return model


def _given_key(api_key: str | None, no_api_key: bool) -> str | None:
    """An empty key is refused: it is usually a shell variable that was never set."""
    if no_api_key:
        if api_key is not None:
            raise click.UsageError("Give --api-key or --no-api-key, not both.")
        return None
    source = "--api-key"
    if api_key is None:
        source, api_key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE)
    if api_key is not None and not api_key.strip():
        raise UsageError(f"{source} is empty. Give a key, or --no-api-key to serve without one.")
    return api_key and api_key.strip()
