"""BERT's Hugging Face folders and GGUF files. The weights are random."""

import numpy as np
import pytest

import harness
from harness import CheckpointError
from harness.sources.catalogue import Remote
from harness.sources.hub_cache import needed_files
from support.encoders import TEXTS, write_bert, write_bert_gguf, write_json, write_modules


def vectors(path):
    with harness.load(path) as model:
        return model.embed(TEXTS, truncate=True)


def test_old_names_give_the_same_model(embedder, tmp_path):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    assert np.array_equal(vectors(write_bert(tmp_path, rename=old)), vectors(embedder))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act is relu"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"is_decoder": True}, "is_decoder"),
        ({"model_type": "xlm-roberta"}, "xlm-roberta"),
        ({"model_type": "mpnet"}, "mpnet"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({"id2label": {"0": "a", "1": "b"}}, "classifier of 2 labels"),
        ({"num_hidden_layers": 1}, "encoder.layer.1"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(CheckpointError, match=named):
        harness.load(write_bert(tmp_path, reranker=True, **settings))


def test_other_modules_and_poolings_are_refused_by_name(tmp_path):
    write_modules(write_bert(tmp_path), {}, after=["Dense", "Normalize"])
    with pytest.raises(CheckpointError, match="lists Transformer, Pooling, Dense"):
        harness.load(tmp_path)
    write_modules(tmp_path, {"pooling_mode": "attention"})
    with pytest.raises(CheckpointError, match="attention"):
        harness.load(tmp_path)
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(CheckpointError, match=r"config\.json is missing"):
        harness.load(tmp_path)


def test_a_module_cannot_lie_outside_the_folder(tmp_path):
    module = {"type": "sentence_transformers.models.Transformer", "path": "../other"}
    write_json(write_bert(tmp_path) / "modules.json", [module])
    with pytest.raises(CheckpointError, match="not a list of modules"):
        harness.load(tmp_path)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("number", "mode"), [(1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_gguf_gives_the_folders_vectors(tmp_path, number, mode, fused):
    write_modules(write_bert(tmp_path), {"pooling_mode": mode})
    file = write_bert_gguf(tmp_path / "a.gguf", number, fused=fused)
    assert np.array_equal(vectors(file), vectors(tmp_path))


@pytest.mark.parametrize(("kind", "cosine"), [("Q8_0", 0.999), ("Q4_0", 0.95)])
def test_a_quantised_gguf_gives_nearly_the_same(embedder, tmp_path, kind, cosine):
    file = write_bert_gguf(tmp_path / "a.gguf", fused=True, quantised=kind)
    assert (vectors(file) * vectors(embedder)).sum(axis=1).min() > cosine


def test_a_gguf_reranker_needs_its_whole_head(reranker, tmp_path):
    whole = harness.load(write_bert_gguf(tmp_path / "a.gguf", 4, ["cls", "cls.output"]))
    expected = harness.load(reranker).rerank("cat?", TEXTS, True)
    assert np.array_equal(whole.rerank("cat?", TEXTS, True), expected)
    with pytest.raises(CheckpointError, match=r"lacks cls\.weight.*Hugging Face folder"):
        harness.load(write_bert_gguf(tmp_path / "b.gguf", 0, ["cls.output"]))


def test_a_download_takes_the_pooling_files_and_no_other_copy(tmp_path):
    wanted = ["1_Pooling/config.json", "config_sentence_transformers.json", "modules.json"]
    wanted += ["sentence_bert_config.json", "config.json", "tokenizer.json", "model.safetensors"]
    others = ["onnx/model.onnx", "onnx/config.json", "openvino/a.bin", "pytorch_model.bin"]
    assert list(needed_files(Remote("a/b"), [*others, *wanted], tmp_path)) == wanted
