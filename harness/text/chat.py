"""A conversation as the token ids of a prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import UsageError
from harness.text.description import Spacing
from harness.text.long_texts import refuse_if_far_over
from harness.text.tokenizer import Tokenizer, any_of, split_at

Message = Mapping[str, str]  # a role and its content

ROLES = ("system", "user", "assistant")
MAX_TEMPLATE_LENGTH = 1 << 18  # characters; long published templates have under 20,000
MAX_CHAT_LENGTH = 1 << 24  # characters; several times what the longest context holds
MAX_SPECIAL_LENGTH = 256  # characters; _Disguise's pattern grows with the square of it

CHATML = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

LLAMA2 = """\
{% set system = messages[0].content if messages[0].role == 'system' else none %}
{% for message in (messages if system is none else messages[1:]) %}
  {% if message.role != ('assistant' if loop.index0 % 2 else 'user') %}
    {{- raise_exception('After any system message, user and assistant must take turns') }}
  {% elif message.role == 'assistant' %}
    {{- ' ' + message.content.strip() + ' ' + eos_token -}}
  {% else %}
    {% set head = '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if loop.first and system else '' %}
    {{- bos_token + '[INST] ' + (head + message.content).strip() + ' [/INST]' -}}
  {% endif %}
{% endfor %}"""

BUILT_IN = {"chatml": CHATML, "llama2": LLAMA2}

_STAND_INS = range(0xF0000, 0x110000)  # Unicode's private-use planes


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer shows that its model was tuned for chat."""
    return tokenizer.chat_template is not None or "<|im_start|>" in tokenizer.markers


def chat_ids(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    template: str | None = None,
    context: int | None = None,
) -> list[int]:
    """The prompt that asks for the assistant's next message.

    ``template`` is "chatml", "llama2" or a file's path, in place of the model's own.
    """
    return ChatTemplate(tokenizer, template).ids(messages, context)


class ChatTemplate:
    """One template, chosen and read once, for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, choice: str | None = None) -> None:
        if choice is None and tokenizer.chat_template is not None:
            self._name, self._source = "The model's chat template", tokenizer.chat_template
        else:
            if choice is None:
                choice = "chatml" if is_chat_model(tokenizer) else "llama2"
            self._name = f"The chat template {choice}"
            self._source = BUILT_IN.get(choice) or _read(Path(choice))
        if len(self._source) > MAX_TEMPLATE_LENGTH:
            raise UsageError(
                f"{self._name} is over {MAX_TEMPLATE_LENGTH:,} characters long. Choose another."
            )
        self._tokenizer = tokenizer
        self._specials = {text: token for text, token in tokenizer.special_tokens.items() if text}
        if len(longest := max(self._specials, key=len, default="")) > MAX_SPECIAL_LENGTH:
            raise UsageError(
                f"The special token {longest[:40]!r}... is over {MAX_SPECIAL_LENGTH} characters "
                "long, too long for a chat. Check that the tokenizer is the model's own."
            )
        # As in transformers, a template writes its own BOS. GGUF leaves that to the model's rule.
        self._bos = tokenizer.bos_id if tokenizer.description.settings.chat_adds_bos else None
        if choice == "chatml" and tokenizer.adds_bos:
            self._source = "{{ bos_token }}" + self._source

    def saved_with_tokenizer(self) -> Tokenizer:
        """The tokenizer with this template as its own, so that its files hold it."""
        if self._source == self._tokenizer.chat_template:
            return self._tokenizer
        settings = self._tokenizer.description.settings
        if settings.stops_at_bos and settings.spacing in ("first", "llama2.c"):
            # As llama.cpp will prompt it. Without markers, the two rules give the same ids.
            spacing: Spacing = "llama.cpp" if self._tokenizer.markers else "llama2.c"
            settings = replace(settings, spacing=spacing)
        return self._tokenizer.with_settings(settings.with_template(self._source))

    def ids(self, messages: Sequence[Message], context: int | None = None) -> list[int]:
        """Special tokens come from the template's own text alone, never from a message.

        A chat that is far too long for the ``context`` is refused before it is all encoded.
        """
        from harness.text.chat_sandbox import render

        _check(messages)
        tokenizer, settings = self._tokenizer, self._tokenizer.description.settings
        if context:
            asked = (it["content"] for it in messages if it["role"] != "assistant")
            refuse_if_far_over(tokenizer, " ".join(asked), context)
        disguise = _Disguise(self._specials, [self._source, *(m["content"] for m in messages)])
        ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        variables = {
            "messages": [
                {"role": message["role"], "content": disguise.put_on(message["content"])}
                for message in messages
            ],
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **({} if settings.first_rules else settings.named),
            **{name: "" if end is None else tokenizer.piece(end) for name, end in ends.items()},
        }
        text = render(self._name, self._source, variables)
        if context:
            refuse_if_far_over(tokenizer, text, context)
        parts = split_at(text, re.compile(f"({any_of(self._specials)})"), self._specials)
        ids = tokenizer.encode_parts(
            it if isinstance(it, int) else disguise.take_off(it) for it in parts
        )
        if not ids:
            raise UsageError(f"{self._name} gave no text for these messages. Choose another.")
        return ids if self._bos is None or ids[0] == self._bos else [self._bos, *ids]


class _Disguise:
    """Carries a special token's spelling through a template as plain text.

    Its first character travels as a stand-in that none of ``texts`` holds. All else is left alone,
    so the template can still trim, search and join the messages.
    """

    def __init__(self, specials: Iterable[str], texts: Iterable[str]) -> None:
        specials = list(specials)
        taken = set().union(*texts)
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        firsts = {special[0] for special in specials}
        self._stand_ins = dict(zip(firsts, free, strict=False))
        if len(self._stand_ins) < len(firsts):
            raise UsageError("The messages hold every private-use character. Leave some out.")
        self._originals = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}
        # A message may also end with part of a spelling, which the text after it could complete.
        starts = {special[:size] for special in specials for size in range(1, len(special))}
        self._pattern = re.compile(rf"(?={any_of(specials)}|(?:{any_of(starts)})\s*\Z)(?s:.)")

    def put_on(self, text: str) -> str:
        return self._pattern.sub(lambda first: self._stand_ins[first[0]], text)

    def take_off(self, text: str) -> str:
        return text.translate(self._originals)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_TEMPLATE_LENGTH + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the chat template {str(path)[:200]}: {error.strerror}. "
            f"Give {', '.join(BUILT_IN)} or the path of a Jinja file."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"The chat template {path} is not UTF-8 text. Save it as UTF-8.") from None


def _check(messages: object) -> None:
    example = '{"role": "user", "content": "Hi"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError(f"A chat needs a list of one or more messages, such as [{example}].")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise UsageError(f"Message {number} needs a role and a content, as in {example}.")
        if message["role"] not in ROLES:
            raise UsageError(
                f"Message {number} has the role {message['role']!r:.40}. "
                f"Use one of {', '.join(ROLES)}."
            )
        if not isinstance(message["content"], str):
            kind = type(message["content"]).__name__
            raise UsageError(f"The content of message {number} is of type {kind}. Give a string.")
    if sum(len(message["content"]) for message in messages) > MAX_CHAT_LENGTH:
        raise UsageError(f"The messages hold over {MAX_CHAT_LENGTH:,} characters. Shorten them.")
