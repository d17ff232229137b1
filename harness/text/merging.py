"""SentencePiece's byte-pair encoding: merge the best-scoring neighbours until none is left."""

from __future__ import annotations

import re
from collections.abc import Mapping
from heapq import heapify, heappop, heappush

from harness.text.tokenizer import END_OF_TURN, SPACE_MARK, Tokenizer
from harness.text.vocabulary import BYTE_PIECES, Kind, Vocabulary, piece_bytes

_WORD = re.compile(f"{SPACE_MARK}*[^{SPACE_MARK}]+|{SPACE_MARK}+")


class MergingTokenizer(Tokenizer):
    """Encodes with a scored vocabulary that has all 256 bytes, under llama2.c's BOS rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.vocab_size = len(vocabulary)
        self.bos_id = vocabulary.bos_id
        self.adds_bos = True
        self.markers = vocabulary.ids_of(Kind.USER_DEFINED)
        end_of_turn = self.markers.get(END_OF_TURN, vocabulary.eos_id)
        self.stop_ids = frozenset({vocabulary.bos_id, vocabulary.eos_id, end_of_turn})

        self._ids = vocabulary.ids_of(Kind.NORMAL)
        byte_ids = vocabulary.ids_of(Kind.BYTE)
        self._byte_ids = [byte_ids[piece] for piece in BYTE_PIECES]
        scores = vocabulary.scores
        rank_of = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
        self._ranks = {piece: rank_of[scores[token]] for piece, token in self._ids.items()}
        # Unless some piece spans two words, each word can be merged alone, and just once.
        self._splits_words = not any(SPACE_MARK in piece.lstrip(SPACE_MARK) for piece in self._ids)

    def has_prefix_space(self, token: int) -> bool:
        return self.piece(token).startswith(SPACE_MARK)

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        # As in transformers, text that follows a special token gets no space before it.
        text = (" " + text if after is None else text).replace(" ", SPACE_MARK)
        words = _WORD.findall(text) if self._splits_words else [text]
        ids_of = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in ids_of[word]]

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for piece in merge(word, self._ranks):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                ids += [self._byte_ids[byte] for byte in piece.replace(SPACE_MARK, " ").encode()]
        return ids

    def _piece(self, token: int) -> str:
        return self.vocabulary.pieces[token]

    def _bytes(self, token: int) -> bytes:
        return piece_bytes(self.vocabulary.pieces[token], self.vocabulary.kinds[token])


def merge(text: str, ranks: Mapping[str, int]) -> list[str]:
    """Join neighbouring pieces, lowest rank and then leftmost first, in O(n log n).

    Pieces start as single characters, and each is known by the index where it starts.
    """
    size = len(text)
    end = list(range(1, size + 1))  # where the piece at an index ends, and the next starts
    previous = list(range(-1, size - 1))
    # The rank of each piece joined to the next, or None. A queue entry that disagrees is stale.
    offer = [ranks.get(text[start : start + 2]) for start in range(size - 1)] + [None]
    # An entry is rank * size + start: integers compare much faster than tuples.
    queue = [rank * size + start for start, rank in enumerate(offer) if rank is not None]
    heapify(queue)

    def pair_up(start: int) -> None:
        middle = end[start]
        rank = offer[start] = ranks.get(text[start : end[middle]]) if middle < size else None
        if rank is not None:
            heappush(queue, rank * size + start)

    while queue:
        rank, left = divmod(heappop(queue), size)
        if offer[left] != rank:
            continue
        right = end[left]
        offer[right] = None
        end[left] = end[right]
        if end[left] < size:
            previous[end[left]] = left
        pair_up(left)
        if left:
            pair_up(previous[left])

    pieces, start = [], 0
    while start < size:
        pieces.append(text[start : end[start]])
        start = end[start]
    return pieces
