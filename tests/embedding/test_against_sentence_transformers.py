"""Vectors and scores are sentence-transformers' own, on random weights and on real ones."""

import numpy as np
import pytest

import harness
from harness.errors import DownloadError
from harness.sources import load_catalogue, locate_model
from support.encoders import TEXTS, write_bert, write_json, write_modules

pytestmark = pytest.mark.lengthy

PROMPTS = {"prompts": {"query": "the query: ", "other": "cat "}, "default_prompt_name": "other"}


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("sentence_transformers")


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def raw_scores(oracle, folder, query, texts):
    pairs = [(query, text) for text in texts]
    return oracle.CrossEncoder(str(folder)).predict(pairs, activation_fn=lambda it: it)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_cls_token": True},
        {"pooling_mode": "mean"},
        {"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]},
        {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
    ],
)
def test_pooling_prompts_and_the_length_limit(oracle, tmp_path, pooling, include_prompt):
    folder = write_bert(tmp_path)
    after = ["Normalize"] if include_prompt else []
    write_modules(folder, pooling | {"include_prompt": include_prompt}, after=after)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 40})
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    expected, model = oracle.SentenceTransformer(str(folder)), harness.load(folder)
    for prompt in ({}, {"prompt_name": "query"}, {"prompt": "a: "}, {"prompt": ""}):
        assert_close(model.embed(TEXTS, True, **prompt), expected.encode(TEXTS, **prompt))


def test_a_folder_that_sentence_transformers_saved(oracle, tmp_path):
    expected = oracle.SentenceTransformer(str(write_bert(tmp_path / "old")), truncate_dim=20)
    expected.max_seq_length = 30
    expected.save(str(tmp_path / "new"))
    expected = oracle.SentenceTransformer(str(tmp_path / "new"))
    assert_close(harness.load(tmp_path / "new").embed(TEXTS, True), expected.encode(TEXTS))


def test_a_plain_bert_whose_config_keeps_the_case(oracle, tmp_path):
    (write_bert(tmp_path) / "modules.json").unlink()
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    write_json(tmp_path / "tokenizer_config.json", config)
    expected = oracle.SentenceTransformer(str(tmp_path)).encode(TEXTS)
    assert_close(harness.load(tmp_path).embed(TEXTS, True), expected)


@pytest.mark.parametrize("words", [0, 3, 22, 23, 70, 2000])
def test_a_reranker_cuts_the_longer_text_first(oracle, tmp_path, words):
    folder, query = write_bert(tmp_path, reranker=True), "cat " * words
    texts = [*TEXTS, *("the " * n for n in (22, 23, 24, 69, 70, 71, 1000))]
    expected = raw_scores(oracle, folder, query, texts)
    assert_close(harness.load(folder).rerank(query, texts, truncate=True), expected)


@pytest.mark.parametrize("pooling", ["lasttoken", "mean"])
def test_a_decoder_with_an_end_token(oracle, tmp_path, pooling):
    """This is laid out as Qwen3-Embedding is, with random weights."""
    import tokenizers
    import torch
    import transformers

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = tokenizers.ByteLevelBPETokenizer({it: n for n, it in enumerate(alphabet)}, [])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 256)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, pad_token="<|endoftext|>"
    ).save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 400}
    config = transformers.Qwen3Config(vocab_size=257, initializer_range=0.2, **sizes)
    transformers.Qwen3Model(config).save_pretrained(tmp_path)
    write_modules(tmp_path, {"pooling_mode": pooling})
    write_json(tmp_path / "config_sentence_transformers.json", PROMPTS)

    expected = oracle.SentenceTransformer(str(tmp_path)).encode(TEXTS, prompt_name="query")
    model = harness.load(tmp_path)
    vectors = model.embed(TEXTS, True, prompt_name="query")
    assert_close(vectors, expected)
    if model.backend == "c_ref":
        assert (model.embed(TEXTS[3:4], prompt_name="query") == vectors[3]).all()
    with pytest.raises(harness.UsageError, match="is an embedding model"):
        model.generate("a")


def downloaded(name):
    try:
        return locate_model(name).weights
    except DownloadError as error:
        pytest.skip(str(error))


@pytest.mark.needs_c
@pytest.mark.parametrize("name", ["all-minilm-l6-v2", "e5-small-v2"])
def test_real_embedding_models(oracle, name):
    folder, texts = downloaded(name), [*TEXTS, "مرحبا بالعالم", "How do I pay? " * 2000]
    expected = oracle.SentenceTransformer(str(folder)).encode(texts)
    with harness.load(name) as model:
        assert model.config == load_catalogue().find(name).config
        assert_close(model.embed(texts, truncate=True), expected)
    with harness.load(name, "quant_int8") as model:
        assert (model.embed(texts, truncate=True) * expected).sum(axis=1).min() >= 0.995


@pytest.mark.needs_c
def test_a_real_reranker(oracle):
    name, query = "ms-marco-minilm-l6-v2", "What do cats eat?"
    texts = [*TEXTS, "Cats eat fish and mice.", "Cats eat. " * 2000]
    expected = raw_scores(oracle, downloaded(name), query, texts)
    with harness.load(name) as model:
        assert model.config == load_catalogue().find(name).config
        assert_close(model.rerank(query, texts, truncate=True), expected)
