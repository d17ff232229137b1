"""From a model's name to its weights and tokenizer on disk, downloading them if need be."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import harness_models
from harness.errors import CheckpointError, DownloadError, TokenizerError
from harness.files.gguf_header import is_gguf, read_header
from harness.files.paths import expand_user
from harness.formats.huggingface import ADAPTER_CONFIG, CONFIG, folder_of
from harness.formats.notorch import is_notorch
from harness.sources import hub_cache, runs
from harness.sources.catalogue import (
    HUB_PREFIX,
    MAIN,
    CatalogueModel,
    Remote,
    load_catalogue,
    parse_name,
)
from harness.tokenizer.base import PASS_TOKENIZER
from harness.tokenizer.loading import TOKENIZER_FILES, Metadata, count_tokens, load_tokenizer

DEMO = "demo"


def search_folders() -> list[Path]:
    """Return the user's model folders, in the order in which they are searched."""
    named = os.environ.get("HARNESS_MODELS")
    folders = [Path(), Path("models"), *([expand_user(named)] if named else [])]
    return [folder.absolute() for folder in folders]


@dataclass(frozen=True)
class ModelSource:
    """A model that is on disk."""

    name: str  # for messages and reports
    weights: Path  # a file or a Hugging Face folder
    # The tokenizer is looked for later, when the working folder may have changed.
    search_folders: list[Path] = field(default_factory=search_folders)


class NeedsDownload(Exception):
    """The model's tokenizer is known, but is not on disk."""


def locate_model(name: str | os.PathLike[str], update: bool = False) -> ModelSource:
    """Find a model on disk, or else download it. ``update`` asks the hub even if it is cached."""
    text = os.fspath(name)
    if not text:
        raise CheckpointError("The model's name is empty. `harness models` lists the known ones.")
    try:
        return _locate(text, update)
    except OSError as error:
        raise CheckpointError(
            f"Cannot look for {error.filename or text}: {error.strerror}. "
            "Check the path and its permissions."
        ) from error


def locate_tokenizer(
    source: ModelSource, vocab_size: int, download: bool = True, metadata: Metadata | None = None
) -> Path:
    """Look beside the model, then in the search folders, then in the catalogue.

    ``metadata`` is the model's, if it is a GGUF file whose header has been read.
    """
    if _embeds_tokenizer(source.weights, metadata):
        return source.weights
    if is_notorch(source.weights):
        raise TokenizerError(
            f"{source.weights} is a llama2-notorch checkpoint, which does not store its "
            "vocabulary. Pass the text that it was trained on with -z (tokenizer= in Python)."
        )
    own_folder = folder_of(source.weights)
    if own_folder and any((own_folder / name).exists() for name in TOKENIZER_FILES):
        return own_folder

    folders = [own_folder or source.weights.parent, *source.search_folders]
    candidates = (path for folder in folders for path in _candidates(folder, source.weights))
    is_download = hub_cache.repo_of(source.weights)
    known = _from_catalogue(source.weights.name, vocab_size) if is_download else None
    if known:
        # A download's tokenizer is known, so no other of its size may stand in for it.
        candidates = (path for path in candidates if path.name == known.name)
    mismatches: dict[Path, str] = {}
    for candidate in candidates:
        mismatch = _mismatch(candidate, vocab_size)
        if not mismatch:
            return candidate
        mismatches[candidate.absolute()] = mismatch

    missing = f"Found no tokenizer of {vocab_size:,} tokens for {source.name} in {_joined(folders)}"
    missing = " ".join([f"{missing}.", *mismatches.values()])
    remote = None if own_folder else _from_catalogue(source.weights.name, vocab_size)
    if remote is None:
        raise TokenizerError(f"{missing} {PASS_TOKENIZER}")
    if not (download or hub_cache.find(remote)):
        raise NeedsDownload
    try:
        return fetch(remote, remote.name)
    except DownloadError as error:
        raise TokenizerError(f"{missing} {PASS_TOKENIZER}\n{error}") from error


def find_on_disk(model: CatalogueModel) -> Path | None:
    """Return the path of a catalogue model's weights, if they need no download."""
    own = _first_model(_in_search_folders(model.names))
    return own or hub_cache.find(model.weights, lenient=True, hashes=False)


def fetch(remote: Remote, local_name: str | None = None, update: bool = False) -> Path:
    """Return the cached copy, or else download it. Errors suggest saving it as ``local_name``."""
    offline = hub_cache.is_offline()
    can_change = not (offline or remote.url or hub_cache.COMMIT.fullmatch(remote.revision))
    path = None if update and can_change else hub_cache.find(remote, lenient=offline)
    if path:
        return path
    from harness.sources.downloads import download

    how = f"save it as {search_folders()[-1] / local_name}" if local_name else "give its path"
    try:
        return download(remote, f"Try again, or fetch it another way and {how}.")
    except DownloadError as error:
        path = hub_cache.find(remote, lenient=True)
        if not path:
            raise
        if update:
            print(f"The cached copy was not updated. {error}", file=sys.stderr)
        return path


def demo_folder() -> Path:
    return Path(harness_models.__file__).with_name(DEMO)


def own_tokenizer_path(weights: Path) -> Path:
    """Return the path, beside a model's file, at which its tokenizer is looked for first."""
    return weights.with_name(f"{weights.stem}.tokenizer.bin")


def _locate(text: str, update: bool) -> ModelSource:
    path, remote = expand_user(text), parse_name(text)
    bare, name = path.name == text, str(remote or text)
    names = dict.fromkeys([text, name])
    candidates = _in_search_folders(names) if bare or remote else [path.absolute()]
    candidates = list(map(runs.linked, candidates))
    if found := _first_model(candidates):
        return ModelSource(
            path.name if path.name in runs.LINKS else found.name, runs.model_of(found)
        )

    if text == DEMO:
        return ModelSource(DEMO, demo_folder())
    model = load_catalogue().find(name) if bare or remote else None
    if model:
        local_name = model.weights.name or model.weights.repo
        own = _first_model(_in_search_folders(model.names))
        return ModelSource(model.name, own or fetch(model.weights, local_name, update))
    if folder := next(filter(Path.exists, candidates), None):
        return ModelSource(folder.name, folder)  # The reader will say which file it lacks.
    if remote:
        # A name whose first part is a local folder is a mistyped path, and stays off the network.
        if HUB_PREFIX.match(text) or not Path(path.parts[0]).is_dir():
            is_plain = remote.revision == MAIN and not remote.quant
            return ModelSource(name, fetch(remote, name if is_plain else None, update))
        if found := hub_cache.find(remote, lenient=True):
            return ModelSource(name, found)
    raise _unknown_name(text) if bare else _missing_path(path)


def _in_search_folders(names: Iterable[str]) -> list[Path]:
    return [folder / name for folder in search_folders() for name in names]


def _first_model(paths: Iterable[Path]) -> Path | None:
    """Return the first path that is a file or a model's folder, and not just any folder."""
    marks = (CONFIG, ADAPTER_CONFIG, runs.RECORD)
    return next((p for p in paths if p.is_file() or any((p / m).exists() for m in marks)), None)


def _joined(folders: Iterable[Path]) -> str:
    return ", ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))


def _unknown_name(name: str) -> CheckpointError:
    known = [alias for model in load_catalogue().models for alias in model.names]
    return CheckpointError(
        f"There is no model named {name} in the catalogue or in "
        f"{_joined(search_folders())}. {_suggest(name, known)}"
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


def _embeds_tokenizer(path: Path, metadata: Metadata | None) -> bool:
    if not is_gguf(path):
        return False
    kind = (metadata or read_header(path).metadata).get("tokenizer.ggml.model")
    return kind not in (None, "no_vocab", "none")


def _candidates(folder: Path, weights: Path) -> list[Path]:
    """List tokenizer files: those named after the model, then the usual names, then others."""
    usual = ("tokenizer.bin", *TOKENIZER_FILES)
    found = [*folder.glob("*tok*.bin"), *folder.glob("*tok*.model"), *folder.glob("tokenizer.json")]
    return sorted(
        (path for path in found if path.is_file() and not path.name.startswith(".")),
        key=lambda path: (
            path.name != own_tokenizer_path(weights).name,
            weights.stem not in path.stem,
            path.name not in usual,
            path.name,
        ),
    )


def _mismatch(path: Path, vocab_size: int) -> str | None:
    """Return why this file is not the model's tokenizer, or None if it fits."""
    if path.suffix == ".bin":
        count = count_tokens(path)
        if count is None and path.name == "tokenizer.bin":  # another must not quietly replace it
            raise TokenizerError(
                f"{path} is damaged. Download or export it again. {PASS_TOKENIZER}"
            )
        if count is None:
            return f"{path} is damaged or not a tokenizer."
        return None if count == vocab_size else f"{path} has {count:,} tokens."
    try:
        load_tokenizer(path, vocab_size)
    except TokenizerError as error:
        return str(error)
    return None


def _from_catalogue(file_name: str, vocab_size: int) -> Remote | None:
    catalogue = load_catalogue()
    model = catalogue.find(file_name)
    if model and model.tokenizer and model.config.vocab_size == vocab_size:
        return model.tokenizer
    return catalogue.default_tokenizers.get(vocab_size)
