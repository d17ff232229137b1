"""Choosing a run's tokenizer: loading or training one, and saving the run's own copy."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from harness.chat.template import ChatTemplate, chat_ids
from harness.data.documents import N_CODE_POINTS, START, code_points
from harness.errors import TokenizerError, UsageError
from harness.files.atomic import partial_path
from harness.files.paths import expand_user
from harness.sources import runs
from harness.tokenizer.base import BYTE_PIECES, SPACE_MARK, Tokenizer, Vocabulary, is_chat_model
from harness.tokenizer.bpe import BPETokenizer
from harness.tokenizer.config import CONFIG
from harness.tokenizer.llama2c import FIXED_KINDS, kind_of
from harness.tokenizer.saving import save_tokenizer
from harness.training.data.versions import RULES
from harness.training.settings import DataSettings

MAX_CHARACTERS = 4096  # Rarer ones are spelt in bytes.
BPE_SIZES = range(300, 100_001)
BPE_SAMPLE = 4_000_000  # characters
_SENTENCE = re.compile(f"[^\n{START}]{{1,1000}}")  # SentencePiece skips long sentences.


class TokenizerChoice:
    """``existing`` is the tokenizer that was given, saved earlier or named. If None, train one."""

    def __init__(self, settings: DataSettings, folder: Path, given: Tokenizer | None) -> None:
        self.existing, self.notes = given, list[str]()
        self._settings, self._folder, self._bpe_size = settings, folder, 0
        self._unsaved: Path | None = None  # the folder in which it is still to be saved
        if given is not None:
            return
        setting, load = settings.tokenizer, RULES[settings.data_rules].load_tokenizer
        if re.fullmatch("bpe(:.*)?", setting):
            self._bpe_size = _bpe_size(setting)
        home = folder / f"tokenizer-{hashlib.sha256(ascii(setting).encode()).hexdigest()[:8]}"
        if (home / CONFIG).exists():
            self.existing = load(home)
            return
        self._unsaved = home
        if setting != "char" and not self._bpe_size:
            path = expand_user(setting)
            if not path.exists():
                raise UsageError(
                    f"--tokenizer {setting} is not char, bpe:SIZE or a path that exists. "
                    "Give one of those."
                )
            self.existing = load(runs.model_of(runs.linked(path)))

    def train(self, blocks: Iterator[str], n_characters: int) -> Tokenizer:
        if not self._bpe_size:
            return BPETokenizer(_character_vocabulary(blocks))
        return BPETokenizer(_train_bpe(blocks, n_characters, self._bpe_size))

    def save(self, tokenizer: Tokenizer, for_chats: bool) -> Tokenizer:
        """Save the run's copy, and return it as checkpoints will hold it, with the template."""
        if tokenizer.vocab_size < self._bpe_size:
            self.notes.append(
                f"The text yields {tokenizer.vocab_size:,} of the {self._bpe_size:,} tokens."
            )
        if self._unsaved:
            self._unsaved.mkdir(exist_ok=True)
            save_tokenizer(self._unsaved, tokenizer)
        choice = self._settings.template
        if for_chats and not choice and not is_chat_model(tokenizer):
            self.notes.append("There is no chat template, so Llama 2's is used. See --template.")
        if not (RULES[self._settings.data_rules].saves_template and (for_chats or choice)):
            return tokenizer
        templated = ChatTemplate(tokenizer, choice).tokenizer_with_template()
        if templated is not tokenizer or self._unsaved:
            templated = as_saved(templated, self._folder, self._settings)
        if choice:  # This also refuses a broken template, which plain text would never use.
            first, *_ = chat_ids(templated, [{"role": "user", "content": "Hi"}])
            if templated.adds_bos and first != templated.bos_id:
                self.notes.append(
                    "The template writes no BOS, but llama.cpp will add one. "
                    "To be prompted alike there, start it with {{ bos_token }}."
                )
        return templated


def as_saved(tokenizer: Tokenizer, scratch: Path, settings: DataSettings) -> Tokenizer:
    """Save the tokenizer and load it again, to get exactly the one that a resume will have."""
    with partial_path(scratch, folder=True) as folder:
        save_tokenizer(folder, tokenizer)
        return RULES[settings.data_rules].load_tokenizer(folder, tokenizer.vocab_size)


def _character_vocabulary(blocks: Iterable[str]) -> Vocabulary:
    """Give the commonest characters a token each. Control characters keep their byte tokens."""
    counts = np.zeros(N_CODE_POINTS, np.int64)
    for block in blocks:
        found = np.bincount(code_points(block))
        counts[: len(found)] += found
    counts[: ord(" ") + 1] = counts[ord(SPACE_MARK)] = 0
    present = np.flatnonzero(counts)
    commonest = present[np.argsort(-counts[present], kind="stable")][: MAX_CHARACTERS - 1]
    return _llama_vocabulary([SPACE_MARK, *map(chr, np.sort(commonest))])


def _bpe_size(setting: str) -> int:
    digits = setting.partition(":")[2]
    if not re.fullmatch("[0-9]{1,9}", digits) or int(digits) not in BPE_SIZES:
        raise TokenizerError(
            f"--tokenizer {setting} needs a size from {BPE_SIZES[0]} to {BPE_SIZES[-1]:,}, "
            "as in bpe:1024."
        )
    return int(digits)


def _train_bpe(blocks: Iterable[str], n_characters: int, size: int) -> Vocabulary:
    """Have SentencePiece learn up to ``size`` tokens, from blocks spread evenly over the text."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    stride = -(-n_characters // BPE_SAMPLE)
    sample = [block for index, block in enumerate(blocks) if index % stride == 0]
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(line for block in sample for line in _SENTENCE.findall(block)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9995,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            num_threads=1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        raise TokenizerError(
            f"bpe:{size} has no room for this text's characters. Use bpe:{needed[1]} or more."
            if needed
            else f"No BPE vocabulary can be learnt from this text ({error}). Use --tokenizer char."
        ) from None
    learnt = SentencePieceProcessor(model_proto=model.getvalue())
    return _llama_vocabulary(
        learnt.id_to_piece(list(range(len(FIXED_KINDS), learnt.get_piece_size())))
    )


def _llama_vocabulary(pieces: list[str]) -> Vocabulary:
    """Put Llama 2's special and byte tokens before the pieces. Earlier pieces merge first."""
    return Vocabulary(
        ["<unk>", "<s>", "</s>", *BYTE_PIECES, *pieces],
        [0.0] * len(FIXED_KINDS) + [float(-rank) for rank in range(len(pieces))],
        [*FIXED_KINDS, *map(kind_of, pieces)],
    )
