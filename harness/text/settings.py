"""What the JSON files of a Hugging Face folder say about its tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import TokenizerError
from harness.files.reading import parse_json, read_text
from harness.text.description import (
    CONFIG,
    LLAMA2C_RULES,
    OTHER_TEMPLATES,
    TEMPLATE_FILE,
    Added,
    Spacing,
    TokenizerSettings,
)
from harness.text.tokenizer import MAX_TOKENS

GENERATION, _MODEL = "generation_config.json", "config.json"
_MAP, _ADDED = "special_tokens_map.json", "added_tokens.json"
# What belongs to a tokenizer besides its main file and OTHER_TEMPLATES.
COMPANIONS = (CONFIG, _MAP, _ADDED, TEMPLATE_FILE, "chat_template.json")
_NAMED = ("unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")


def read_settings(folder: Path) -> TokenizerSettings | None:
    """None if the folder has no such file."""
    others = [
        f"{OTHER_TEMPLATES}/{it.name}" for it in sorted(folder.glob(f"{OTHER_TEMPLATES}/*.jinja"))
    ]
    names = (*COMPANIONS, *others, GENERATION, _MODEL)
    texts = {n: read_text(folder / n, TokenizerError) for n in names if (folder / n).exists()}
    if not texts:
        return None
    config, added, generation, model = (
        _File(folder / name, texts.get(name)) for name in (CONFIG, _ADDED, GENERATION, _MODEL)
    )
    # As in transformers, the map counts only in folders from before added_tokens_decoder.
    namers = [config]
    if "added_tokens_decoder" not in config.fields:
        namers.insert(0, _File(folder / _MAP, texts.get(_MAP)))

    def piece(key: str) -> str | None:
        return next(filter(None, (file.piece(key) for file in namers)), None)

    def candidates(role: str) -> list[str | int]:
        ids = (token for file in (generation, model) for token in file.ids(f"{role}_token_id"))
        return [*filter(None, [piece(f"{role}_token")]), *ids]

    named: dict[str, Any] = {key: piece(key) for key in _NAMED if piece(key)}
    listed = [each for file in namers for key in _LISTS for each in file.pieces(key)]
    special = {*named.values(), *listed, piece("bos_token"), piece("eos_token")}
    in_model_folder = bool(config.fields or model.fields)  # or else llama2.c's rules hold
    spacing: Spacing = "first" if in_model_folder else LLAMA2C_RULES.spacing
    if config.get("legacy", bool):
        spacing = "always"
    return TokenizerSettings(
        bos=candidates("bos"),
        ends=candidates("eos"),
        named=named | ({_LISTS[0]: listed} if listed else {}),
        added=_added_tokens(added, config, special),
        add_bos=config.get("add_bos_token", bool),
        stops_at_bos=not in_model_folder,
        spacing="never" if config.get("add_prefix_space", bool) is False else spacing,
        tokenizer_class=config.get("tokenizer_class", str),
        chat_template=texts.get(TEMPLATE_FILE) or _template(config),
        generation=generation.fields,
        companions={name: texts[name].encode() for name in (*COMPANIONS, *others) if name in texts},
    )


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

    def pieces(self, key: str) -> list[str]:
        value = self.fields.get(key)
        return [self.spelling(key, each) for each in value] if isinstance(value, list) else []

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


def _added_tokens(file: _File, config: _File, special: set[str | None]) -> dict[int, Added]:
    added = {
        file.id(key, token): Added(file.spelling("a key", key), key in special)
        for key, token in file.fields.items()
    }
    name = "added_tokens_decoder"
    for key, entry in (config.get(name, dict) or {}).items():
        token = config.id(name, int(key) if key.isdecimal() and len(key) < 20 else key)
        piece, flags = config.spelling(name, entry), entry if isinstance(entry, dict) else {}
        added[token] = Added(
            piece,
            bool(flags.get("special")) or piece in special,
            bool(flags.get("lstrip")),
            bool(flags.get("rstrip")),
        )
    return added


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no encoding holds."""
    return text.encode(errors="replace").decode() == text
