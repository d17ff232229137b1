"""Asks a server for a greedy reply, and recovers the token ids from whatever it offers."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from harness.endpoint.client import Client, Refused
from harness.endpoint.probes import Probe
from harness.errors import UsageError
from harness.tokenizer.base import BYTE_PIECES, Tokenizer

ALTERNATIVES = 5  # the most that OpenAI's completions route gives

# Greedy decoding, whatever the server's defaults are: first in OpenAI's fields, then in those of
# llama-server and vLLM, which a strict server refuses.
GREEDY = {"temperature": 0, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
EXTENSIONS = {"repeat_penalty": 1, "repetition_penalty": 1, "dry_multiplier": 0}
EXTENSIONS |= {"xtc_probability": 0, "mirostat": 0, "dynatemp_range": 0, "typical_p": 1}


@dataclass(frozen=True)
class Reply:
    probe: Probe
    text: str
    tokens: list[int]  # as far as they are known; a stop token is among them if it was listed
    logprobs: list[dict[int, float]]  # by id, for each token; empty if they are not offered
    is_whole: bool  # ``tokens`` are all of the reply's
    is_retokenized: bool  # ``tokens`` come from the text, so the server's may differ
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None


class _Token(Struct):
    token: str = ""
    logprob: float | None = None
    id: int | None = None
    bytes: list[Annotated[int, Meta(ge=0, le=255)]] | None = None
    top_logprobs: list[_Token] | None = None


class _Logprobs(Struct):
    content: list[_Token] | None = None  # the chat route's form, which llama-server uses on both
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> list[_Token]:
        if self.content:
            return self.content
        tokens = self.tokens or []
        rows = zip(
            tokens,
            self.token_logprobs or [],
            self.top_logprobs or [None] * len(tokens),
            strict=False,
        )
        return [
            _Token(token, logprob, top_logprobs=[_Token(*pair) for pair in (top or {}).items()])
            for token, logprob, top in rows
        ]


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    text: str | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None


class Server:
    """One of a server's models, seen through the tokenizer that it should have."""

    def __init__(self, client: Client, name: str, tokenizer: Tokenizer) -> None:
        self.client, self.name, self._tokenizer = client, name, tokenizer
        # Byte tokens go first, so that an ordinary token with the same text takes precedence.
        tokens, byte_pieces = range(tokenizer.vocab_size), set(BYTE_PIECES)
        ordered = sorted(tokens, key=lambda token: tokenizer.piece(token) not in byte_pieces)
        self._ids = {self._spelling(token): token for token in ordered}
        self._ids.pop(b"", None)

    def reply(self, probe: Probe) -> Reply:
        """A request that is refused is repeated without its optional fields."""
        body: dict[str, Any] = {"model": self.name, "max_tokens": probe.max_tokens, **GREEDY}
        if probe.is_chat:
            route, body["messages"] = "chat/completions", probe.prompt
            logprobs = {"logprobs": True, "top_logprobs": ALTERNATIVES}
        else:
            route, body["prompt"] = "completions", probe.prompt
            logprobs = {"logprobs": ALTERNATIVES}
        url = f"{self.client.base}/{route}"
        for optional in (logprobs | EXTENSIONS, logprobs, EXTENSIONS):
            with suppress(Refused):
                return self._read(probe, url, self.client.ask(url, body | optional))
        return self._read(probe, url, self.client.ask(url, body))

    def prompt_ids(self, probe: Probe) -> list[int] | None:
        """Return the server's ids for a prompt, if it has llama-server's routes for that."""
        root, text = self.client.root, probe.prompt
        with suppress(Refused, UsageError, msgspec.ValidationError, LookupError, TypeError):
            if probe.is_chat:
                body: object = {"model": self.name, "messages": probe.prompt}
                text = self.client.ask(f"{root}/apply-template", body)["prompt"]
            body = {"model": self.name, "content": text, "add_special": True}
            return msgspec.convert(self.client.ask(f"{root}/tokenize", body)["tokens"], list[int])
        return None

    def _read(self, probe: Probe, url: str, json: Any) -> Reply:
        try:
            response = msgspec.convert(json, _Response)
        except msgspec.ValidationError as error:
            reason = self.client.quoted(str(error))
            raise UsageError(
                f"{url} answers with JSON that is no completion ({reason}). "
                "Check that the URL is that of an OpenAI-compatible API."
            ) from None
        choice, usage = response.choices[0], response.usage or _Usage()
        message = choice.message or _Message(choice.text)
        text, count = message.content or "", usage.completion_tokens or None
        entries = choice.logprobs.entries() if choice.logprobs else []
        tokens = list(takewhile(lambda token: token >= 0, map(self._id, entries)))
        is_whole, is_retokenized = len(tokens) == len(entries), False
        if message.reasoning_content or message.reasoning:
            # The text lacks the reasoning's tags, so only a full list of tokens is of use.
            if not entries or len(entries) < (count or 0) - 1:
                tokens, is_whole = [], False
        elif not (tokens and self._spells(tokens, text)):
            known = text.partition("\ufffd")[0]
            tokens = self._tokenizer.encode_parts([known], continues=True)
            entries, is_whole, is_retokenized = [], known == text, True
        if len(tokens) > probe.max_tokens:
            tokens, is_whole = tokens[: probe.max_tokens], False
        logprobs = self._logprobs(entries[: len(tokens)])
        return Reply(
            probe,
            text,
            tokens,
            logprobs,
            is_whole,
            is_retokenized,
            choice.finish_reason,
            usage.prompt_tokens or None,  # Servers that do not count send 0.
            count,
        )

    def _spells(self, tokens: list[int], text: str) -> bool:
        """True if the tokens begin the text. Some servers list tokens without their spaces."""
        stops = self._tokenizer.stop_ids
        spelt = self._tokenizer.decode(takewhile(lambda token: token not in stops, tokens))
        return text.strip().startswith(spelt.partition("\ufffd")[0].strip())

    def _logprobs(self, entries: list[_Token]) -> list[dict[int, float]]:
        # llama-server lists an accepted draft token with no alternatives and a made-up value.
        has_alternatives = any(entry.top_logprobs for entry in entries)
        rows = []
        for entry in entries:
            row: dict[int, float] = {}
            for each in (entry.top_logprobs or []) if has_alternatives else [entry]:
                # -9999 is OpenAI's stand-in for minus infinity.
                if (
                    (token := self._id(each)) >= 0
                    and each.logprob is not None
                    and each.logprob > -9999
                ):
                    row.setdefault(token, each.logprob)
            rows.append(row)
        # Values that were taken after greedy sampling are all 0, and say nothing.
        return rows if any(any(row.values()) for row in rows) else []

    def _id(self, entry: _Token) -> int:
        """Return the token's id, or -1 if the entry is not one token of the vocabulary."""
        data = entry.token.encode(errors="replace") if entry.bytes is None else bytes(entry.bytes)
        if entry.bytes is None and re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", entry.token):
            data = bytes.fromhex(entry.token.removeprefix("bytes:").replace("\\x", ""))
        if entry.id is None or not 0 <= entry.id < self._tokenizer.vocab_size:
            return -1 if "\ufffd".encode() in data else self._ids.get(data, -1)
        # llama-server joins the tokens of one character into an entry with the last one's id.
        is_special = not data and entry.id in self._tokenizer.added
        return entry.id if is_special or data == self._spelling(entry.id) else -1

    def _spelling(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) or self._tokenizer.piece(token).encode()
