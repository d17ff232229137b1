"""Where models are looked for, and where downloads are kept. Nothing here uses the network."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from harness.files.paths import from_home
from harness.sources.catalogue import RemoteFile, RemoteFolder


def search_folders() -> list[Path]:
    """The user's own folders, in the order in which they are searched."""
    named = os.environ.get("HARNESS_MODELS")
    folders = [Path(), Path("models"), *([from_home(named)] if named else [])]
    return [folder.absolute() for folder in folders]


def store() -> Path:
    """The folder of downloads that passed their checks, mostly links into the hub's cache.

    It lies in Hugging Face's home, which is worked out here because importing huggingface_hub
    takes longer than a small model's whole run.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = os.path.expandvars(from_home(os.environ.get("HF_HOME") or cache / "huggingface"))
    return Path(home).absolute() / "assets" / "llama-harness" / "v1"


def stored_path(remote: RemoteFile | RemoteFolder) -> Path:
    if isinstance(remote, RemoteFile):
        return store() / remote.local_name.replace("/", "--")
    return store() / f"{remote.repo.replace('/', '--')}@{remote.revision[:7]}"


def downloaded(remote: RemoteFile | RemoteFolder) -> Path | None:
    """The stored copy, unless it is absent or the cache that it links into was cleared."""
    path = stored_path(remote)
    files = list(path.iterdir()) if path.is_dir() else [path]
    return path if files and all(file.exists() for file in files) else None


def manual_path(remote: RemoteFile | RemoteFolder) -> Path:
    """Where to tell someone to put what could not be downloaded."""
    return search_folders()[-1] / (
        remote.local_name if isinstance(remote, RemoteFile) else remote.repo
    )


def listed(folders: Iterable[Path]) -> str:
    return ", ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
