"""Which tokenizer a run uses, and the copy that it keeps."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.files.paths import from_home
from harness.text.description import CONFIG
from harness.text.loading import load_tokenizer
from harness.text.merging import MergingTokenizer
from harness.text.saving import save_tokenizer
from harness.text.tokenizer import Tokenizer
from harness.training.data import vocabularies


class TokenizerChoice:
    """The tokenizer that was handed over, kept from an earlier call, named, or is to be made."""

    def __init__(self, setting: str, folder: Path, given: Tokenizer | None) -> None:
        self.existing, self.bpe_size = given, 0
        self._home: Path | None = None  # where it is still to be saved
        if given is not None:
            return
        if re.fullmatch("bpe(:.*)?", setting):
            self.bpe_size = vocabularies.bpe_size(setting)
        home = folder / f"tokenizer-{hashlib.sha256(ascii(setting).encode()).hexdigest()[:8]}"
        if (home / CONFIG).exists():
            self.existing = load_tokenizer(home)
            return
        self._home = home
        if setting != "char" and not self.bpe_size:
            path = from_home(setting)
            if not path.exists():
                raise UsageError(
                    f"--tokenizer {setting} is not char, bpe:SIZE or a path that exists. "
                    "Give one of those."
                )
            self.existing = load_tokenizer(path)

    def make(self, blocks: Iterator[str], n_characters: int) -> Tokenizer:
        if not self.bpe_size:
            return MergingTokenizer(vocabularies.characters(blocks))
        learnt = vocabularies.byte_pairs(blocks, n_characters, self.bpe_size)
        return MergingTokenizer(learnt)

    def keep(self, tokenizer: Tokenizer) -> None:
        if self._home:
            self._home.mkdir(exist_ok=True)
            save_tokenizer(self._home, tokenizer)
