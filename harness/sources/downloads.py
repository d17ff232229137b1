"""Fetching files and checking them. Slow to import, so imported only when something is missing.

A download enters the store by one rename, after every check, so whatever is there is whole.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from harness.errors import CheckpointError, DownloadError, HarnessError
from harness.files.partial import partial_path
from harness.formats import huggingface
from harness.formats.huggingface_config import read_config
from harness.sources import places
from harness.sources.catalogue import RemoteFile, RemoteFolder
from harness.system.file_system import link_or_copy, replace
from harness.text.description import OTHER_TEMPLATES
from harness.text.loading import FOLDER_FILES
from harness.text.settings import COMPANIONS, GENERATION

TIMEOUT_SECONDS = 30


def download_file(file: RemoteFile) -> Path:
    url, manual = _url(file), places.manual_path(file)
    remedy = f"Try again, or fetch it another way and save it as {manual}."
    with _explained(url, remedy), _staged(file) as staged:
        if file.url:
            _fetch_url(file, staged)
        else:
            _link(staged, _fetch_from_hub(file), places.stored_path(file))
    return places.stored_path(file)


def download_folder(folder: RemoteFolder) -> Path:
    """Fetch what running needs, cheapest first, so that a model we cannot run is refused early."""
    url = f"{constants.ENDPOINT}/{folder.repo}"
    remedy = (
        f"There is no local folder {folder.repo} either. Check the name and try again, or put its "
        f"config.json, safetensors and tokenizer files in {places.manual_path(folder)}."
    )
    with _explained(url, remedy), _staged(folder) as staged:
        staged.mkdir()
        names = hub.HfApi().list_repo_files(folder.repo, revision=folder.revision)
        ggufs = [name for name in names if name.endswith(".gguf")]
        if ggufs and not any(name.endswith(".safetensors") for name in names):
            raise CheckpointError(
                f"{url} holds GGUF files: {', '.join(ggufs[:30])}. "
                f"Name one, as in {folder.repo}/{ggufs[0]}."
            )
        if huggingface.CONFIG not in names:
            raise CheckpointError(
                f"{url} has no {huggingface.CONFIG}, so it is not a Hugging Face Llama. Choose a "
                "repository with safetensors weights, or download a llama2.c file and name it."
            )
        # One commit for every file, even if the branch moves meanwhile.
        commit = hub.get_hf_file_metadata(_url(folder.file(huggingface.CONFIG))).commit_hash
        snapshot = folder._replace(revision=commit or folder.revision)

        def fetch(name: str) -> Path:
            path = _fetch_from_hub(snapshot.file(name))
            (staged / name).parent.mkdir(exist_ok=True)
            _link(staged / name, path, places.stored_path(folder) / name)
            return path

        read_config(fetch(huggingface.CONFIG))
        entry = fetch(huggingface.weights_entry(names, url))
        shards = huggingface.shard_names(entry) if entry.name == huggingface.INDEX else []
        tokenizer = [name for name in FOLDER_FILES if name in names][:1]
        templates = [n for n in names if re.fullmatch(rf"{OTHER_TEMPLATES}/[\w-]+\.jinja", n)]
        settings = [name for name in (GENERATION, *COMPANIONS) if name in names]
        for name in [*shards, *tokenizer, *settings, *templates]:
            fetch(name)
    return places.stored_path(folder)


def _link(link: Path, target: Path, final: Path) -> None:
    """Relative to where it will lie, so that Hugging Face's home can be moved as a whole."""
    home = places.store().parents[2].resolve()
    target, folder = target.parent.resolve() / target.name, final.parent.resolve()
    together = target.is_relative_to(home) and folder.is_relative_to(home)
    link_or_copy(link, target, os.path.relpath(target, folder) if together else None)


def _url(file: RemoteFile) -> str:
    return file.url or hub.hf_hub_url(
        file.repo, file.name, subfolder=file.folder, revision=file.revision
    )


def _fetch_from_hub(file: RemoteFile) -> Path:
    # Asking first also fails at once when the hub is out of reach; a download would keep retrying.
    metadata = hub.get_hf_file_metadata(_url(file))
    # For a large file the hub's ETag is its SHA-256. For a small one it is git's name for it.
    announced = metadata.etag if re.fullmatch("[0-9a-f]{64}", metadata.etag or "") else None
    path = Path(
        hub.hf_hub_download(file.repo, file.name, subfolder=file.folder, revision=file.revision)
    ).absolute()
    _check(path, file._replace(size=file.size or metadata.size, sha256=file.sha256 or announced))
    return path


def _fetch_url(file: RemoteFile, path: Path) -> None:
    if constants.HF_HUB_OFFLINE:
        raise errors.OfflineModeIsEnabled
    with (
        urllib.request.urlopen(file.url, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as output,
        # disable=None draws only on a terminal, as the hub's own bars do.
        tqdm.wrapattr(output, "write", file.size, desc=file.name, disable=None) as counted,
    ):
        shutil.copyfileobj(response, counted)
        output.flush()
        os.fsync(output.fileno())  # or a power cut could leave the name without the contents
    _check(path, file)


def _check(path: Path, file: RemoteFile) -> None:
    """Delete a damaged file, from the hub's cache too, so that the next try starts afresh."""
    size = path.stat().st_size
    digest = _sha256(path)
    if file.size not in (None, size):
        fault = f"is {size:,} bytes, but should be {file.size:,}"
    elif file.sha256 not in (None, digest) and file.sha256 != _sha256(path, b"blob %d\0" % size):
        fault = f"has the SHA-256 {digest}, but should have {file.sha256}"
    else:
        return
    path.resolve().unlink()
    path.unlink(missing_ok=True)
    raise ValueError(f"{file.name} {fault}, so it was discarded")


def _sha256(path: Path, prefix: bytes = b"") -> str:
    """git, in a repository that uses SHA-256, hashes a file after a prefix."""
    with path.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.sha256(prefix)).hexdigest()


@contextmanager
def _staged(remote: RemoteFile | RemoteFolder) -> Iterator[Path]:
    """A path to fill, which moves into the store if the block ends well."""
    destination = places.stored_path(remote)
    places.store().mkdir(parents=True, exist_ok=True)
    with partial_path(places.store(), folder=True) as scratch:
        staged = Path(scratch, "new")
        yield staged
        if places.downloaded(remote):  # another process finished first
            return
        if destination.is_dir():  # its links lead nowhere
            replace(destination, Path(scratch, "old"))
        replace(staged, destination)


@contextmanager
def _explained(url: str, remedy: str) -> Iterator[None]:
    """Turn any failure into one message. The hub's transports share no base class of errors."""
    if sys.stderr.isatty():
        print(f"Downloading {url}", file=sys.stderr)
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:
        raise DownloadError(f"Cannot download {url}: {_cause(error)}. {remedy}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on that site and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and needs HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the server answered {error.response.status_code} {error.response.reason_phrase}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
