"""What MODEL means: a file, a folder, a catalogue name, a hub id or a GGUF file on the hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import harness_models
from harness.errors import CheckpointError
from harness.files.paths import from_home
from harness.formats.huggingface import CONFIG
from harness.formats.signatures import PICKLE_SUFFIXES
from harness.sources import places, runs
from harness.sources.catalogue import CatalogueModel, RemoteFile, RemoteFolder, load_catalogue

FILE_SUFFIXES = (".bin", ".safetensors", ".json", ".gguf", ".model", *PICKLE_SUFFIXES)
DEMO = "demo"


@dataclass(frozen=True)
class ModelSource:
    """A model that is on disk."""

    name: str  # for messages and reports
    weights: Path  # a file or a Hugging Face folder
    # The tokenizer is looked for later, when the working folder may have changed.
    search_folders: list[Path] = field(default_factory=places.search_folders)


def locate_model(name: str | os.PathLike[str]) -> ModelSource:
    """Find a model on disk, or else download it."""
    text = os.fspath(name)
    if not text:
        raise CheckpointError("The model's name is empty. `harness models` lists the known ones.")
    try:
        return _locate(text)
    except OSError as error:
        raise CheckpointError(
            f"Cannot look for {error.filename or text}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error


def demo_folder() -> Path:
    return Path(harness_models.__file__).with_name(DEMO)


def find_on_disk(model: CatalogueModel) -> Path | None:
    """Where a catalogue model's weights are, if they need no download."""
    return _first_model(_in_search_folders(model.names)) or places.downloaded(model.weights)


def _locate(text: str) -> ModelSource:
    path = from_home(text)
    bare = path.name == text
    remote = _on_hub(text)
    candidates = _in_search_folders([text]) if bare or remote else [path.absolute()]
    candidates = list(map(runs.linked, candidates))
    if found := _first_model(candidates):
        return ModelSource(
            path.name if path.name in runs.LINKS else found.name, runs.model_of(found)
        )

    if text == DEMO:
        return ModelSource(DEMO, demo_folder())
    if (bare or remote) and (model := load_catalogue().find(text)):
        return ModelSource(model.name, find_on_disk(model) or _download(model.weights))
    if folder := next(filter(Path.exists, candidates), None):
        return ModelSource(folder.name, folder)  # the reader says what it lacks
    if remote:
        if found := places.downloaded(remote):
            return ModelSource(text, found)
        if not Path(path.parts[0]).is_dir():  # otherwise it is a slip in a local name
            return ModelSource(text, _download(remote))
    raise _unknown_name(text) if bare else _missing_path(path)


def _on_hub(text: str) -> RemoteFile | RemoteFolder | None:
    """What ``owner/repo`` or ``owner/repo/file.gguf`` would name there."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(/\w[\w.+-]*)*", text, re.ASCII):
        return None
    owner, repo, *inside = text.split("/")
    if not inside:
        return None if text.lower().endswith(FILE_SUFFIXES) else RemoteFolder(text)
    if not text.lower().endswith(".gguf"):
        return None
    return RemoteFile(inside[-1], f"{owner}/{repo}", folder="/".join(inside[:-1]) or None)


def _in_search_folders(names: Iterable[str]) -> list[Path]:
    return [folder / name for folder in places.search_folders() for name in names]


def _first_model(paths: Iterable[Path]) -> Path | None:
    """A folder that merely shares a model's name does not hide that model."""
    marks = (CONFIG, runs.RECORD)
    return next((p for p in paths if p.is_file() or any((p / m).exists() for m in marks)), None)


def _download(remote: RemoteFile | RemoteFolder) -> Path:
    from harness.sources import downloads

    if isinstance(remote, RemoteFile):
        return downloads.download_file(remote)
    return downloads.download_folder(remote)


def _unknown_name(name: str) -> CheckpointError:
    known = [alias for model in load_catalogue().models for alias in model.names]
    return CheckpointError(
        f"There is no model named {name} in the catalogue or in "
        f"{places.listed(places.search_folders())}. {_suggest(name, known)}"
        "`harness models` lists the catalogue."
    )


def _missing_path(path: Path) -> CheckpointError:
    siblings = [str(sibling) for sibling in path.parent.glob("*")]
    return CheckpointError(
        f"There is no file or folder {path.absolute()}. {_suggest(str(path), siblings)}"
        "Check the path, or choose a name from `harness models`."
    )


def _suggest(name: str, known: Iterable[str]) -> str:
    import difflib

    spellings = {candidate.lower(): candidate for candidate in known}
    close = [spellings[match] for match in difflib.get_close_matches(name.lower(), spellings)]
    return f"Did you mean {' or '.join(close)}? " if close else ""
