"""Downloading with huggingface_hub. It is slow to import, so this loads only for a download."""

from __future__ import annotations

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from harness.errors import CheckpointError, DownloadError, HarnessError
from harness.files.atomic import make_durable, partial_path, write_file
from harness.formats import huggingface, peft
from harness.formats.huggingface import read_config
from harness.sources import hub_cache
from harness.sources.catalogue import Remote
from harness.sources.hub_cache import Snapshot, choose_gguf, needed_files
from harness.system.files import replace

CONNECT_SECONDS = 10


def download(remote: Remote, remedy: str) -> Path:
    """Fetch what is missing. ``remedy`` says how else the user can supply it."""
    url = remote.url or f"{constants.ENDPOINT}/{remote.repo}"
    if remote.is_file and not remote.url:
        url = hub.hf_hub_url(remote.repo, remote.path, revision=remote.revision)
    try:
        _require_connection(url)
        if sys.stderr.isatty():
            print(f"Downloading {url}", file=sys.stderr)
        return _from_url(remote) if remote.url else _from_hub(remote)
    except HarnessError:
        raise
    except Exception as error:  # The hub's transports share no base class of errors.
        raise DownloadError(f"Cannot download {url}: {_cause(error)}. {remedy}") from error


def _require_connection(url: str) -> None:
    """Fail at once with no network, where the library would retry for half a minute."""
    with suppress(httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError):
        hub.get_session().head(url, timeout=CONNECT_SECONDS, follow_redirects=False)


def _from_hub(remote: Remote) -> Path:
    repo, cache = remote.repo, hub_cache.cache_folder()
    paths = hub.HfApi().list_repo_files(repo, revision=remote.revision)
    remote = choose_gguf(remote, paths)
    if re.search(r"-\d{5}-of-(?!00001)\d{5}\.gguf$", remote.path):
        raise CheckpointError(
            f"{remote} is one part of a split model. Download every part, and join them with "
            "llama.cpp's `llama-gguf-split --merge FIRST_PART WHOLE.gguf`."
        )
    # Every file comes from one commit, even if the branch moves meanwhile.
    first = hub.hf_hub_url(repo, next(needed_files(remote, paths, cache)), revision=remote.revision)
    commit = hub.get_hf_file_metadata(first, retry_on_errors=True).commit_hash or ""
    if not hub_cache.COMMIT.fullmatch(commit):
        raise ValueError("the server named no commit, so it is not a Hugging Face hub")
    _store_listing(repo, commit)
    snapshot = Snapshot(repo, commit)
    for path in needed_files(remote, paths, snapshot.folder):
        file = snapshot.folder / path
        if file.is_file() and snapshot.integrity_error(remote.pin(path)):
            _discard(file)
        hub.hf_hub_download(repo, path, revision=commit, cache_dir=cache)
        if problem := snapshot.integrity_error(remote.pin(path)):
            _discard(file)
            raise ValueError(f"{path} {problem}, so it was discarded")
        # What cannot be run is refused before any weights are fetched.
        if file.name == huggingface.ADAPTER_CONFIG:
            peft.read_adapter_config(file.parent)
        elif file == snapshot.folder / remote.path / huggingface.CONFIG and not _is_beside_adapter(
            path, paths
        ):
            read_config(file)
    if remote.revision != commit:  # This comes last, so that a failed update changes nothing.
        ref = snapshot.root / "refs" / remote.revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_file(ref, commit.encode())
    return snapshot.folder / remote.path


def _from_url(remote: Remote) -> Path:
    path = hub_cache.assets_folder() / remote.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path.parent) as partial:
        with partial.open("wb") as output:
            http_get(remote.url, output, displayed_filename=remote.name)
            make_durable(output)
        if problem := hub_cache.integrity_error(partial, remote.size, remote.sha256):
            raise ValueError(f"{remote.name} {problem}, so it was discarded")
        replace(partial, path)
    return path


def _store_listing(repo: str, commit: str) -> None:
    """Have the library cache the commit's list of files, which shows if a snapshot is complete."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    logger = logging.getLogger(hub.snapshot_download.__module__)
    logger.addFilter(is_wanted)
    try:
        hub.snapshot_download(
            repo,
            revision=commit,
            cache_dir=hub_cache.cache_folder(),
            allow_patterns=[],
            tqdm_class=_NoProgressBar,
        )
    finally:
        logger.removeFilter(is_wanted)


class _NoProgressBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _is_beside_adapter(config: str, paths: list[str]) -> bool:
    """A config.json beside an adapter may describe a quantised base, so it is not checked."""
    return config.removesuffix(huggingface.CONFIG) + huggingface.ADAPTER_CONFIG in paths


def _discard(file: Path) -> None:
    """Delete a cached file and its blob, or the next download would link to that again."""
    file.resolve().unlink()
    file.unlink(missing_ok=True)


def _cause(error: Exception) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        return _cause(error.__cause__)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and the cache holds no whole copy"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on that site and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such branch, tag or commit"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository or local folder, or it is private and needs HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        answer = f"the server answered {error.response.status_code} {error.response.reason_phrase}"
        return f"{answer}; wait, or set HF_TOKEN" if error.response.status_code == 429 else answer
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
