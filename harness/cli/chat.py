"""``harness chat``: a conversation, at a terminal or through pipes."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import click

from harness.chat.messages import MAX_CHAT_LENGTH
from harness.chat.template import ChatTemplate
from harness.cli import options
from harness.cli.options import Command, ModelOptions, heading
from harness.cli.output import as_record, print_pieces, remark
from harness.engine.conversation import Conversation
from harness.engine.stream import TextStream
from harness.errors import HarnessError, UsageError
from harness.model import Model
from harness.system.terminal import END_OF_INPUT, for_terminal
from harness.tokenizer.base import is_chat_model

PROMPT = "> "


@click.command("chat", cls=Command)
@click.argument("name", metavar="MODEL")
@heading("Messages")
@options.prompt
@click.option("-y", "--system", help="The system prompt, with escapes as in -i.")
@options.template
@options.variables
@options.sampling_options
@heading("Output")
@options.as_json
@options.model_options
def command(
    name: str, prompt: str | None, chosen: ModelOptions, as_json: bool, **values: Any
) -> None:
    """Chat with a model.

    \b
    Example:
      harness chat smollm2-135m -y "Answer briefly."

    At a terminal, Ctrl-C ends a reply and Ctrl-D leaves the chat. If input or output is
    redirected, the command answers the one message of -i or -f and exits. Without those flags, it
    takes each line of standard input as a message.
    """
    settings = options.sampling_settings(values)
    system, template, variables = values["system"], values["template"], values["variables"]
    with chosen.open(chosen.files(name), settings) as model:
        converse(model, prompt, system, as_json, settings, template, variables)


def converse(
    model: Model,
    message: str | None,
    system: str | None,
    as_json: bool,
    settings: dict[str, Any],
    template: str | None,
    variables: dict[str, Any] | None,
) -> None:
    """Reply to ``message``, to what is typed, or to each line that is piped in."""
    chosen = ChatTemplate(model.tokenizer, template, variables)
    if template is None and not is_chat_model(model.tokenizer):
        remark("This model has no chat template, and may not be tuned for chat. Using Llama 2's.")
    with model.sequence() as sequence:
        conversation = Conversation(sequence, model.config.seq_len, chosen, system, settings)
        if sys.stdin.isatty() and (message is None or sys.stdout.isatty()):
            conversation.check()
            _interact(conversation, message, as_json)
        else:
            for line in _piped_lines() if message is None else [message]:
                _turn(conversation, line, as_json)


def _interact(conversation: Conversation, message: str | None, as_json: bool) -> None:
    with contextlib.suppress(ImportError):  # Importing it gives input() editing and history.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    if isinstance(sys.stdin, io.TextIOWrapper):  # The tokenizer reports text that is not UTF-8.
        sys.stdin.reconfigure(errors="surrogateescape")
    remark(f"Ctrl-C ends a reply. {END_OF_INPUT} leaves.")
    while True:
        try:
            line, message = message, None
            if line is None:
                line = _typed_line()
            if line.strip():
                with contextlib.suppress(KeyboardInterrupt):  # The turn has ended its own line.
                    _turn(conversation, line, as_json)
                remark("")
        except KeyboardInterrupt:
            remark("")
        except UsageError as error:
            remark(f"Error: {error}")
        except EOFError:
            remark("")
            return


def _typed_line() -> str:
    if sys.stdout.isatty():
        return input(PROMPT)
    click.echo(PROMPT, nl=False, err=True)  # stdout holds the replies alone
    return input()


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while line := sys.stdin.readline(MAX_CHAT_LENGTH + 1):
        if line.strip():
            yield line.removesuffix("\n")


def _turn(conversation: Conversation, message: str, as_json: bool) -> None:
    reply, dropped = conversation.ask(message)
    if dropped:
        turns = "turn" if dropped == 1 else f"{dropped} turns"
        remark(f"The context is nearly full: dropped the oldest {turns}.")
    try:
        print_pieces(("" for _ in reply) if as_json else _answer(reply))
    except KeyboardInterrupt:  # The text so far is the reply.
        reply.close()
        click.echo(_as_json(reply, dropped) if as_json else "")
        raise
    except HarnessError:
        if reply.text and not as_json:
            click.echo()
        raise
    click.echo(_as_json(reply, dropped) if as_json else "")
    if reply.finish_reason == "context":
        remark("The reply stopped because the model's context is full.")


def _answer(reply: TextStream) -> Iterator[str]:
    """Reasoning goes to stderr, dimmed, so that stdout holds the answer alone."""
    is_thinking = False
    for text, reasoning, _ in reply.deltas():
        if reasoning:
            label = "" if is_thinking else "Thinking: "
            click.secho(label + for_terminal(reasoning), nl=False, err=True, dim=True)
            is_thinking = True
        if text and is_thinking:
            remark("\n")
            is_thinking = False
        yield text


def _as_json(reply: TextStream, dropped: int) -> str:
    return json.dumps(as_record(reply) | {"dropped_turns": dropped})
