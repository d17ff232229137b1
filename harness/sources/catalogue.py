"""Names of remote models: Hugging Face hub names, and the catalogue of known models."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from harness.checkpoint import Config
from harness.formats.huggingface import (
    parse_config,
)
from harness.formats.weights_file import PICKLE_SUFFIXES
from harness.tasks import Task

MAIN = "main"
FILE_SUFFIXES = (".bin", ".safetensors", ".json", ".gguf", ".model", *PICKLE_SUFFIXES)

HUB_PREFIX = re.compile(r"hf://(models/)?|(https?://)?(www\.)?(hf|huggingface)\.co/")
_PART = r"\w[\w.+%-]*"
_REVISION = rf"refs/pr/\d+|{_PART}"
_NAME = (
    rf"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>{_PART}))?"
    rf"((@|/(tree|blob|resolve)/)(?P<revision>{_REVISION}))?"
    rf"(?P<path>(/{_PART})*)(:(?P<last_quant>{_PART}))?"
)


class Remote(NamedTuple):
    """A folder or a file of a hub repository, or a file at a plain URL."""

    repo: str = ""
    path: str = ""  # within the repository
    revision: str = MAIN
    quant: str | None = None  # chooses one GGUF file, as Q4_K_M does
    url: str = ""
    size: int | None = None
    sha256: str | None = None
    pins: tuple[Remote, ...] = ()  # a folder's files whose size and SHA-256 are known

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(FILE_SUFFIXES)

    def pin(self, path: str) -> Remote:
        """Return what the catalogue knows of one of its files, which may be only the path."""
        return next((it for it in (self, *self.pins) if it.path == path), Remote(path=path))

    def __str__(self) -> str:
        """Return the shortest name that ``parse_name`` reads as this."""
        name = self.repo
        if self.revision != MAIN:
            name += f"@{quote(self.revision, safe='')}"
        if self.path:
            name += f"/{quote(self.path)}"
        if self.quant:
            name += f":{self.quant}"
        return self.url or (name if parse_name(name) else f"hf.co/{name}")


class CatalogueModel(NamedTuple):
    names: tuple[str, ...]  # the main name, then its aliases
    config: Config
    weights: Remote
    tokenizer: Remote | None  # None if the weights are a folder, which has its own
    tested: bool = False  # on its real weights, and not only on random ones of its kind
    embeds: bool = False  # It is a decoder that is used as an embedding model.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def task(self) -> Task:
        return "embed" if self.embeds else self.config.task

    @property
    def size(self) -> int | None:
        """Bytes of weights, where they are known."""
        return self.weights.size or self.weights.pin("model.safetensors").size


class Catalogue(NamedTuple):
    models: tuple[CatalogueModel, ...]
    default_tokenizers: Mapping[int, Remote]  # by vocabulary size

    def find(self, name: str) -> CatalogueModel | None:
        """Return the model that has this name or alias, ignoring case."""
        return next((m for m in self.models if name.lower() in map(str.lower, m.names)), None)


def parse_name(text: str) -> Remote | None:
    """Parse a hub name as huggingface_hub, llama.cpp, Ollama or a page's URL gives it, or None."""
    if prefix := HUB_PREFIX.match(text):
        text = text[prefix.end() :].partition("?")[0].rstrip("/")
    parts = re.fullmatch(_NAME, text, re.ASCII)
    if not parts:
        return None
    path, revision = unquote(parts["path"][1:]), unquote(parts["revision"] or MAIN)
    if re.search(r"(^|/)\.*(/|$)|[\\:\0]", f"{revision}/{path}".rstrip("/")):
        return None  # Both become paths in the cache, so neither may escape it.
    quant = parts["quant"] or parts["last_quant"]
    if not (prefix or quant or "@" in text):
        looks_local = not path.lower().endswith(".gguf") if path else text.endswith(FILE_SUFFIXES)
        if looks_local:
            return None
    folder, _, name = path.rpartition("/")
    if name.endswith((".safetensors", ".json")):  # A model's file stands for its folder.
        path = folder
    return Remote(parts["repo"], path, revision, None if quant == "latest" else quant)


def load_catalogue() -> Catalogue:
    return _parse(_packaged())


def _packaged() -> bytes:
    import pkgutil

    return pkgutil.get_data("harness_models", "catalogue.toml") or b""


@functools.cache
def _parse(content: bytes) -> Catalogue:
    import tomllib

    tables = tomllib.loads(content.decode())
    files = {name: _file(name, **fields) for name, fields in tables["files"].items()}
    return Catalogue(
        tuple(_model(name, fields, files) for name, fields in tables["models"].items()),
        {int(size): files[name] for size, name in tables["default_tokenizers"].items()},
    )


def _file(name: str, folder: str = "", **fields: Any) -> Remote:
    return Remote(path=f"{folder}/{name}" if folder else name, **fields)


def _model(name: str, fields: dict[str, Any], files: dict[str, Remote]) -> CatalogueModel:
    names, tested = (name, *fields.get("aliases", ())), fields.get("tested", False)
    config = Config(**fields["shape"]) if "shape" in fields else parse_config(fields["config"])
    if "weights" in fields:
        weights = files[fields["weights"]]
        return CatalogueModel(
            (*names, weights.name), config, weights, files[fields["tokenizer"]], tested
        )
    pins = tuple(_file(file, **pin) for file, pin in fields.get("pins", {}).items())
    folder = Remote(fields["repo"], revision=fields.get("revision", MAIN), pins=pins)
    embeds = fields.get("embeds", False)
    return CatalogueModel((*names, folder.repo), config, folder, None, tested, embeds)
