"""A model as it lies on disk, before any backend has loaded it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from harness.checkpoint import Checkpoint
from harness.errors import HarnessError, TokenizerError
from harness.files.paths import from_home
from harness.formats import read_checkpoint
from harness.formats.huggingface import ADAPTER_CONFIG, CONFIG, folder_of
from harness.sources import locate_model, locate_tokenizer
from harness.sources.models import ModelSource
from harness.sources.tokenizers import NeedsDownload
from harness.text.loading import FOLDER_FILES, load_tokenizer
from harness.text.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]

ATTEMPTS = 20  # at reading a model that is being replaced, as a run's is while it trains


class ModelTokenizer:
    """Read at once, since the files may change. Only a fault or a download waits for first use."""

    def __init__(
        self, source: ModelSource, vocab_size: int, given: PathLike | None, base: Path | None = None
    ) -> None:
        self.source, self._vocab_size, self._base = source, vocab_size, base
        self._found: tuple[Path, Tokenizer] | None = None
        self._fault: str | None = None
        self.located: Path | None = None  # even if it does not load
        if given is not None:
            self._load(from_home(given))
            return
        try:
            self._load(locate_tokenizer(source, vocab_size, download=False))
        except NeedsDownload:
            pass
        except TokenizerError as error:
            self._fault = str(error)

    def get(self) -> tuple[Path, Tokenizer]:
        if self._fault:
            raise TokenizerError(self._fault)
        return self._found or self._load(locate_tokenizer(self.source, self._vocab_size))

    def _load(self, path: Path) -> tuple[Path, Tokenizer]:
        self.located = path
        model = folder_of(self.source.weights) or self.source.weights
        self._found = path, load_tokenizer(path, self._vocab_size, model=model, base=self._base)
        return self._found


class ModelFiles:
    """Cheap to open, so that a wrong tokenizer or prompt is refused before gigabytes are read.

    An adapter is merged as the weights are read. Its folder alone stands for it and its base.
    """

    checkpoint: Checkpoint
    own_tokenizer: ModelTokenizer

    def __init__(
        self,
        name: PathLike,
        tokenizer: PathLike | None = None,
        adapter: PathLike | None = None,
        depth: int = 0,
    ) -> None:
        for attempts_left in reversed(range(ATTEMPTS)):
            self.source = locate_model(name)
            before = _identity(self.source)
            try:
                self._read(tokenizer, adapter, depth)
            except HarnessError:
                if not attempts_left or _identity(locate_model(name)) == before:
                    raise
            else:
                if _identity(locate_model(name)) == before:
                    return

    def _read(self, tokenizer: PathLike | None, adapter: PathLike | None, depth: int) -> None:
        weights, words_from, base_name = self.source.weights, self.source, self.source.name
        beneath = None  # the model whose tokenizer an adapter's replaces
        self.paths, folders = [weights], []  # all that it is read from, and its adapters
        if (weights / ADAPTER_CONFIG).is_file() and not (weights / CONFIG).exists():
            from harness.sources.adapters import base_of

            base = ModelFiles(base_of(weights, depth), depth=depth + 1)
            self.checkpoint, base_name = base.checkpoint, base.source.name
            words_from, folders = base.own_tokenizer.source, [weights]
            self.paths += base.paths
        else:
            self.checkpoint = read_checkpoint(weights)
        for folder in [*folders, *filter(None, [adapter])]:
            from harness.sources.adapters import adapter_folder, with_adapter

            self.paths.append(found := adapter_folder(folder))
            self.checkpoint = with_adapter(self.checkpoint, base_name, found)
            if any((found / each).exists() for each in FOLDER_FILES):  # with its template
                beneath, words_from = words_from.weights, ModelSource(self.source.name, found)
        self.config = self.checkpoint.config
        self.own_tokenizer = ModelTokenizer(words_from, self.config.vocab_size, tokenizer, beneath)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.own_tokenizer.get()[1]


def _identity(source: ModelSource) -> tuple[str, int]:
    """It changes when a run saves another checkpoint, or a folder takes this one's place."""
    path = os.path.realpath(folder_of(source.weights) or source.weights)
    with suppress(OSError):
        return path, Path(path).stat().st_ino
    return path, 0
