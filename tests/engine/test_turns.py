"""Time-sharing, on a simulated clock."""

import gc
import threading
import time
from types import SimpleNamespace

import harness
from harness.engine import turns


def test_short_and_long_passes_get_equal_time_and_never_overlap(monkeypatch):
    clock, spent, running = SimpleNamespace(now=1.0), {0.003: 0.0, 0.1: 0.0}, []
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(turns, "GRACE", 0.2)  # Neither thread ever counts as idle.
    cores = turns.Turns()

    def run(seconds):
        while clock.now < 11.25:
            with cores.take(threading.current_thread()):
                running.append(seconds)
                clock.now += seconds
                spent[seconds] += seconds
                assert running == [seconds]
                running.clear()
        clock.now += 1

    threads = [threading.Thread(target=run, args=[seconds]) for seconds in spent]
    with cores.take(threading.current_thread()):  # until both wait
        for thread in threads:
            thread.start()
        while sum(it.n_waiting for it in list(cores._accounts.values())) < 2:
            time.sleep(0.001)
        clock.now += 0.25
    for thread in threads:
        thread.join()
    assert all(4.8 < seconds < 5.2 for seconds in spent.values())


def test_a_model_that_has_gone_leaves_no_account(tiny_model):
    cores = harness.Turns()
    for _ in range(3):
        with harness.load(tiny_model) as model:
            model.share(turns=cores)
            model.logits([1, 2])
    gc.collect()
    assert len(cores._accounts) == 1  # The last model is still referred to.
