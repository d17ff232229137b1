"""A model as it lies on disk, before any backend has loaded it."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.adapters import LowRank
from harness.checkpoint import Checkpoint
from harness.errors import CheckpointError, HarnessError, TokenizerError, UsageError
from harness.files.paths import expand_user
from harness.formats import read_checkpoint, read_embedding_spec
from harness.formats.embedding_spec import task_of
from harness.formats.huggingface import folder_of, is_adapter, is_model
from harness.formats.labels import read_labels
from harness.sources import hub_cache, locate_model, locate_tokenizer, runs
from harness.sources.resolve import ModelSource, NeedsDownload
from harness.tasks import Task, wrong_task
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.loading import TOKENIZER_FILES, Builder, Metadata, read_tokenizer

PathLike = str | os.PathLike[str]

ATTEMPTS = 20  # at reading a model that is being replaced, as a run's is while it trains
MAX_ADAPTER_DEPTH = 5  # adapters whose bases are adapters


class ModelFiles:
    """A model's lazy weights and its tokenizer. Opening is cheap, so mistakes are found early.

    Adapters are merged as the weights are read: the one that the model's folder holds, if any, and
    then those given. A folder with an adapter and no weights stands for it and its base.

    A model that is not for ``task`` is refused. With None, a model of any task opens.
    """

    checkpoint: Checkpoint
    own_tokenizer: ModelTokenizer
    task: Task

    def __init__(
        self,
        name: PathLike,
        tokenizer: PathLike | None = None,
        adapter: PathLike | Iterable[PathLike] | None = None,
        task: Task | None = "generate",
    ) -> None:
        given = [adapter] if isinstance(adapter, str | os.PathLike) else adapter or []
        adapters = list(filter(None, given))
        # If the model is replaced during the read, its files may not match, so read it again.
        for attempts_left in reversed(range(ATTEMPTS)):
            self.source = locate_model(name)
            before = _identity(self.source)
            is_snapshot = hub_cache.repo_of(self.source.weights)  # A snapshot is never replaced.
            try:
                self._read(os.fspath(name), tokenizer, adapters, task)
            except HarnessError:
                if is_snapshot or not attempts_left or _identity(locate_model(name)) == before:
                    raise
            else:
                if is_snapshot or _identity(locate_model(name)) == before:
                    return

    def _read(
        self, name: str, tokenizer: PathLike | None, adapters: list[PathLike], task: Task | None
    ) -> None:
        source, folders = self.source, list[Path]()
        if is_adapter(source.weights):
            name, source, folders = _split_adapters(name, source)
        self.checkpoint = read_checkpoint(source.weights)
        metadata = self.checkpoint.metadata
        self.embedding = read_embedding_spec(source.weights, self.checkpoint)
        self.task = task_of(self.checkpoint.config, self.embedding)
        if task not in (None, self.task):
            raise wrong_task(self.task, task)
        self.base = self.checkpoint  # Merging leaves this without the last adapter.
        if folders or adapters:
            if self.checkpoint.config.encoder:
                raise UsageError("An encoder takes no adapter. Merge it with PEFT first.")
            folders = self._merge(name, folders, adapters)
        self.config, self.paths = self.checkpoint.config, [source.weights, *folders]
        # Only the last training counts: an adapter with no labels hides those of its base.
        self.label_record = read_labels(self.paths[-1], metadata)
        base_weights = None  # set if an adapter's tokenizer replaces the model's
        for folder in folders:
            if folder != source.weights and any((folder / it).exists() for it in TOKENIZER_FILES):
                base_weights, source = (
                    base_weights or source.weights,
                    ModelSource(self.source.name, folder),
                )
        self.own_tokenizer = ModelTokenizer(
            source,
            self.config.vocab_size,
            tokenizer,
            base_weights,
            None if base_weights else metadata,
        )

    def _merge(self, base_name: str, own: list[Path], given: list[PathLike]) -> list[Path]:
        """Merge the model's own adapters and then the given ones. Returns all their folders."""
        from harness.sources.adapters import adapter_folder, with_adapter

        for folder in own:
            self.base = self.checkpoint
            self.checkpoint = with_adapter(self.checkpoint, base_name, folder)
        model, added = self.checkpoint, list[Path]()
        for folder in map(adapter_folder, given):
            if any(map(folder.samefile, added)):
                raise UsageError(f"The adapter {folder} is given twice. Give it once.")
            if not any(map(folder.samefile, own)):
                self.base, stacked = self.checkpoint, self.checkpoint if added else None
                self.checkpoint = with_adapter(model, base_name, folder, stacked)
                added.append(folder)
        return own + added

    def updates(self) -> dict[str, LowRank] | None:
        """The last adapter's updates of ``base``, or None if it can only be merged.

        That is so unless it changes only the matrices of mixers and of dense FFNs.
        """
        from harness.formats.peft import read_updates

        if len(self.paths) == 1:
            return None
        try:
            updates = read_updates(self.paths[-1], self.base.config)
        except CheckpointError:  # It holds whole tensors too.
            return None
        specs = self.base.config.tensor_specs()
        needs_merging = any(
            specs[name].role != "matrix" or "experts." in name or "ple_" in name for name in updates
        )
        return None if needs_merging else updates

    def without_last_adapter(self) -> ModelFiles:
        """The files of ``base``, but with this model's tokenizer."""
        files = copy.copy(self)
        files.checkpoint, files.config, files.paths = self.base, self.base.config, self.paths[:-1]
        return files

    @property
    def is_tuned_on_chats(self) -> bool:
        return any(map(runs.is_tuned_on_chats, self.paths))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.own_tokenizer.get()


class ModelTokenizer:
    """A model's tokenizer. Its files are read at once, because they may be replaced later.

    It is built on first use, which lets that overlap with loading the weights. A download, or the
    error if none is found, waits for ``get``: token ids need no tokenizer.
    """

    def __init__(
        self,
        source: ModelSource,
        vocab_size: int,
        given: PathLike | None,
        base: Path | None = None,
        metadata: Metadata | None = None,  # of the source, if it is a GGUF file
    ) -> None:
        self.source, self._vocab_size, self._base = source, vocab_size, base
        self._build: Builder | None = None
        self._tokenizer: Tokenizer | None = None
        self._error: str | None = None
        self.located: Path | None = None  # the tokenizer's path, even if it failed to load
        if given is not None:
            self._tokenizer = self._read(expand_user(given), metadata)()
            return
        try:
            self._build = self._read(
                locate_tokenizer(source, vocab_size, False, metadata), metadata
            )
        except NeedsDownload:
            pass
        except TokenizerError as error:
            self._error = str(error)

    def build(self) -> None:
        """Build the tokenizer if its files have been read. Any error is kept for ``get``."""
        if build := self._build:
            try:
                self._tokenizer = build()
            except TokenizerError as error:
                self._error = str(error)
            self._build = None

    def get(self) -> Tokenizer:
        self.build()
        if self._error:
            raise TokenizerError(self._error)
        if self._tokenizer is None:
            self._tokenizer = self._read(locate_tokenizer(self.source, self._vocab_size))()
        return self._tokenizer

    def _read(self, path: Path, metadata: Metadata | None = None) -> Builder:
        self.located = path
        model = folder_of(self.source.weights) or self.source.weights
        return read_tokenizer(path, self._vocab_size, model, self._base, metadata)


def _split_adapters(name: str, source: ModelSource) -> tuple[str, ModelSource, list[Path]]:
    """Follow an adapter's bases. Return the base model's name, its source and the adapters."""
    from harness.sources.adapters import base_of

    folders: list[Path] = []
    while is_adapter(source.weights):
        if len(folders) == MAX_ADAPTER_DEPTH:
            raise CheckpointError(
                f"{folders[-1]} is an adapter whose bases lead to no whole model. Name the base as "
                "the MODEL, and this with --adapter."
            )
        folders.insert(0, source.weights)
        if is_model(source.weights):
            break
        name = base_of(source.weights)
        source = locate_model(name)
    return name, source, folders


def _identity(source: ModelSource) -> tuple[str, int]:
    """Return a value that changes when a run saves a checkpoint or the folder is replaced."""
    path = os.path.realpath(folder_of(source.weights) or source.weights)
    with suppress(OSError):
        return path, Path(path).stat().st_ino
    return path, 0
