import gc

import numpy as np
import psutil
import pytest

import harness
from support.scripted import BOS, EOS, write_scripted

TOKENS = list(range(3, 20))


def test_feeding_rewinding_and_forking_give_the_logits_of_one_pass(backend, tiny_model):
    with harness.load(tiny_model, backend.name) as model, model.sequence() as first:
        first.feed([*TOKENS[:5], 200, 201])
        second = first.fork()
        first.rewind(2)
        actual = [first.logits, *model.step([(first, TOKENS[5:9]), (second, [7])]), second.logits]
        straight, forked = model.logits(TOKENS[:9]), model.logits([*TOKENS[:5], 200, 201, 7])
        assert first.tokens == TOKENS[:9]
    expected = [straight[4], straight[8], forked[-1], forked[-1]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_step_longer_than_a_chunk_gives_each_sequence_its_logits(model, monkeypatch):
    monkeypatch.setattr(model._runner.scheduler, "chunk_size", 8)
    lengths = [7, 1, 17, 8]
    logits = model.step([(model.sequence(), TOKENS[:length]) for length in lengths])
    np.testing.assert_array_equal(logits, model.logits(TOKENS)[np.subtract(lengths, 1)])


def test_a_mistake_in_a_step_changes_no_sequence(model):
    good, small, closed = model.sequence(), model.sequence(2), model.sequence()
    closed.close()
    for bad in [(small, [1, 2, 3]), (small, []), (small, [999]), (good, [1]), (closed, [1])]:
        with pytest.raises(harness.HarnessError):
            model.step([(good, [1]), bad])
    for misuse in (lambda: good.logits, lambda: good.rewind(1), lambda: small.generate(TOKENS)):
        with pytest.raises(harness.HarnessError):
            misuse()
    assert good.tokens == small.tokens == []


def test_generating_feeds_only_what_the_sequence_lacks(model, passes):
    sequence = model.sequence()
    sequence.feed([*TOKENS[:14], 200, 201])
    text = "".join(sequence.generate(TOKENS, max_tokens=2, seed=1))
    assert passes == [[16], [3], [1]]
    assert text == "".join(model.generate(TOKENS, max_tokens=2, seed=1))


@pytest.mark.parametrize("interrupted_pass", [0, 2])
def test_an_interrupted_sequence_stays_consistent(model, monkeypatch, interrupted_pass):
    sequence, compute, calls = model.sequence(), model._engine.compute, iter(range(99))
    sequence.feed(TOKENS[:3])

    def interrupting(steps):
        if next(calls) == interrupted_pass:
            raise KeyboardInterrupt
        return compute(steps)

    monkeypatch.setattr(model._engine, "compute", interrupting)
    with pytest.raises(KeyboardInterrupt):
        list(sequence.generate(TOKENS, seed=1))
    assert len(sequence.tokens) == (18 if interrupted_pass else 3)
    np.testing.assert_array_equal(sequence.feed([9]), model.logits(sequence.tokens)[-1])


def test_a_stream_refuses_to_go_on_in_a_sequence_that_has_changed(model):
    sequence = model.sequence()
    stream = sequence.generate(TOKENS, seed=1)
    next(stream)
    np.testing.assert_array_equal(sequence.logits, model.logits(sequence.tokens)[-1])
    next(stream)  # reading is no change
    sequence.rewind(1)
    with pytest.raises(harness.HarnessError, match="changed"):
        next(stream)


def test_a_reply_loses_its_prefix_space(model, tmp_path):
    word = next(token for token in range(259, 318) if model.tokenizer.has_prefix_space(token))
    with harness.load(write_scripted(tmp_path, [100, word, EOS])) as scripted:
        more, reply = (
            "".join(scripted.sequence().generate([BOS, 100], reply=reply, temperature=0))
            for reply in (False, True)
        )
    assert more == " " + reply


@pytest.mark.lengthy
def test_opening_and_dropping_ten_thousand_sequences_leaves_memory_flat(model):
    def memory_after(count):
        for _ in range(count):
            model.sequence().feed([1])
        return psutil.Process().memory_info().rss

    gc.disable()  # they must go at once, not when a cycle is found
    try:
        before = memory_after(200)
        assert memory_after(10_000) - before < 2 << 20  # keeping them takes over 40 MB
    finally:
        gc.enable()


@pytest.mark.parametrize("length", [7, 8, 9, 17])
def test_a_prompt_in_chunks_of_eight_gives_the_logits_of_single_tokens(
    model, passes, monkeypatch, length
):
    monkeypatch.setattr(model._runner.scheduler, "chunk_size", 8)
    tokens, singly = list(range(3, 3 + length)), model.sequence()
    chunked = model.sequence().feed(tokens)
    assert passes == [[len(tokens[start : start + 8])] for start in range(0, length, 8)]
    for token in tokens:
        singly.feed([token])
    np.testing.assert_allclose(chunked, singly.logits, rtol=0, atol=1e-5)


def test_a_sampler_sees_its_sequence_with_every_token_so_far(model):
    sequence, seen = model.sequence(), []

    def watching(logits, tokens):
        seen.append(sequence.tokens == tokens and np.array_equal(sequence.logits, logits))
        return logits

    list(sequence.generate(TOKENS, samplers=[watching], max_tokens=3, temperature=0))
    assert seen == [True] * 3
