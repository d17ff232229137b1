"""What the JSON files of a Hugging Face folder say about its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import TokenizerError
from harness.text.tokenizer import END_OF_TURN

# Finds a piece's id, if the vocabulary has that piece.
Lookup = Callable[[str], int | None]

# What belongs to a tokenizer besides its main file.
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclass(frozen=True)
class Settings:
    """Each file's contents, or an empty mapping where the folder lacks it."""

    tokenizer: dict[str, Any]
    generation: dict[str, Any]
    model: dict[str, Any]
    added: dict[str, int]  # tokens appended to a SentencePiece model
    companions: dict[str, bytes]  # read now, since the folder may be gone when they are saved

    @classmethod
    def read(cls, folder: Path) -> Settings:
        names = ("tokenizer_config", "generation_config", "config", "added_tokens")
        paths = (folder / f"{name}.json" for name in names)
        tokenizer, generation, model, added = (read_json(p) if p.exists() else {} for p in paths)
        for token, entry in tokenizer.get("added_tokens_decoder", {}).items():
            added[entry["content"]] = int(token)
        present = (folder / name for name in _COMPANIONS if (folder / name).exists())
        return cls(tokenizer, generation, model, added, {p.name: p.read_bytes() for p in present})

    def files(self, tokenizer_class: str) -> dict[str, bytes]:
        """The companions, with a tokenizer_config.json that names this class if there is none."""
        config = json.dumps({"tokenizer_class": tokenizer_class}).encode()
        return {"tokenizer_config.json": config} | self.companions

    @property
    def prefix_space(self) -> str:
        """Which runs of text transformers' Llama tokenizer puts a space before."""
        if self.tokenizer.get("add_prefix_space") is False:
            return "never"
        return "always" if self.tokenizer.get("legacy") else "first"

    def adds_bos(self, default: bool) -> bool:
        stated = self.tokenizer.get("add_bos_token")
        return default if stated is None else bool(stated)

    def bos_id(self, lookup: Lookup, default: int | None) -> int | None:
        return next(iter(self._ids("bos", lookup)), default)

    def eos_id(self, lookup: Lookup, default: int | None) -> int | None:
        return next(iter(self._ids("eos", lookup)), default)

    @property
    def chat_template(self) -> str | None:
        """The template in its own file, or else the configuration's only or default one."""
        if own := self.companions.get("chat_template.jinja"):
            return own.decode("utf-8-sig")
        stated = self.tokenizer.get("chat_template")
        if isinstance(stated, list):
            stated = {entry["name"]: entry["template"] for entry in stated}.get("default")
        if not isinstance(stated, str | None):
            raise TypeError("chat_template should be text")
        return stated or None

    def stop_ids(self, lookup: Lookup, default: int | None) -> frozenset[int]:
        """Every end token that any of the files names, and ChatML's."""
        named = self._ids("eos", lookup)
        ids = [*named, None if named else default, lookup(END_OF_TURN)]
        return frozenset(token for token in ids if token is not None)

    def _ids(self, role: str, lookup: Lookup) -> list[int]:
        """The ids that the files give to "bos" or "eos", the tokenizer's own first."""
        piece = self.tokenizer.get(f"{role}_token")
        if isinstance(piece, dict):
            piece = piece["content"]
        ids = [lookup(piece)] if piece else []
        for file in (self.generation, self.model):
            stated = file.get(f"{role}_token_id")
            ids += stated if isinstance(stated, list) else [stated]
        return [token for token in ids if isinstance(token, int) and token >= 0]


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise TokenizerError(
            f"{path} is not valid JSON ({error}). It may be cut short; download it again."
        ) from None
    if not isinstance(contents, dict):
        raise TokenizerError(f"{path} should hold a JSON object. Download it again.")
    return contents
