"""Making a tokenizer, in SentencePiece's layout: unknown, BOS, EOS, 256 bytes, then pieces."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable

import numpy as np

from harness.errors import TokenizerError
from harness.text.llama2c import FIXED_KINDS, kind_of
from harness.text.tokenizer import SPACE_MARK
from harness.text.vocabulary import BYTE_PIECES, Vocabulary
from harness.training.data.documents import START
from harness.training.data.encoding import N_CODE_POINTS, code_points

MOST_CHARACTERS = 4096  # rarer ones are spelt in bytes
BPE_SIZES = range(300, 100_001)
BPE_SAMPLE = 4_000_000  # characters
_SENTENCE = re.compile(f"[^\n{START}]{{1,1000}}")  # the library skips long ones


def characters(blocks: Iterable[str]) -> Vocabulary:
    """A piece for each of the commonest characters. Control characters keep their byte's token."""
    counts = np.zeros(N_CODE_POINTS, np.int64)
    for block in blocks:
        found = np.bincount(code_points(block))
        counts[: len(found)] += found
    counts[: ord(" ") + 1] = counts[ord(SPACE_MARK)] = 0
    present = np.flatnonzero(counts)
    commonest = present[np.argsort(-counts[present], kind="stable")][: MOST_CHARACTERS - 1]
    return _in_layout([SPACE_MARK, *map(chr, np.sort(commonest))])


def bpe_size(setting: str) -> int:
    digits = setting.partition(":")[2]
    if not re.fullmatch("[0-9]{1,9}", digits) or int(digits) not in BPE_SIZES:
        raise TokenizerError(
            f"--tokenizer {setting} needs a size from {BPE_SIZES[0]} to {BPE_SIZES[-1]:,}, "
            "as in bpe:1024."
        )
    return int(digits)


def byte_pairs(blocks: Iterable[str], n_characters: int, size: int) -> Vocabulary:
    """Up to ``size`` tokens, learnt by SentencePiece from blocks spread evenly over the text."""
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
    return _in_layout(learnt.id_to_piece(list(range(len(FIXED_KINDS), learnt.get_piece_size()))))


def _in_layout(pieces: list[str]) -> Vocabulary:
    """Earlier pieces merge first."""
    return Vocabulary(
        ["<unk>", "<s>", "</s>", *BYTE_PIECES, *pieces],
        [0.0] * len(FIXED_KINDS) + [float(-rank) for rank in range(len(pieces))],
        [*FIXED_KINDS, *map(kind_of, pieces)],
    )
