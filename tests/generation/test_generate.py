import numpy as np
import pytest

import harness
from harness.checkpoint import Checkpoint, Tensor
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import llama2c_header, write_llama2c
from support.scripted import BOS, EOS, TINY, byte_tokens, write_scripted


@pytest.fixture
def model(tiny_model):
    with harness.load(tiny_model) as model:
        yield model


def finished(stream):
    assert "".join(stream) == stream.text
    return stream


@pytest.mark.parametrize(("length", "made"), [(7, 2), (8, 1)])
def test_a_prompt_at_the_end_of_the_context_stops_cleanly(backend, tmp_path, length, made):
    script = byte_tokens(b"abcdefghijk")
    with harness.load(write_scripted(tmp_path, script, seq_len=8), backend.name) as model:
        stream = finished(model.generate(script[:length], temperature=0))
    assert (stream.tokens, stream.finish_reason) == (script[length:][:made], "context")


def test_a_prompt_beyond_the_context_is_refused_with_both_lengths(model):
    for use in (model.generate, model.logits):
        with pytest.raises(harness.HarnessError, match=r"41 tokens .* holds 40"):
            use([5] * 41)


def test_seed_zero_gives_varied_text_and_the_same_twice(model):
    first, second = (finished(model.generate(seed=0, max_tokens=12)).tokens for _ in range(2))
    assert first == second
    assert len(set(first)) > 6


def test_a_fresh_seed_is_reported_and_repeats_the_text(model):
    first, second = finished(model.generate()), finished(model.generate())
    assert first.seed != second.seed
    assert finished(model.generate(seed=first.seed)).tokens == first.tokens


@pytest.mark.parametrize("stop", [EOS, 319])
def test_characters_arrive_whole_and_a_stop_token_is_left_out(tmp_path, stop):
    script = [BOS, *byte_tokens("東\né".encode()), 3 + 0xF0, stop]
    with harness.load(write_scripted(tmp_path, script)) as model:
        stream = model.generate(temperature=0)
        assert list(stream) == ["東", "\n", "é", "\ufffd"]
    assert (stream.tokens, stream.finish_reason) == (script[1:-1], "stop")


@pytest.mark.parametrize("limit", [0, 3])
def test_max_tokens_counts_new_tokens(model, limit):
    stream = finished(model.generate("a b c", max_tokens=limit, seed=1))
    assert (len(stream.tokens), stream.finish_reason) == (limit, "length")


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_p": np.nan},
        {"top_p": None},
        {"max_tokens": -1},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_the_call(model, bad):
    with pytest.raises(harness.HarnessError, match=next(iter(bad))):
        model.generate("a", **bad)


def test_a_nan_among_the_weights_is_an_error(backend, tiny_model, tmp_path):
    damaged = bytearray(tiny_model.read_bytes())
    start = len(llama2c_header(TINY)) + 4 * 12_000
    damaged[start : start + 4] = np.float32("nan").tobytes()
    (tmp_path / "nan.bin").write_bytes(damaged)
    with pytest.raises(harness.HarnessError, match="NaN"):
        harness.load(tmp_path / "nan.bin", backend.name)


def test_bytes_are_not_taken_for_token_ids(model):
    with pytest.raises(harness.HarnessError, match="bytes"):
        model.generate(b"Once")


def test_the_tokenizer_is_found_after_a_change_of_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    with harness.load(tiny_model.name) as model:
        monkeypatch.chdir(tmp_path)
        assert model.tokenizer.vocab_size == TINY.vocab_size


def test_logits_need_no_tokenizer(tmp_path):
    with harness.load(write_llama2c(tmp_path / "alone.bin", seeded_checkpoint(TINY))) as model:
        assert model.logits([1, 2, 3]).shape == (3, TINY.vocab_size)
        with pytest.raises(harness.HarnessError, match="tokenizer"):
            model.generate("a")


def test_weights_that_overflow_are_an_error(tiny_model, tmp_path):
    tensors = dict(seeded_checkpoint(TINY).tensors)
    for name in ("layers.0.gate", "layers.0.up"):
        tensors[name] = Tensor.from_array(name, tensors[name].float32() * np.float32(1e30))
    path = write_llama2c(tmp_path / "huge.bin", Checkpoint(TINY, tensors))
    model = harness.load(path, tokenizer=tiny_model.with_name("tokenizer.bin"))
    with pytest.raises(harness.HarnessError, match="overflow"):
        list(model.generate("a"))
