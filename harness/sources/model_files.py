"""A model as it lies on disk, before any backend has loaded it."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

from harness.files.paths import from_home
from harness.formats import read_checkpoint
from harness.sources import locate_model, locate_tokenizer
from harness.text.loading import load_tokenizer
from harness.text.tokenizer import Tokenizer

PathLike = str | os.PathLike[str]


class ModelFiles:
    """Cheap to open, so that a wrong tokenizer or prompt is refused before gigabytes are read."""

    def __init__(self, name: PathLike, tokenizer: PathLike | None = None) -> None:
        self.source = locate_model(name)
        self.checkpoint = read_checkpoint(self.source.weights)
        self.config = self.checkpoint.config
        self.given_tokenizer = tokenizer
        if tokenizer is not None:
            self.tokenizer_path = from_home(tokenizer)
            self.tokenizer = load_tokenizer(self.tokenizer_path, self.config.vocab_size)

    @cached_property
    def tokenizer_path(self) -> Path:
        return locate_tokenizer(self.source, self.config.vocab_size)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer_path, self.config.vocab_size)
