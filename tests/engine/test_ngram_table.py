"""The n-gram table against counting by hand, and the guesses that are made from it."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from harness.engine.speculative import ngram_table
from harness.engine.speculative.ngram_drafts import NgramDrafts
from harness.engine.speculative.ngram_table import DISCOUNT, MAX_FOLLOWERS, NgramTable

TOKENS = random.Random(0).choices([0, 1, 2, 3, 70_000, 262_143], [9, 5, 3, 2, 1, 1], k=900)


def continuation(drafts, count):
    tokens = []
    while len(tokens) < count and (draft := drafts.guess(tokens)):
        tokens.append(draft.token)
    return tokens


def test_a_saved_table_holds_the_commonest_followers_of_every_context(tmp_path):
    NgramTable.count(TOKENS).save(tmp_path / "table")
    table, counts = NgramTable.open(tmp_path / "table"), defaultdict(Counter)
    for length in 1, 2, 3, 4:
        for end in range(length, len(TOKENS)):
            counts[tuple(TOKENS[end - length : end])][TOKENS[end]] += 1
    for context, following in counts.items():
        found = table.followers(context)
        if len(context) == 4 and following.total() == 1:
            assert len(found) == 3
            continue
        commonest = sorted(following, key=lambda token: (-following[token], token))[:MAX_FOLLOWERS]
        expected = {it: (following[it] - DISCOUNT) / following.total() for it in commonest}
        assert len(found) == len(context)
        assert dict(found[-1]) == pytest.approx(expected, abs=1 / 255)
    assert table.followers([0, 5]) == []
    assert table.followers([5, 0]) == table.followers([0])


@pytest.mark.parametrize("tokens", [[], [1], [1, 2, 3]])
def test_a_corpus_shorter_than_a_context_gives_a_table(tokens, tmp_path):
    NgramTable.count(tokens).save(tmp_path / "table")
    assert NgramTable.open(tmp_path / "table").followers([3]) == []


def test_a_file_of_another_version_is_not_opened(tmp_path, monkeypatch):
    NgramTable.count(TOKENS).save(tmp_path / "table")
    monkeypatch.setattr(ngram_table, "VERSION", 2)
    assert NgramTable.open(tmp_path / "table") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [([1, 2, 3, 9, 2, 4, 1, 2], [3, 9, 2, 4]), ([7, 8, 7], [8, 7, 8, 7]), ([1, 2, 3], [])],
)
def test_the_longest_match_is_copied(text, expected):
    assert continuation(NgramDrafts(text, 0), 4) == expected


def test_the_corpus_outweighs_a_short_match_and_not_a_long_one():
    short, long = NgramDrafts([2, 9, 1, 2], 0), NgramDrafts([5, 6, 7, 1, 2, 9] * 2, 0)
    long.extend([5, 6, 7, 1, 2])
    short.table = long.table = NgramTable.count([1, 2, 3, 4] * 20)
    assert continuation(short, 2) == [3, 4]
    assert continuation(long, 2) == [9, 5]


def test_a_request_stops_trusting_a_corpus_that_fails_it_and_still_copies():
    failed, other = NgramDrafts([5, 6, 7, 5, 6, 7, 1], 0), NgramDrafts([5, 6, 7, 5, 6, 7, 1], 0)
    failed.table = other.table = NgramTable.count([1, 2, 1, 2, 1, 3] * 20)
    for _ in range(100):
        failed.guess([]).record(False)
    assert failed.guess([]).rate < 0.15 < 0.3 < other.guess([]).rate
    assert failed.guess([5, 6]).rate == other.guess([5, 6]).rate


def test_contexts_whose_hashes_collide_still_give_a_rate():
    one, two = (NgramTable.count([1, 2, token] * 50)._entries for token in (3, 4))
    drafts = NgramDrafts([1, 2], 0)
    drafts.table = NgramTable(np.sort(np.concatenate([one, two])))
    assert 0 < drafts.guess([]).rate < 1
