"""The tokenizer config: special tokens, chat templates and generation defaults.

A Hugging Face folder spreads these over several JSON files, which are read and checked here.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harness.checkpoint import LIMITS
from harness.errors import TokenizerError
from harness.files.reading import parse_json, read_text

MAX_TOKENS = LIMITS["vocab_size"]

CONTROL_PIECE = re.compile(r"<\|[^\s|]+\|>")  # Such a token is special, whatever its file says.
END_OF_TURN, GEMMA4_END_OF_TURN = "<|im_end|>", "<turn|>"  # These always stop generation.
# These are special, but a prompt that is not a chat encodes them as ordinary text.
SENTENCEPIECE_SPECIALS = frozenset({"<s>", "</s>", "<unk>"})
CONFIG, TEMPLATE_FILE = "tokenizer_config.json", "chat_template.jinja"
TEMPLATES_FOLDER, TOOL_TEMPLATE = "additional_chat_templates", "tool_use"
SAMPLING_KEYS = {  # GGUF's key for each sampling default that a model may state
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "repetition_window": "general.sampling.penalty_last_n",
}
REPETITION_WINDOW = 64  # the tokens that llama.cpp's penalty covers, unless it is told otherwise

# Where a SentencePiece-style tokenizer adds a prefix space.
#   never       nowhere
#   first       at the start of the text
#   always      also after each added token, unless a space follows it (transformers' `legacy`)
#   llama.cpp   also after each added token
#   llama2.c    also after BOS and EOS, since it encodes each turn of a chat as a new text
Spacing = Literal["never", "first", "always", "llama.cpp", "llama2.c"]

GENERATION_CONFIG, _MODEL_CONFIG = "generation_config.json", "config.json"
_TOKENS_MAP, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
# A tokenizer's files, besides its main file and those in TEMPLATES_FOLDER.
CONFIG_FILES = (CONFIG, _TOKENS_MAP, _ADDED_TOKENS, TEMPLATE_FILE, "chat_template.json")
_TOKEN_KEYS = ("unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")


class AddedToken(NamedTuple):
    """A token that is matched whole, before any merging."""

    piece: str
    special: bool = True  # A special token is not matched inside a chat message.
    lstrip: bool = False  # The token consumes the white space before it.
    rstrip: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """What a folder's config files, or GGUF metadata, say. It overrides the tokenizer file."""

    bos_tokens: Sequence[str | int] = ()  # BOS is the first of these pieces or ids that exists.
    eos_tokens: Sequence[str | int] = ()  # EOS is chosen likewise, but all of them stop generation.
    # The other special tokens' pieces, under transformers' keys such as "pad_token".
    special_tokens_map: Mapping[str, str | list[str]] = field(default_factory=dict)
    added_tokens: Mapping[int, AddedToken] = field(default_factory=dict)
    add_bos: bool | None = None
    add_eos: bool = False  # It applies only to a text that is embedded.
    stops_at_bos: bool = False  # Generating BOS ends the text, as in llama2.c.
    spacing: Spacing = "first"
    tokenizer_class: str | None = None
    chat_template: str | None = None
    chat_adds_bos: bool = False  # a chat starts with BOS even if the template writes none
    generation: Mapping[str, Any] = field(default_factory=dict)  # generation_config.json
    config_files: Mapping[str, bytes] = field(default_factory=dict)  # kept to be saved again
    embedding_rows: int | None = None  # added tokens from this id on are dropped

    @property
    def named_templates(self) -> dict[str, str]:
        """Chat templates other than the default, such as ``tool_use``, by name."""
        listed, prefix = self.config_json.get("chat_template"), f"{TEMPLATES_FOLDER}/"
        templates = {
            entry["name"]: entry["template"]
            for entry in (listed if isinstance(listed, list) else ())
            if isinstance(entry, dict) and entry.get("name") != "default"
            if isinstance(entry.get("name"), str) and isinstance(entry.get("template"), str)
        }
        for name, contents in self.config_files.items():
            if name.startswith(prefix):
                templates[name.removeprefix(prefix).removesuffix(".jinja")] = contents.decode()
        return templates

    @property
    def config_json(self) -> Any:
        """A fresh copy of the contents of tokenizer_config.json."""
        return json.loads(self.config_files.get(CONFIG, b"{}"))

    def with_template(self, source: str) -> TokenizerConfig:
        """Return a copy that uses this template for every chat, with or without tools."""
        files = {**self.config_files, TEMPLATE_FILE: source.encode()}
        files.pop(f"{TEMPLATES_FOLDER}/{TOOL_TEMPLATE}.jinja", None)
        fields = self.config_json
        if fields.pop("chat_template", None):  # llama.cpp's converter would prefer it to the file.
            files[CONFIG] = as_json(fields)
        return replace(self, chat_template=source, chat_adds_bos=False, config_files=files)

    def files(self, defaults: Mapping[str, Any], **overrides: Any) -> dict[str, bytes]:
        """Return the files to save, rewriting tokenizer_config.json only if it changes.

        ``defaults`` fill in the fields that it lacks, and ``overrides`` replace those that it has.
        """
        files, original = dict(self.config_files), self.config_json
        fields = {**defaults, **original, **overrides}
        if fields != original:
            files[CONFIG] = as_json(fields)
        return files


LLAMA2C_CONFIG = TokenizerConfig(stops_at_bos=True, spacing="llama2.c")


def read_tokenizer_config(folder: Path) -> TokenizerConfig | None:
    """Read a folder's config files. Return None if it has none."""
    others = [
        f"{TEMPLATES_FOLDER}/{it.name}" for it in sorted(folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))
    ]
    names = (*CONFIG_FILES, *others, GENERATION_CONFIG, _MODEL_CONFIG)
    texts = {n: read_text(folder / n, TokenizerError) for n in names if (folder / n).exists()}
    if not texts:
        return None
    config, added, generation, model = (
        _JsonFile(folder / name, texts.get(name))
        for name in (CONFIG, _ADDED_TOKENS, GENERATION_CONFIG, _MODEL_CONFIG)
    )
    # As in transformers, special_tokens_map.json counts only without added_tokens_decoder.
    token_maps = [config]
    if "added_tokens_decoder" not in config.fields:
        token_maps.insert(0, _JsonFile(folder / _TOKENS_MAP, texts.get(_TOKENS_MAP)))

    id_files = [generation, model, model.section("text_config")]  # A multimodal model has one.

    def piece(key: str) -> str | None:
        return next(filter(None, (file.piece(key) for file in token_maps)), None)

    def candidates(role: str) -> list[str | int]:
        """Return every piece and id that the files give for "bos" or "eos", the piece first."""
        ids = (token for file in id_files for token in file.ids(f"{role}_token_id"))
        return [*filter(None, [piece(f"{role}_token")]), *ids]

    named: dict[str, Any] = {key: piece(key) for key in _TOKEN_KEYS if piece(key)}
    listed = [each for file in token_maps for key in _TOKEN_LIST_KEYS for each in file.pieces(key)]
    special = {*named.values(), *listed, piece("bos_token"), piece("eos_token")}
    is_hugging_face = bool(config.fields or model.fields)  # If not, llama2.c's rules apply.
    spacing: Spacing = "first" if is_hugging_face else LLAMA2C_CONFIG.spacing
    if config.get("legacy", bool):
        spacing = "always"
    return TokenizerConfig(
        bos_tokens=candidates("bos"),
        eos_tokens=candidates("eos"),
        special_tokens_map=named | ({"additional_special_tokens": listed} if listed else {}),
        added_tokens=_added_tokens(added, config, special),
        add_bos=config.get("add_bos_token", bool),
        add_eos=config.fields.get("add_eos_token") is True,
        stops_at_bos=not is_hugging_face,
        spacing="never" if config.get("add_prefix_space", bool) is False else spacing,
        tokenizer_class=config.get("tokenizer_class", str),
        chat_template=texts.get(TEMPLATE_FILE) or _template(config),
        generation=generation.fields,
        config_files={
            name: texts[name].encode() for name in (*CONFIG_FILES, *others) if name in texts
        },
    )


def is_always_special(piece: str) -> bool:
    return piece in SENTENCEPIECE_SPECIALS or bool(CONTROL_PIECE.fullmatch(piece))


def as_json(contents: Mapping[str, Any]) -> bytes:
    return (json.dumps(contents, indent=2) + "\n").encode()


class _JsonFile:
    """One file's fields, each validated as it is read. Null is the same as absent."""

    def __init__(self, path: Path, text: str | None) -> None:
        self.path = path
        self.fields = {} if text is None else parse_json(text, path, TokenizerError)

    def get(self, key: str, kind: type) -> Any:
        value = self.fields.get(key)
        if not (value is None or type(value) is kind):
            wanted = {bool: "true or false", str: "text", dict: "a JSON object"}[kind]
            raise self.invalid(key, value, wanted)
        return value

    def section(self, key: str) -> _JsonFile:
        """Return the fields of a nested object, which may be absent."""
        nested = _JsonFile(self.path, None)
        nested.fields = self.get(key, dict) or {}
        return nested

    def piece(self, key: str) -> str | None:
        value = self.fields.get(key)
        return None if value in (None, "") else self.content(key, value)

    def pieces(self, key: str) -> list[str]:
        value = self.fields.get(key)
        return [self.content(key, each) for each in value] if isinstance(value, list) else []

    def ids(self, key: str) -> list[int]:
        """Read one id or a list. A negative id is some exporters' way of giving none."""
        value = self.fields.get(key)
        listed = [t for t in (value if isinstance(value, list) else [value]) if t is not None]
        return [self.id(key, token) for token in listed if not (type(token) is int and token < 0)]

    def content(self, key: str, value: Any) -> str:
        text = value.get("content") if isinstance(value, dict) else value
        if not (isinstance(text, str) and text and _is_unicode(text)):
            raise self.invalid(key, value, "a token's text")
        return text

    def id(self, key: str, value: Any) -> int:
        if type(value) is not int or not 0 <= value < MAX_TOKENS:
            raise self.invalid(key, value, f"a token id, a whole number below {MAX_TOKENS:,}")
        return value

    def invalid(self, key: str, value: Any, wanted: str) -> TokenizerError:
        return TokenizerError(
            f"In {self.path}, {key:.40} has {value!r:.60}, but needs {wanted}. "
            "Correct it, or download it again."
        )


def _template(config: _JsonFile) -> str | None:
    """Return the only chat template, or the default one of several."""
    stated = template = config.fields.get("chat_template")
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        template = next((e.get("template") for e in stated if e.get("name") == "default"), None)
    if not (template is None or (isinstance(template, str) and _is_unicode(template))):
        raise config.invalid("chat_template", stated, "text, or a list of names and templates")
    return template or None


def _added_tokens(
    file: _JsonFile, config: _JsonFile, special: set[str | None]
) -> dict[int, AddedToken]:
    added = {
        file.id(key, token): AddedToken(file.content("a key", key), key in special)
        for key, token in file.fields.items()
    }
    name = "added_tokens_decoder"
    for key, entry in (config.get(name, dict) or {}).items():
        # int() raises on thousands of digits, so a long key stays text and is reported as invalid.
        token = config.id(name, int(key) if key.isdecimal() and len(key) < 20 else key)
        piece, flags = config.content(name, entry), entry if isinstance(entry, dict) else {}
        added[token] = AddedToken(
            piece,
            bool(flags.get("special")) or piece in special,
            bool(flags.get("lstrip")),
            bool(flags.get("rstrip")),
        )
    return added


def _is_unicode(text: str) -> bool:
    """False if the text holds half of a surrogate pair, which JSON's escapes allow."""
    return text.encode(errors="replace").decode() == text
