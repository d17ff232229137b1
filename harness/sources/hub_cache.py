"""Finding a model in huggingface_hub's cache, without the network.

The layout is read here because importing that library takes longer than a small model's whole run.
Each repository has a folder, ``models--OWNER--NAME``, that holds:

    refs/REVISION           the commit that a branch or tag named when it was fetched
    snapshots/COMMIT/PATH   the files fetched so far, each of which appears only when whole
    trees/COMMIT.json       the listing of every file, which older programs did not store
    .no_exist/COMMIT/PATH   the files that were asked for and do not exist
    .verified/SHA256-MTIME  ours: an empty file for each file whose SHA-256 has been checked
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from harness.errors import CheckpointError
from harness.files.paths import expand_user
from harness.formats import embedding_spec, huggingface
from harness.formats.huggingface import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD, CONFIG, INDEX
from harness.formats.labels import LABELS_FILE
from harness.formats.weights_file import PICKLE_REMEDY
from harness.sources.catalogue import MAIN, Remote
from harness.tokenizer.config import CONFIG as TOKENIZER_CONFIG
from harness.tokenizer.config import (
    CONFIG_FILES,
    GENERATION_CONFIG,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
)
from harness.tokenizer.loading import TOKENIZER_FILES

COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# transformers fetches these only for a tokenizer that needs them.
_LEGACY_FILES = set(CONFIG_FILES) - {TOKENIZER_CONFIG, TEMPLATE_FILE}

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # as llama.cpp chooses from a repository of GGUF files


def find(remote: Remote, lenient: bool = False, hashes: bool = True) -> Path | None:
    """Return the cached model, file or adapter, if it is complete and of the right revision.

    ``lenient`` is for when the hub cannot be asked, and accepts one that only looks complete.
    ``hashes`` checks each SHA-256 that has not been checked before, whoever fetched the file.
    """
    if remote.url:
        path = assets_folder() / remote.name
        return path if path.is_file() else None
    found = (it.find(remote, lenient, hashes) for it in _candidates(remote, lenient))
    return next(filter(None, found), None)


def snapshots(repo: str) -> list[Snapshot]:
    """Return every cached commit, most recently fetched first."""
    folders = sorted(repo_folder(repo).glob("snapshots/*"), key=lambda it: -it.stat().st_mtime)
    return [Snapshot(repo, folder.name) for folder in folders]


class Snapshot:
    """One commit of a repository, of which any part may have been fetched."""

    def __init__(self, repo: str, commit: str) -> None:
        self.repo, self.commit, self.root = repo, commit, repo_folder(repo)
        self.folder = self.root / "snapshots" / commit

    @cached_property
    def listing(self) -> dict[str, Remote] | None:
        """Every file of the commit by its path. Only large files have a size and a SHA-256."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            tree = json.loads((self.root / "trees" / f"{self.commit}.json").read_bytes())
            return {
                path: Remote(path=path, size=it.get("lfs_size"), sha256=it.get("lfs_sha256"))
                for path, it in tree["files"].items()
            }
        return None

    def find(self, remote: Remote, lenient: bool, hashes: bool) -> Path | None:
        """Return the model's path, if every file that it needs is here and undamaged."""
        paths = self.listing or self._fetched_paths()
        try:
            chosen = choose_gguf(remote, paths)
            for path in needed_files(chosen, paths, self.folder):
                if not (self.folder / path).is_file():
                    if lenient and path.rpartition("/")[2] in _LEGACY_FILES:
                        continue
                    return None
                if self.integrity_error(remote.pin(path), hashes):
                    return None
        except CheckpointError:
            return None
        if self.listing or remote.is_file or remote.quant or self.has_legacy_links(remote):
            return self.folder / chosen.path
        is_whole = lenient if chosen.is_file else self._looks_whole(remote.path, lenient)
        return self.folder / chosen.path if is_whole else None

    def integrity_error(self, file: Remote, hashes: bool = True) -> str | None:
        """Say how a file differs from its size and hash in the catalogue, or else the listing."""
        listed = (self.listing or {}).get(file.path, file)
        size, sha256 = file.size or listed.size, file.sha256 or listed.sha256
        path = self.folder / file.path
        stamp = self.root / ".verified" / f"{sha256}-{int(path.stat().st_mtime)}"
        # In a read-only cache there is nowhere to remember the result, so the size must do.
        if not (hashes and sha256 and os.access(self.root, os.W_OK)) or stamp.exists():
            return integrity_error(path, size, None)
        problem = integrity_error(path, size, sha256)
        if not problem:
            with suppress(OSError):
                stamp.parent.mkdir(exist_ok=True)
                stamp.touch()
        return problem

    def has_legacy_links(self, remote: Remote) -> bool:
        """True if version 0.2 fetched all of this. It stored no ref or listing, but links."""
        links = assets_folder() / f"{self.repo.replace('/', '--')}@{remote.revision[:7]}"
        with suppress(OSError):
            same = [it.samefile(self.folder / it.name) for it in links.iterdir() if not it.is_dir()]
            return not remote.path and any(same) and all(same)
        return False

    def _fetched_paths(self) -> list[str]:
        return [it.relative_to(self.folder).as_posix() for it in self.folder.rglob("*")]

    def _looks_whole(self, subfolder: str, lenient: bool) -> bool:
        """Guess whether a folder is complete, when there is no listing to say what it lacks."""
        folder, absent = self.folder / subfolder, self.root / ".no_exist" / self.commit / subfolder

        def is_known(name: str) -> bool:
            return (folder / name).is_file() or (absent / name).exists()

        has_tokenizer = any((folder / name).is_file() for name in TOKENIZER_FILES)
        if lenient:
            if has_tokenizer:
                return is_known(TOKENIZER_CONFIG)
            return (folder / ADAPTER_CONFIG).is_file()
        if not (
            has_tokenizer and is_known(GENERATION_CONFIG) and (folder / TOKENIZER_CONFIG).is_file()
        ):
            return False
        has_template = b'"chat_template"' in (folder / TOKENIZER_CONFIG).read_bytes()
        return has_template or is_known(TEMPLATE_FILE)


def choose_gguf(remote: Remote, paths: Collection[str]) -> Remote:
    """If ``remote`` means one of a repository's GGUF files, return that file, or else itself."""
    names = _names_in(remote, paths)
    ggufs = [it for it in names if it.lower().endswith(".gguf")]
    has_safetensors = any(it.endswith(".safetensors") for it in names)
    if remote.is_file or (remote.quant is None and (has_safetensors or not ggufs)):
        return remote
    models = [it for it in ggufs if not re.search("mmproj|imatrix", it)]
    matches = (
        [it for it in models if re.search(rf"(^|[-._/]){re.escape(quant)}([-.]|$)", it, re.I)]
        for quant in ([remote.quant] if remote.quant else DEFAULT_QUANTS)
    )
    found = next(filter(None, matches), models if len(models) == 1 and not remote.quant else [])
    if not found:
        wanted = remote.quant or " or ".join(DEFAULT_QUANTS)
        advice = f"Name one of those, as in {remote.repo}/{ggufs[0]}." if ggufs else ""
        raise CheckpointError(
            f"{remote.repo} has no {wanted} file. Its GGUF files are: "
            f"{', '.join(ggufs[:30]) or 'none'}. {advice or 'Name a repository that has some.'}"
        )
    # Of model-Q4_K_M and model-UD-Q4_K_M, the shorter is the plain one.
    return remote._replace(path=_inside(remote, min(found, key=len)), quant=None)


def needed_files(remote: Remote, paths: Collection[str], snapshot: Path) -> Iterator[str]:
    """Yield the repository paths that running the model needs, with the weights last.

    Each must be in ``snapshot`` before the next is asked for, since an index names the shards.
    """
    if remote.is_file:
        if remote.path not in paths:
            raise CheckpointError(f"{remote.repo} has no file {remote.path}. Check the name.")
        yield remote.path
        return
    names = _names_in(remote, paths)
    is_adapter = ADAPTER_CONFIG in names
    if not (is_adapter or CONFIG in names):
        raise CheckpointError(
            f"{remote} has no {CONFIG}, so it is not a Hugging Face model or adapter. Choose a "
            "repository with safetensors or GGUF weights, or give the URL of a llama2.c file."
        )
    if is_adapter and ADAPTER_WEIGHTS not in names:
        raise CheckpointError(f"{remote} has no {ADAPTER_WEIGHTS}. {PICKLE_REMEDY}")
    # These come first, since they say whether config.json needs to describe a head.
    yield from (_inside(remote, it) for it in names if embedding_spec.FILES.fullmatch(it))
    yield from (_inside(remote, it) for it in (CONFIG, ADAPTER_CONFIG) if it in names)
    is_model = not is_adapter or huggingface.holds_model(names)
    weights = [huggingface.weights_entry(names, remote)] if is_model else []
    tokenizer = [it for it in TOKENIZER_FILES if it in names][:1]
    templates = [it for it in names if re.fullmatch(rf"{TEMPLATES_FOLDER}/[\w-]+\.jinja", it)]
    known = (GENERATION_CONFIG, *CONFIG_FILES, BASE_RECORD, LABELS_FILE)
    settings = [it for it in known if it in names]
    adapter = [ADAPTER_WEIGHTS] if is_adapter else []
    yield from (
        _inside(remote, it) for it in (*tokenizer, *settings, *templates, *adapter, *weights)
    )
    if weights == [INDEX]:
        shards = huggingface.shard_names(snapshot / remote.path / INDEX)
        yield from (_inside(remote, it) for it in shards)


def integrity_error(path: Path, size: int | None, sha256: str | None) -> str | None:
    found = path.stat().st_size
    if size not in (None, found):
        return f"is {found:,} bytes, but should be {size:,}"
    if sha256:
        import hashlib

        with path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        if digest != sha256:
            return f"has the SHA-256 {digest}, but should have {sha256}"
    return None


def cache_folder() -> Path:
    return _folder("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", default=_home() / "hub")


def assets_folder() -> Path:
    """Return the folder for files that were downloaded from a plain URL."""
    return _home() / "assets" / "llama-harness" / "v1"


def repo_folder(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


def repo_of(path: Path | str) -> str | None:
    """Return the repository of a path in a snapshot, even if the cache is another machine's."""
    found = re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]", os.fspath(path))
    return f"{found[1]}/{found[2]}" if found else None


def commit_of(path: Path) -> str | None:
    """Return the commit of the snapshot that a path lies in."""
    return next(filter(COMMIT.fullmatch, path.parts), None) if repo_of(path) else None


def is_offline() -> bool:
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return value.upper() in ("1", "ON", "YES", "TRUE")


def _candidates(remote: Remote, lenient: bool) -> Iterator[Snapshot]:
    """Yield the snapshots that may hold this revision, best first."""
    refs = repo_folder(remote.repo) / "refs"
    commits = [_read_ref(refs / remote.revision) or remote.revision]
    if lenient and (remote.pins or remote.sha256):  # With known hashes, main's files will do too.
        commits.append(_read_ref(refs / MAIN))
    yield from (Snapshot(remote.repo, it) for it in commits if COMMIT.fullmatch(it))
    named = set(map(_read_ref, refs.rglob("*")))
    for it in snapshots(remote.repo) if remote.revision == MAIN else ():
        # A snapshot with neither ref nor listing was fetched by commit, by an older program.
        is_orphan = it.commit not in named and it.listing is None
        if it.has_legacy_links(remote) or (lenient and is_orphan):
            yield it


def _read_ref(ref: Path) -> str:
    with suppress(OSError):
        return ref.read_text(errors="replace").strip()
    return ""


def _folder(*variables: str, default: Path) -> Path:
    named = next(filter(None, map(os.environ.get, variables)), default)
    return Path(os.path.expandvars(expand_user(named))).absolute()


def _home() -> Path:
    return _folder(
        "HF_HOME", default=_folder("XDG_CACHE_HOME", default=Path("~/.cache")) / "huggingface"
    )


def _names_in(folder: Remote, paths: Collection[str]) -> list[str]:
    start = _inside(folder, "")
    return sorted(it.removeprefix(start) for it in paths if it.startswith(start))


def _inside(folder: Remote, name: str) -> str:
    return f"{folder.path}/{name}" if folder.path else name
