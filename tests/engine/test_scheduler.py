"""Continuous batching, fair turns and the memory budget. Passes are counted, never timed."""

import asyncio
import gc
import itertools
import math
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.engine import scheduler as scheduling
from harness.engine.params import checked
from harness.engine.request import GenerationRequest
from harness.errors import BackendError, PromptTooLong
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_llama2c
from support.scripted import TINY
from support.vocabularies import write_tokenizer

NO_STOP = {1: -math.inf, 2: -math.inf}


@pytest.fixture(autouse=True)
def chunks_of_eight(monkeypatch):
    monkeypatch.setattr(scheduling, "chunk_size", lambda config: 8)


@pytest.fixture
def demo(monkeypatch):
    """Its KV caches start with little spare room, so that they grow within a short reply."""
    monkeypatch.setattr(scheduling, "HEADROOM", 16)
    with harness.load("demo", threads=1) as model:
        yield model


def submit(model, prompt, group=None, **settings):
    settings = {"temperature": 0, "max_tokens": 5, "logit_bias": NO_STOP} | settings
    request = GenerationRequest(prompt, checked(settings), model._info, group=group)
    model._runner.scheduler.add(request)
    return request


def step(model, paused=()):
    """The requests that got a token."""
    scheduler = model._runner.scheduler
    everyone = list(scheduler.requests)
    before = {request: len(request.outputs) for request in everyone}
    assert scheduler.step(lambda request: request not in paused)
    return [request for request in everyone if len(request.outputs) > before[request]]


def finish(model, *requests):
    while not all(request.finished for request in requests):
        step(model)


def alone(model, prompt, **settings):
    settings = {"temperature": 0, "max_tokens": 5, "logit_bias": NO_STOP} | settings
    with model.sequence() as sequence:
        list(stream := sequence.generate(prompt, **settings))
    return stream.tokens


def bytes_in_caches(model):
    """What the engine has really allocated, whatever the scheduler believes."""
    caches = [cache for cache in model._engine._caches if not cache._closed]
    return sum(len(cache._state.cache) for cache in caches)


def test_decoding_goes_on_during_a_long_prefill(model, passes):
    early = submit(model, [1])
    step(model)
    late = submit(model, list(range(100, 120)))
    assert [step(model) for _ in range(3)] == [[early], [early], [early, late]]
    assert passes == [[1], [1, 7], [1, 7], [1, 6]]


def test_a_short_prompt_does_not_wait_for_long_ones(demo):
    long = [submit(demo, [first] * 200) for first in range(10, 14)]
    step(demo)
    short = submit(demo, [5, 6, 7])
    assert short in step(demo) + step(demo)
    finish(demo, *long)


def test_closing_a_stream_frees_its_cache(model):
    model.share(prefix_memory=0)
    next(stream := model.generate([5], logit_bias={38: 99}))
    assert bytes_in_caches(model) == model.memory_use().running > 0
    stream.close()
    assert bytes_in_caches(model) == model.memory_use().running == 0


def test_any_exception_in_a_sampler_ends_one_request(model):
    async def tokens(prompt, **settings):
        stream = model.generate(prompt, temperature=0, max_tokens=5, logit_bias=NO_STOP, **settings)
        async for _ in stream:
            pass
        return stream.tokens

    async def both():
        bad = tokens([5], samplers=[lambda logits, tokens: 1 / 0])
        return await asyncio.gather(bad, tokens([6]), return_exceptions=True)

    bad, good = asyncio.run(both())
    assert isinstance(bad, ZeroDivisionError) and good == alone(model, [6])


def test_every_caller_obeys_the_one_limit_on_a_pass(model, passes):
    model.share(parallel=1)
    model.generate_batch([[5], [6], [7]], max_tokens=3)
    model.step([(model.sequence(), [token]) for token in (5, 6, 7)])
    assert passes and {len(sequences) for sequences in passes} == {1}


def test_a_request_runs_at_once_beside_many_choices_of_another(demo):
    demo.share(parallel=4)
    first = submit(demo, [5], max_tokens=100)
    choices = [first, *(submit(demo, [5], first.group, max_tokens=100) for _ in range(63))]
    assert step(demo) == choices[:4]
    small = submit(demo, [6])
    assert step(demo) == [*choices[:3], small]


def test_requests_take_turns_when_the_batch_is_full(demo, monkeypatch):
    monkeypatch.setattr(scheduling, "TURN_COST", 6)
    demo.share(parallel=2)
    requests = [submit(demo, [token], max_tokens=30) for token in range(5, 9)]
    turns = [step(demo) for _ in range(12)]
    assert turns == ([requests[:2]] * 3 + [requests[2:]] * 3) * 2
    finish(demo, *requests)
    assert [it.output_ids for it in requests] == [
        alone(demo, it.prompt_ids, max_tokens=30) for it in requests
    ]


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_stays_in_the_budget_and_changes_no_token(demo, seed):
    rng, budget = random.Random(seed), demo._engine.cache_bytes(400)
    demo.share(parallel=rng.choice([2, 16]), memory=budget, prefix_memory=budget // 2)
    allocate, preempt = demo._engine.allocate, demo._runner.scheduler._preempt
    peaks, preempted, requests, stem = [], [], [], rng.choices(range(3, 500), k=60)

    def measuring(positions):
        peaks.append(bytes_in_caches(demo) + demo._engine.cache_bytes(positions))
        return allocate(positions)

    demo._engine.allocate = measuring
    demo._runner.scheduler._preempt = lambda *it: preempted.append(it) or preempt(*it)
    while len(requests) < 24 or not all(it.finished for it in requests):
        if len(requests) < 24 and rng.random() < 0.2:
            prompt = stem[: rng.randrange(60)] + rng.choices(range(3, 500), k=rng.randrange(1, 9))
            group = rng.choice(requests).group if requests and rng.random() < 0.5 else None
            settings = {"temperature": 1, "seed": len(requests), "max_tokens": rng.randrange(1, 90)}
            requests.append(submit(demo, prompt, group, **settings))
        paused = {it for it in requests if rng.random() < 0.05}
        demo._runner.scheduler.step(lambda request, paused=paused: request not in paused)
        assert sum(demo.memory_use()[:2]) == bytes_in_caches(demo)
    assert preempted and budget / 2 < max(peaks) <= budget
    for it in requests:
        settings = {"temperature": 1, "seed": it.seed, "max_tokens": it.max_tokens}
        assert it.output_ids == alone(demo, it.prompt_ids, **settings)


@pytest.mark.parametrize("budget", [2176, 2560, 3200])
def test_large_requests_make_room_for_a_small_one(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(scheduling, "HEADROOM", 64)
    checkpoint = seeded_checkpoint(replace(TINY, seq_len=999))
    write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size)
    with harness.load(write_llama2c(tmp_path / "m.bin", checkpoint)) as model:
        model.share(memory=model._engine.cache_bytes(budget))
        model._runner.scheduler.chunk_size = 999
        large = [submit(model, [token] * 800, max_tokens=199) for token in range(10, 20)]
        while not large[1].outputs:
            step(model)
        assert model._runner.scheduler.waiting_groups
        small = submit(model, [5])
        assert small in step(model) + step(model)
        finish(model, *large)
        assert large[0].output_ids == alone(model, [10] * 800, max_tokens=199)


def test_a_large_request_is_not_starved_by_small_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "HEADROOM", 16)
    monkeypatch.setattr(scheduling, "MAX_DELAY", 200)
    checkpoint = seeded_checkpoint(replace(TINY, seq_len=999))
    write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size)
    with harness.load(write_llama2c(tmp_path / "m.bin", checkpoint)) as model:
        model.share(memory=model._engine.cache_bytes(1152))
        model._runner.scheduler.chunk_size = 64
        small = [submit(model, [5], max_tokens=count) for count in (3, 5, 7)]
        large = submit(model, [6] * 900)
        for _ in range(200):
            step(model)
            small = [submit(model, [5], max_tokens=7) if it.finished else it for it in small]
        assert large.output_ids == alone(model, [6] * 900)


def test_an_unread_stream_gives_its_memory_to_one_that_is_read(demo):
    settings = {"temperature": 0, "max_tokens": 20, "logit_bias": NO_STOP}
    expected = [alone(demo, [token] * 100, max_tokens=20) for token in (5, 6)]
    demo.share(memory=demo._engine.cache_bytes(200))
    streams = [demo.generate([token] * 100, **settings) for token in (5, 6)]
    for _ in zip(*streams, strict=False):
        assert bytes_in_caches(demo) <= demo.memory_use().budget
    for stream in streams:
        list(stream)
    assert [stream.tokens for stream in streams] == expected


def test_the_budget_bounds_the_context(demo):
    demo.share(memory=demo._engine.cache_bytes(256))
    with pytest.raises(PromptTooLong, match=rf"memory budget .* {demo.max_context}\. .*--memory"):
        demo.generate([5] * 256)
    list(stream := demo.generate([5], max_tokens=None, logit_bias=NO_STOP))
    assert (len(stream.tokens), stream.finish_reason) == (demo.max_context, "context")
    with pytest.raises(harness.UsageError, match="holds no KV cache"):
        demo.share(memory=10)


def test_the_prefix_cache_gives_way_when_the_system_runs_out(model, monkeypatch):
    allocate = model._engine.allocate

    def room_for_two(positions):
        if bytes_in_caches(model) >= 2 * model._engine.cache_bytes(positions):
            raise BackendError("There is no room.")
        return allocate(positions)

    monkeypatch.setattr(model._engine, "allocate", room_for_two)
    for first in range(10, 20):
        list(stream := model.generate([first] * 6, max_tokens=1))
        assert stream.finish_reason


def test_a_failed_pass_is_raised_and_changes_no_sequence(model, monkeypatch):
    compute, sequences = model._engine.compute, [model.sequence(), model.sequence()]
    model.step([(sequence, [1]) for sequence in sequences])

    def fussy(steps):
        if len(steps) > 1:
            raise BackendError("unlucky")
        return compute(steps)

    monkeypatch.setattr(model._engine, "compute", fussy)
    with pytest.raises(BackendError, match="unlucky"):  # no row of a batch is to blame
        model.generate_batch([[6], [13, 13]])
    with pytest.raises(BackendError, match="unlucky"):
        model.step([(sequence, [5]) for sequence in sequences])
    assert [sequence.tokens for sequence in sequences] == [[1], [1]]


def test_a_failed_request_does_not_keep_the_model_alive(tiny_model):
    gc.disable()
    try:
        model, settings = harness.load(tiny_model), {"regex": "[a-z]{900}", "max_tokens": 2}
        engine = weakref.ref(model._engine)
        assert model.generate_batch(["a"], **settings)[0].error
        with suppress(harness.UsageError):
            list(model.generate("a", **settings))
        del model
        assert engine() is None
    finally:
        gc.enable()


def test_rows_of_one_token_share_several_prefixes(model, passes):
    prompts = [[10 + row % 3] * 30 + [40 + row] for row in range(48)]
    model.generate_batch(prompts, max_tokens=1)
    assert sum(map(sum, passes)) == 3 * 30 + 48


def test_the_least_recently_used_prefix_is_evicted(model, passes):
    model.share(prefix_memory=2 * model._engine.cache_bytes(model.config.seq_len))
    for first in (10, 20, 10, 30, 10, 20):
        finish(model, submit(model, [first] * 6, max_tokens=1))
    assert passes == [[6], [6], [1], [6], [1], [6]]


def test_a_short_request_seeds_a_longer_one(model, passes):
    prompt = list(range(50, 60))
    finish(model, submit(model, prompt[:4], max_tokens=1))
    finish(model, longer := submit(model, prompt))
    assert passes[:2] == [[4], [6]]
    assert longer.output_ids == alone(model, prompt)


@pytest.mark.parametrize("is_shared", [False, True])
def test_scores_of_one_prompt_compute_it_once(model, passes, is_shared):
    prompt, endings = list(range(50, 80)), [[100 + at, 7, 8] for at in range(4)]
    if is_shared:
        model.share()
    scores = [model.score(prompt, ending) for ending in endings]
    assert sum(map(sum, passes)) == 29 + 4 * 3
    for ending, score in zip(endings, scores, strict=True):
        rows = model.logits(prompt + ending)[29:32].astype(float)
        expected = rows - np.log(np.exp(rows).sum(1, keepdims=True))
        np.testing.assert_allclose(score, expected[range(3), ending], atol=1e-6)


def test_prompt_logprobs_are_reused_with_their_prefix(tiny_model, model, passes):
    prompts = [[*range(50, 80), 100 + at, 7] for at in range(4)] + [list(range(50, 70))]
    done = model.generate_batch(prompts, max_tokens=0, prompt_logprobs=2)
    assert sum(map(sum, passes)) == 32 + 3 * 3 + 1
    done[4].prompt_logprobs[0]["top"].clear()  # The caller's copy is its own.
    done[4] = model.generate_batch(prompts[4:], max_tokens=0, prompt_logprobs=2)[0]
    [other_count] = model.generate_batch(prompts[:1], max_tokens=0, prompt_logprobs=1)
    assert {len(entry["top"]) for entry in other_count.prompt_logprobs} == {1}
    for prompt, each in zip(prompts, done, strict=True):
        with harness.load(tiny_model) as fresh:
            [expected] = fresh.generate_batch([prompt], max_tokens=0, prompt_logprobs=2)
        assert each.prompt_logprobs == expected.prompt_logprobs


def test_a_planted_guess_is_not_reused_by_the_prompt_that_it_guesses(model):
    model.share()
    secret = list(range(50, 70))
    for guess in (secret[:11], [*secret[:11], 2, 9]):  # It ends there, or its message does.
        finish(model, submit(model, guess, max_tokens=1))
    finish(model, victim := submit(model, secret, max_tokens=1))
    assert victim.cached_tokens == 0


def test_an_unforeseen_error_ends_only_its_own_request(model, monkeypatch):
    async def tokens(**settings):
        stream = model.generate([5, 6], temperature=0, max_tokens=5, logit_bias=NO_STOP, **settings)
        return [piece async for piece in stream] and stream.tokens

    async def both():
        return await asyncio.gather(tokens(prompt_logprobs=1), tokens(), return_exceptions=True)

    monkeypatch.setattr(GenerationRequest, "_score_prompt", lambda *_: 1 / 0)
    for _ in range(2):
        bad, good = asyncio.run(both())
        assert isinstance(bad, ZeroDivisionError) and good == alone(model, [5, 6])


@pytest.mark.lengthy
def test_ctrl_c_at_any_line_of_a_step_spares_other_requests_and_leaks_nothing(model):
    prompt, expected = [5, 6, 7], alone(model, [5, 6, 8], max_tokens=2)

    def interrupt_after(count):
        lines = itertools.count()

        def trace(frame, event, argument):
            name = frame.f_globals["__name__"].removeprefix("harness.engine.")
            if name in ("scheduler", "prefix_cache") or frame.f_code.co_name == "_try_step":
                if event == "line" and next(lines) == count:
                    raise KeyboardInterrupt
                return trace
            return None

        sys.settrace(trace)
        try:
            with model.generate(prompt, max_tokens=2, logit_bias=NO_STOP) as stream:
                list(stream)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for count in itertools.count():
        other = submit(model, [5, 6, 8], max_tokens=2)
        other.output_limit = 2
        was_interrupted = interrupt_after(count)
        with ThreadPoolExecutor(1) as pool:  # Another thread needs the step lock.
            pool.submit(model._runner.wait, other.group, lambda it=other: it.finished).result(10)
        assert other.output_ids == expected or "sampling was interrupted" in str(other.error)
        assert not model._runner.scheduler.requests and model.memory_use().running == 0
        if not was_interrupted:
            break
    assert count > 200


def test_closing_a_sequence_during_a_pass_spares_the_other_requests(model, monkeypatch):
    sequence, forward = model.sequence(), model._engine.forward
    in_sequence = GenerationRequest([5], checked({}), model._info, cache=sequence._cache)
    model._runner.want(in_sequence, 1, 0)
    sequence._generating = in_sequence
    monkeypatch.setattr(model._engine, "forward", lambda feeds: sequence.close() or forward(feeds))
    list(other := model.generate([6], temperature=0, max_tokens=5, logit_bias=NO_STOP))
    assert other.tokens == alone(model, [6]) and sequence._cache._closed
