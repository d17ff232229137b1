"""A BPE pipeline that is handed to the library in parts is the one that it reads from JSON."""

import json

import pytest
import tokenizers

from harness.tokenizer.huggingface import _build, _take_model
from harness.tokenizer.saving import added_token, byte_level_step

ADDED = [
    added_token(0, "<unk>", special=True),
    added_token(7, "<|new|>", special=True) | {"lstrip": True},
    added_token(4, "ab", special=False) | {"normalized": True, "single_word": True},
    added_token(8, "Word", special=False) | {"rstrip": True},
]


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"merges": ["#version: 0.2", "a b", "ab c"], "ignore_merges": True},
        {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, "dropout": 0.5},
        {"merges": [], "continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"},
    ],
)
@pytest.mark.parametrize("large", [0, 100])
def test_the_library_holds_the_same_pipeline(model, large, monkeypatch):
    vocab = {piece: token for token, piece in enumerate(["<unk>", *"abc", "ab", "abc", "Ġ"])}
    spec = {
        "added_tokens": ADDED,
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": byte_level_step(use_regex=True),
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "b"], ["ab", "c"]]} | model,
    }
    expected = tokenizers.Tokenizer.from_str(json.dumps(spec)).to_str()
    monkeypatch.setattr("harness.tokenizer.huggingface.LARGE", large)
    model, size = _take_model(spec)
    assert (_build(spec, model).to_str(), size) == (expected, len(vocab))
