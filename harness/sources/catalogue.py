"""The known models: their names, shapes and files, as models/catalogue.toml lists them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from harness.checkpoint import Config
from harness.formats.huggingface_config import parsed


class RemoteFile(NamedTuple):
    """A file in a hub repository or at a plain URL, with what is known of its content."""

    name: str
    repo: str = ""
    revision: str = "main"
    folder: str | None = None
    url: str = ""
    size: int | None = None
    sha256: str | None = None

    @property
    def local_name(self) -> str:
        """The catalogue's file names are unique, but any repository may have a model.gguf."""
        if self.name.lower().endswith(".gguf"):
            return "/".join(filter(None, (self.repo, self.folder, self.name)))
        return self.name


class RemoteFolder(NamedTuple):
    """A Hugging Face model on the hub."""

    repo: str
    revision: str = "main"
    pins: tuple[RemoteFile, ...] = ()

    def file(self, name: str) -> RemoteFile:
        pinned = next((pin for pin in self.pins if pin.name == name), RemoteFile(name))
        return pinned._replace(repo=self.repo, revision=self.revision)


class CatalogueModel(NamedTuple):
    names: tuple[str, ...]  # its own, then every other that means it
    config: Config
    weights: RemoteFile | RemoteFolder
    tokenizer: RemoteFile | None  # a folder holds its own
    tested: bool = False  # on its real weights, and not only on random ones of its kind

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int | None:
        """Bytes of weights, where they are known."""
        weights = self.weights
        if isinstance(weights, RemoteFile):
            return weights.size
        return weights.file("model.safetensors").size


class Catalogue(NamedTuple):
    models: tuple[CatalogueModel, ...]
    default_tokenizers: Mapping[int, RemoteFile]  # by vocabulary size

    def find(self, name: str) -> CatalogueModel | None:
        """The model that has this name or alias, in any case."""
        return next((m for m in self.models if name.lower() in map(str.lower, m.names)), None)


def load_catalogue() -> Catalogue:
    return _parse(_packaged())


def _packaged() -> bytes:
    import pkgutil

    return pkgutil.get_data("harness_models", "catalogue.toml") or b""


@functools.cache
def _parse(content: bytes) -> Catalogue:
    import tomllib

    tables = tomllib.loads(content.decode())
    files = {name: RemoteFile(name, **fields) for name, fields in tables["files"].items()}
    return Catalogue(
        tuple(_model(name, fields, files) for name, fields in tables["models"].items()),
        {int(size): files[name] for size, name in tables["default_tokenizers"].items()},
    )


def _model(name: str, fields: dict[str, Any], files: dict[str, RemoteFile]) -> CatalogueModel:
    names, tested = (name, *fields.get("aliases", ())), fields.get("tested", False)
    config = Config(**fields["shape"]) if "shape" in fields else parsed(fields["config"])
    if "weights" in fields:
        weights = files[fields["weights"]]
        return CatalogueModel(
            (*names, weights.name), config, weights, files[fields["tokenizer"]], tested
        )
    pins = tuple(RemoteFile(file, **pin) for file, pin in fields.get("pins", {}).items())
    folder = RemoteFolder(fields["repo"], fields.get("revision", "main"), pins)
    return CatalogueModel((*names, folder.repo), config, folder, None, tested)
