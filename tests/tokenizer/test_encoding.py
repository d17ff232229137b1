"""Ids and text equal SentencePiece's."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from harness.errors import UsageError
from harness.tokenizer.bpe import merge
from harness.tokenizer.loading import load_tokenizer

AWKWARD = [
    *("", " ", "  ", " " * 37, "\t", "\n", "\r\n", "\0", "▁", "\ufeff", "\ufffd", "e\u0301"),
    *("naïve 東京 🦙", "the", " object", "aaaaaaa", "<0x0A>", "<s>", "</s>", "<unk>", "Å", "\x85"),
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text() | st.text("aeinost  "), max_size=8).map(
    "".join
)


def check_against(oracle, tokenizer):
    def check(text):
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == [1, *ids]
        assert tokenizer.encode(text, bos=False) == ids
        assert tokenizer.decode([1, *ids, 2]) == tokenizer.decode(ids) == oracle.decode(ids)

    for text in AWKWARD:
        check(text)
    settings(max_examples=120)(given(TEXTS)(check))()
    tokens = range(oracle.get_piece_size())
    assert [tokenizer.piece(token) for token in tokens] == oracle.id_to_piece(list(tokens))


@pytest.mark.parametrize("name", ["tokenizer.bin", "tokenizer_raw_bytes.bin", "tokenizer.model"])
def test_llama2_vocabulary_equals_sentencepiece(llama2, name):
    oracle = SentencePieceProcessor(str(llama2 / "tokenizer.model"))
    check_against(oracle, load_tokenizer(llama2 / name))


@pytest.mark.parametrize("name", ["tokenizer.bin", "tokenizer.model"])
def test_trained_vocabulary_equals_sentencepiece(trained, name):
    oracle = SentencePieceProcessor(str(trained / "tokenizer.model"))
    check_against(oracle, load_tokenizer(trained / name))


@pytest.mark.parametrize("separator", [" ", ""], ids=["spaced", "one-word"])
@pytest.mark.lengthy
def test_a_megabyte_of_text_equals_sentencepiece(llama2, separator):
    """A quadratic encoder would never finish."""
    words = ["once", "upon", "time", "naïve", "東京", "🦙", "\n", "dog.", "1234", "Lily"]
    text = separator.join(random.Random(0).choices(words, k=250_000))
    assert len(text.encode()) > 1_000_000
    expected = SentencePieceProcessor(str(llama2 / "tokenizer.model")).encode(text)
    assert load_tokenizer(llama2 / "tokenizer.bin").encode(text, bos=False) == expected


def test_equal_scores_merge_leftmost_first():
    assert merge("abc", {"bc": 0, "ab": 1}, [0.0, 0.0]) == ["ab", "c"]
    assert merge("abc", {"bc": 0, "ab": 1}, [1.0, 0.0]) == ["a", "bc"]


@pytest.mark.parametrize("name", ["tokenizer.bin", "tokenizer.model"])
def test_a_lone_surrogate_is_refused_by_name(trained, name):
    with pytest.raises(UsageError, match=r"U\+DCE9.*UTF-8"):
        load_tokenizer(trained / name).encode("caf\udce9")
