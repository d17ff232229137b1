"""What the JSON files of a Hugging Face folder say about its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import TokenizerError
from harness.files.reading import parse_json, read_text
from harness.text.tokenizer import END_OF_TURN, MAX_TOKENS

# Finds a piece's id, if the vocabulary has that piece.
Lookup = Callable[[str], int | None]

CONFIG, GENERATION, _MODEL = "tokenizer_config.json", "generation_config.json", "config.json"
_MAP, _ADDED, _TEMPLATE = "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
# What belongs to a tokenizer besides its main file.
COMPANIONS = (CONFIG, _MAP, _ADDED, _TEMPLATE, "chat_template.json")
_ROLES = ("bos", "eos")


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """Checked values, with None or nothing wherever the files are silent."""

    names: Mapping[str, list[str | int]]  # pieces and ids for "bos" and "eos", the best first
    add_bos: bool | None = None
    prefix_space: str = "first"  # where transformers' Llama tokenizer puts a space
    tokenizer_class: str | None = None
    chat_template: str | None = None
    added: Mapping[str, int] = field(default_factory=dict)  # appended to a SentencePiece model
    companions: Mapping[str, bytes]  # read now, since the folder may be gone when they are saved
    in_model_folder: bool = True  # whether there is a tokenizer_config.json or a config.json
    any_stated: bool = True

    @classmethod
    def read(cls, folder: Path) -> TokenizerSettings:
        present = (name for name in (*COMPANIONS, GENERATION, _MODEL) if (folder / name).exists())
        texts = {name: read_text(folder / name, TokenizerError) for name in present}
        config, added, generation, model = (
            _File(folder / name, texts.get(name)) for name in (CONFIG, _ADDED, GENERATION, _MODEL)
        )
        # As in transformers, the map counts only in folders from before added_tokens_decoder.
        namers = [config]
        if "added_tokens_decoder" not in config.fields:
            namers.insert(0, _File(folder / _MAP, texts.get(_MAP)))
        names: dict[str, list[str | int]] = {}
        for role in _ROLES:
            pieces = [piece for file in namers if (piece := file.piece(f"{role}_token"))]
            ids = (file.ids(f"{role}_token_id") for file in (generation, model))
            names[role] = [*pieces[:1], *(token for listed in ids for token in listed)]
        spaced = "always" if config.get("legacy", bool) else "first"
        companions = {name: texts[name].encode() for name in COMPANIONS if name in texts}
        return cls(
            names=names,
            add_bos=config.get("add_bos_token", bool),
            prefix_space="never" if config.get("add_prefix_space", bool) is False else spaced,
            tokenizer_class=config.get("tokenizer_class", str),
            chat_template=texts.get(_TEMPLATE) or _template(config),
            added=_added_tokens(added, config),
            companions=companions,
            in_model_folder=bool(config.fields or model.fields),
            any_stated=bool(companions or model.fields or generation.fields),
        )

    def files(self, tokenizer_class: str) -> dict[str, bytes]:
        """The companions, with a tokenizer_config.json that names this class if there is none."""
        config = json.dumps({"tokenizer_class": tokenizer_class}).encode()
        return {CONFIG: config, **self.companions}

    def adds_bos(self, default: bool) -> bool:
        return default if self.add_bos is None else self.add_bos

    def token(self, role: str, lookup: Lookup, size: int, default: int | None) -> int | None:
        """The id of "bos" or "eos", in a vocabulary of ``size`` tokens."""
        ids = (*self._ids(role, lookup), default)
        return next((token for token in ids if token is not None and token < size), None)

    def stop_ids(self, lookup: Lookup, default: int | None) -> frozenset[int]:
        """Every end token that any of the files names, and ChatML's. Some may be spare rows."""
        named = self._ids("eos", lookup)
        ids = [*named, None if named else default, lookup(END_OF_TURN)]
        return frozenset(token for token in ids if token is not None)

    def _ids(self, role: str, lookup: Lookup) -> list[int]:
        ids = (lookup(name) if isinstance(name, str) else name for name in self.names[role])
        return [token for token in ids if token is not None]


class _File:
    """One file's fields, each checked as it is taken. Null is the same as absent."""

    def __init__(self, path: Path, text: str | None) -> None:
        self.path = path
        self.fields = {} if text is None else parse_json(text, path, TokenizerError)

    def get(self, key: str, kind: type) -> Any:
        value = self.fields.get(key)
        if not (value is None or type(value) is kind):
            wanted = {bool: "true or false", str: "text", dict: "a JSON object"}[kind]
            raise self.fault(key, value, wanted)
        return value

    def piece(self, key: str) -> str | None:
        value = self.fields.get(key)
        return None if value in (None, "") else self.spelling(key, value)

    def ids(self, key: str) -> list[int]:
        """A negative id is some exporters' way of giving none."""
        value = self.fields.get(key)
        listed = [t for t in (value if isinstance(value, list) else [value]) if t is not None]
        return [self.id(key, token) for token in listed if not (type(token) is int and token < 0)]

    def spelling(self, key: str, value: Any) -> str:
        text = value.get("content") if isinstance(value, dict) else value
        if not (isinstance(text, str) and text and _is_unicode(text)):
            raise self.fault(key, value, "a token's text")
        return text

    def id(self, key: str, value: Any) -> int:
        if type(value) is not int or not 0 <= value < MAX_TOKENS:
            raise self.fault(key, value, f"a token id, a whole number below {MAX_TOKENS:,}")
        return value

    def fault(self, key: str, value: Any, wanted: str) -> TokenizerError:
        return TokenizerError(
            f"In {self.path}, {key:.40} has {value!r:.60}, but needs {wanted}. "
            "Correct it, or download it again."
        )


def _template(config: _File) -> str | None:
    """The only template, or the default one of several."""
    stated = template = config.fields.get("chat_template")
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        template = next((e.get("template") for e in stated if e.get("name") == "default"), None)
    if not (template is None or (isinstance(template, str) and _is_unicode(template))):
        raise config.fault("chat_template", stated, "text, or a list of names and templates")
    return template or None


def _added_tokens(file: _File, config: _File) -> dict[str, int]:
    added = {file.spelling("a key", key): file.id(key, token) for key, token in file.fields.items()}
    name = "added_tokens_decoder"
    for key, entry in (config.get(name, dict) or {}).items():
        token = int(key) if key.isdecimal() and len(key) < 20 else key
        added[config.spelling(name, entry)] = config.id(name, token)
    return added


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no encoding holds."""
    return text.encode(errors="replace").decode() == text
