import json
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece

import harness
from harness.checkpoint import Config
from harness.errors import CheckpointError, TokenizerError
from harness.formats import read_checkpoint
from harness.formats.huggingface import write_model
from harness.formats.seeded import seeded_checkpoint
from harness.rope import LinearScaling, Llama3Scaling
from harness.tokenizer.loading import load_tokenizer
from harness.training.data import prepare
from harness.training.settings import DataSettings
from support.checkpoints import write_hf
from support.scripted import CHATML
from support.vocabularies import write_tokenizer

GROUPED = Config(48, 40, 2, 8, 2, 300, 32)
TEXTS = [
    "",
    "the",
    " the",
    "  a  b ",
    "\nthe\n\n of\tit",
    "naïve 東京 🦙",
    "a <0x0A>",
    " " * 21,
]
TEXTS += [topics["truth"]]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model é").mkdir()
    return tmp_path / "model é"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def save(folder, tokenizer):
    config = Config(2, 2, 1, 1, 1, tokenizer.vocab_size, 8)
    write_model(folder, seeded_checkpoint(config), tokenizer)
    loaded = load_tokenizer(folder, tokenizer.vocab_size)
    for field in ("bos_id", "adds_bos", "stop_ids", "control_tokens", "vocabulary"):
        assert getattr(loaded, field) == getattr(tokenizer, field)
    return loaded


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tied": False, "head_dim": 10, "norm_eps": 1e-6, "rope_scaling": LinearScaling(2.0)},
        {"rope_base": 500.0, "rope_scaling": Llama3Scaling(8.0, 1.0, 4.0, 16)},
    ],
)
def test_transformers_gives_the_same_logits(folder, transformers, changes):
    import torch

    checkpoint = seeded_checkpoint(replace(GROUPED, **changes))
    write_model(folder, checkpoint, None)
    read = read_checkpoint(folder)
    assert read.config == checkpoint.config
    for name, tensor in checkpoint.tensors.items():
        assert np.array_equal(read.tensors[name].float32(), tensor.float32())
    tokens = list(range(5, 300, 13))
    with torch.no_grad(), harness.load(folder) as model:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens]))
        np.testing.assert_allclose(model.logits(tokens), theirs.logits[0], 0, 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_weights_keep_their_bits(folder, tmp_path, dtype):
    source = read_checkpoint(write_hf(tmp_path / "source", seeded_checkpoint(GROUPED), dtype))
    write_model(folder, source, None)
    for name, tensor in read_checkpoint(folder).tensors.items():
        assert tensor.dtype == dtype
        assert np.array_equal(tensor.stored(), source.tensors[name].stored())


def test_int8_weights_become_float32(folder, data):
    source = read_checkpoint(data / "toy/toy_v2.bin")
    write_model(folder, source, None)
    for name, tensor in read_checkpoint(folder).tensors.items():
        assert np.array_equal(tensor.stored(), source.tensors[name].float32())


@pytest.mark.parametrize("kind", ["char", "bpe:600", "markers"])
def test_transformers_gives_the_same_ids(folder, tmp_path, transformers, kind):
    texts = TEXTS
    if kind == "markers":
        tokenizer = load_tokenizer(write_tokenizer(tmp_path / "tok.bin", 500, extra=CHATML))
        texts = [*TEXTS, "<|im_start|>user\nhi<|im_end|> a", " a<|im_end|>b"]
    else:
        (tmp_path / "text").write_text(topics["specialnames"][:20_000] + "naïve " * 50, "utf-8")
        settings = DataSettings(str(tmp_path / "text"), tokenizer=kind)
        tokenizer = prepare(settings, tmp_path / "data", 8, 0).tokenizer
    loaded, theirs = save(folder, tokenizer), transformers.AutoTokenizer.from_pretrained(folder)
    plain = load_tokenizer(shutil.copy(folder / "tokenizer.json", folder / "renamed.json"))
    for text in texts:
        ids = theirs(text).input_ids
        assert tokenizer.encode(text) == loaded.encode(text) == ids
        assert theirs.decode(ids[1:]) == text
        if kind != "markers":
            assert plain.encode(text) == ids


def test_a_sentencepiece_model_keeps_its_ids(folder, data, transformers):
    path = data / "llama2_tokenizer/tokenizer.model"
    loaded = save(folder, load_tokenizer(path))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = sentencepiece.SentencePieceProcessor(str(path))
    for text in TEXTS:
        assert loaded.encode(text) == theirs(text).input_ids == oracle.encode(text, add_bos=True)


def test_a_byte_vocabulary_keeps_its_ids(folder, tmp_path, transformers):
    (tmp_path / "text.txt").write_bytes("".join(TEXTS).encode())
    alphabet = sorted(set("".join(TEXTS).encode()))
    loaded = save(folder, load_tokenizer(tmp_path / "text.txt"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = [alphabet.index(byte) for byte in text.encode()]
        assert loaded.encode(text) == theirs(text).input_ids == ids
        assert theirs.decode(ids) == text


def test_a_folders_tokenizer_is_copied_with_its_template(folder, smollm2):
    save(folder, load_tokenizer(smollm2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (folder / name).read_bytes() == (smollm2 / name).read_bytes()
    assert "chat_template" in json.loads((folder / "tokenizer_config.json").read_bytes())


def test_an_edited_tokenizer_json_outranks_the_scored_copy(folder, tmp_path):
    save(folder, load_tokenizer(write_tokenizer(tmp_path / "tok.bin", 500)))
    assert len(load_tokenizer(folder).encode("a")) == 2
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert len(load_tokenizer(folder).encode("a")) == 3


def test_a_later_format_and_a_larger_tokenizer_are_refused(folder, tmp_path):
    large = load_tokenizer(write_tokenizer(tmp_path / "tok.bin", 500))
    with pytest.raises(TokenizerError, match="500 tokens, but the model only 300"):
        write_model(folder, seeded_checkpoint(GROUPED), large)
    write_hf(folder, seeded_checkpoint(GROUPED), llama_harness_format=2)
    with pytest.raises(CheckpointError, match="version 2"):
        read_checkpoint(folder)
