import random

import pytest

from harness import plugins
from harness.checkpoint import Config
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness_backends.native.tuner import Tuner, Tuning, thread_counts

START = Tuning(threads=8, streams=2, prefetch_bytes=2048)


def tuner_of(most=16):
    return Tuner(START, thread_counts(START.threads, most), tunes_streams=True)


def run(tuner, seconds_of, passes, noise=0.03, seed=0):
    """Made-up passes of 1 to 3 rows. Returns their time, as if each had one row and no noise."""
    draw, total = random.Random(seed), 0
    for _ in range(passes):
        rows = draw.randint(1, 3)
        seconds = seconds_of(tuner.choose(rows))
        tuner.record(rows, rows * seconds * draw.lognormvariate(0, noise))
        total += seconds
    return total


def best_at(threads):
    return lambda tuning: 0.004 * max(tuning.threads / threads, threads / tuning.threads)


def test_thread_counts_include_both_ends_and_the_start():
    assert thread_counts(10, 20) == [1, 2, 3, 4, 6, 8, 10, 12, 16, 20]
    assert thread_counts(1, 1) == [1]


@pytest.mark.parametrize("threads", [1, 3, 8, 16])
def test_it_finds_the_best_thread_count(threads):
    run(tuner := tuner_of(), best_at(threads), 1000)
    assert tuner.best.threads == threads


def test_it_finds_streams_and_a_distance_that_gain_only_together():
    times = {(4, 512): 0.0034, (2, 2048): 0.004}
    run(tuner := tuner_of(8), lambda it: times.get(it[1:], 0.0046) * 8 / it.threads, 500)
    assert tuner.best == (8, 4, 512)


def test_it_follows_a_machine_that_gets_busy_and_then_idle():
    tuner = tuner_of()
    for threads in 8, 4, 8:
        run(tuner, best_at(threads), 2000)
        assert tuner.best.threads == threads


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("passes", "most_lost"), [(100, 0.05), (10_000, 0.015)])
def test_noise_does_not_mislead_it_and_trials_cost_little(seed, passes, most_lost):
    def seconds_of(tuning):
        return best_at(8)(tuning) * (1 if tuning[1:] == START[1:] else 1.1)

    total = run(tuner := tuner_of(), seconds_of, passes, noise=0.1, seed=seed)
    assert tuner.best == START
    assert total < (1 + most_lost) * passes * seconds_of(START)


def test_a_pass_of_a_new_size_is_never_an_experiment():
    tuner = tuner_of()
    for size in range(200):
        assert tuner.choose(size) == START
        tuner.record(size, 0.1)


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_a_slow_worker_is_left_out(monkeypatch):
    from harness_backends.native._native import ffi

    monkeypatch.setattr("harness_backends.native.engine.performance_cores", lambda: 2)
    # On a busy machine the worker seldom gets a core, so turns are long enough to include that.
    monkeypatch.setattr("harness_backends.native.tuner.TURN_SECONDS", 0.1)
    monkeypatch.setattr("harness_backends.native.tuner.TURNS_BEFORE_FEWER_THREADS", 0)
    checkpoint = seeded_checkpoint(Config(256, 1024, 2, 4, 4, vocab_size=512, seq_len=8))
    engine = plugins.installed().backend("c_ref").load(checkpoint, Options(threads=2))
    cache, tuner = engine.new_cache(), engine.tuners[0]
    expected = engine.forward([(cache, [1], "last")])
    engine._settings.trace = trace = ffi.new("Trace *", {"worker_delay": 0.02})
    assert tuner.best.threads == 2
    for _ in range(100_000):
        cache.truncate(0)
        assert (engine.forward([(cache, [1], "last")]) == expected).all()
        if tuner.best.threads == 1:
            break
    assert tuner.best.threads == 1 and trace.barrier_seconds > 0
