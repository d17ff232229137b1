"""Tokenising whole blocks, much faster than a prompt's encoder would and to the same ids."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from harness.text.merging import MergingTokenizer
from harness.text.tokenizer import SPACE_MARK, Tokenizer
from harness.text.vocabulary import BYTE_PIECES, Kind, Vocabulary
from harness.training.data.documents import START

Ids = NDArray[np.int32]
N_CODE_POINTS = 0x110000


def encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Ids]:
    """Each block's ids, with BOS, if there is one, for START. Special tokens' names stay text."""
    if not isinstance(tokenizer, MergingTokenizer):
        return _by_document(blocks, tokenizer)
    vocabulary = tokenizer.vocabulary
    if all(len(piece) == 1 for piece in vocabulary.ids_of(Kind.NORMAL)):
        return map(_character_encoder(vocabulary), blocks)
    return map(_merging_encoder(tokenizer), blocks)


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _by_document(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Ids]:
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    last: list[int] = []  # the token before a block, so that it is not encoded as a start
    for block in blocks:
        rest, *documents = block.split(START)
        ids = tokenizer.encode_parts([*last, rest])[len(last) :]
        for document in documents:
            ids += bos + tokenizer.encode_parts([document])
        last = ids[-1:] or last
        yield np.array(ids, np.int32)


def _character_encoder(vocabulary: Vocabulary) -> Callable[[str], Ids]:
    byte_ids = np.array(list(map(vocabulary.ids_of(Kind.BYTE).get, BYTE_PIECES)), np.int32)
    table = np.full(N_CODE_POINTS, -1, np.int32)  # -1 where a character takes several bytes
    table[:128] = byte_ids[:128]
    for piece, token in vocabulary.ids_of(Kind.NORMAL).items():
        table[ord(piece.replace(SPACE_MARK, " "))] = token
    table[ord(START)] = vocabulary.bos_id

    def encode(block: str) -> Ids:
        text = block.replace(START, START + " ").replace(SPACE_MARK, " ")
        ids = table.take(code_points(text))
        if ids.min() >= 0:
            return ids
        data = np.frombuffer(text.encode(), np.uint8)
        is_first = data & 0xC0 != 0x80
        ids = ids[np.cumsum(is_first) - 1]  # for each byte, its character's id
        return np.where(ids < 0, byte_ids[data], ids).compress(is_first | (ids < 0))

    return encode


def _merging_encoder(tokenizer: MergingTokenizer) -> Callable[[str], Ids]:
    import tokenizers

    from harness.text.pipelines import merging_model

    library = tokenizers.Tokenizer(tokenizers.models.BPE(**merging_model(tokenizer.vocabulary)))
    if tokenizer.splits_words:  # and the library then remembers each word's ids
        word = tokenizers.Regex(f"{SPACE_MARK}*[^{SPACE_MARK}]+")
        library.pre_tokenizer = tokenizers.pre_tokenizers.Split(word, "isolated")
    bos = [tokenizer.vocabulary.bos_id]

    def encode(block: str) -> Ids:
        texts = block.replace(START, START + " ").replace(" ", SPACE_MARK).split(START)
        ids = chain.from_iterable(
            bos + encoding.ids for encoding in library.encode_batch_fast(texts)
        )
        return np.fromiter(ids, np.int32)[1:]

    return encode
