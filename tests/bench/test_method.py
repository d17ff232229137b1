import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from harness.bench.output_check import OutputCheck
from harness.bench.peers.libraries import LlamaCpp
from harness.bench.plan import BenchModel, Plan
from harness.bench.runner import Benchmark, _settings
from harness.checkpoint import Config
from harness.contracts import Options
from harness.errors import UsageError
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint
from harness.numpy_pass import reference_logits
from harness_backends.pure_python import PurePython
from support.checkpoints import write_hf
from support.contenders import TIMED, Clocked, faulty


def run(peers, probes=(), **plan):
    plan = Plan(**{"kinds": ("decode",), "length": 8, "repeats": 3} | plan)
    results = Benchmark([BenchModel("timed", TIMED)], peers, plan, probes).run()
    return {(cell.backend, cell.workload): cell for cell in results.cells}


@pytest.fixture(scope="module")
def sleepy_beside_a_busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as burner:
        try:
            return run(faulty("sleepy"))["sleepy", "decode"]
        finally:
            burner.kill()


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_warm_up_is_reported_apart(sleepy_beside_a_busy_core):
    cell = sleepy_beside_a_busy_core
    assert cell.warmup_s >= 1
    # A sleep never ends early, and a sample that held the warm-up would be below 16.
    assert all(20 < sample <= 100 for sample in cell.samples)
    assert len(cell.samples) == 3


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_another_process_on_a_core_marks_the_cell(sleepy_beside_a_busy_core):
    assert sleepy_beside_a_busy_core.contended


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_wrong_backends_get_no_speed_even_when_they_are_the_majority():
    cells = run([*faulty("wrong", "always wrong", "right"), Clocked("babbler", offset=1)])
    reasons = {"wrong": "wrong logits", "always wrong": "conformance", "babbler": "greedy token"}
    for name, reason in reasons.items():
        cell = cells[name, "decode"]
        assert (cell.status, cell.samples, cell.tokens_per_s) == ("failed", [], None)
        assert reason in cell.reason
    assert (cells["right", "decode"].status, cells["right", "decode"].checked) == ("ok", "logits")


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_a_crash_or_a_hang_fails_one_cell_and_leaves_no_process():
    before = psutil.Process().children()
    cells = run(faulty("crashing", "hanging"), kinds=("batch", "decode"), timeout=1.5, repeats=1)
    assert "died" in cells["crashing", "batch"].reason
    assert "no answer" in cells["hanging", "batch"].reason
    assert [cell.status for cell in cells.values()] == ["failed", "failed", "ok", "ok"]
    assert psutil.Process().children() == before


@pytest.mark.needs_c
def test_settings_take_turns_and_the_best_is_kept_with_its_share(tmp_path):
    log = tmp_path / "log"
    probe = SimpleNamespace(read_bandwidth=lambda size, _: size * 1e3, peak_flops=lambda _: 1e15)
    cell = run([Clocked("peer", ("200", "500"), log=log)], [probe], repeats=2)["peer", "decode"]
    assert log.read_text().split()[-4:] == ["200.0", "500.0", "500.0", "200.0"]
    assert cell.settings_tried == pytest.approx({"200": 200, "500": 500})
    assert (cell.setting, cell.own_clock, cell.checked) == ("500", True, "tokens")
    assert cell.share == pytest.approx(0.5)


def test_a_named_setting_narrows_only_the_peers_that_have_it():
    plan = Plan(settings=("500",))
    assert _settings(Clocked("a", ("200", "500")), plan) == ["500"]
    assert _settings(Clocked("b", ("200", "300")), plan) == ("200", "300")
    with pytest.raises(UsageError, match=r"'500' here\. Choose from '200', '300'"):
        Benchmark([], [Clocked("b", ("200", "300"))], plan)


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_cells_are_shortened_or_skipped_to_fit_time_and_memory(monkeypatch):
    monkeypatch.setattr("harness.bench.runner.available_bytes", lambda: 10**10)
    peers = [
        Clocked("slow", ("1",), offset=None, size=5 * 10**9),
        Clocked("glacial", ("0.01",), size=5 * 10**9),
        Clocked("huge", size=10**10),
    ]
    cells = run(peers)
    slow, glacial, huge = (cells[peer.name, "decode"] for peer in peers)
    assert (slow.status, slow.length, slow.shortened_from, slow.checked) == ("ok", 2, 8, None)
    assert (slow.group, glacial.group) == (0, 1)
    assert (glacial.status, huge.status) == ("skipped", "skipped")
    assert "too slow" in glacial.reason
    assert "memory" in huge.reason


def test_a_depth_beyond_the_context_is_skipped():
    assert "context is only 64" in run([Clocked("peer")], depth=64)["peer", "decode"].reason


def test_the_output_check_agrees_with_the_definition_of_the_maths():
    checkpoint = seeded_checkpoint(Config(24, 40, 2, 4, 2, 50, 8, tied=False, head_dim=10))
    sequences = [[1, 7, 49, 3, 3], [4, 0, 9, 20, 11]]
    with PurePython().load(checkpoint, Options()) as engine:
        expected = [engine.forward([(engine.new_cache(), each, "all")]) for each in sequences]
    np.testing.assert_allclose(reference_logits(checkpoint, sequences), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("bf16", "rounds_inputs", "error", "passes"),
    [
        (True, True, 0.06, True),
        (True, True, 0.3, False),
        (True, False, 0.06, False),
        (False, True, 0.06, False),
    ],
)
def test_rounding_is_allowed_only_to_a_peer_that_rounds_on_bf16_weights(
    tmp_path, bf16, rounds_inputs, error, passes
):
    checkpoint = seeded_checkpoint(Config(24, 40, 2, 4, 2, 50, 8))
    if bf16:
        checkpoint = read_checkpoint(write_hf(tmp_path, checkpoint, "bfloat16"))
    output_check = OutputCheck(checkpoint)
    [logits] = reference_logits(checkpoint, [output_check.tokens])
    off = logits + error * logits.std(axis=1, keepdims=True)
    peer = LlamaCpp("peer", "float32")
    peer.rounds_inputs = rounds_inputs
    assert (output_check.error(off, peer.arithmetic(checkpoint)) is None) == passes


@pytest.mark.needs_c
@pytest.mark.parametrize(("speed", "depth"), [("2000", 0), ("500", 4)])
def test_no_share_is_shown_above_the_limit_or_where_it_does_not_apply(speed, depth):
    probe = SimpleNamespace(read_bandwidth=lambda size, _: size * 1e3, peak_flops=lambda _: 1e15)
    cell = run([Clocked("peer", (speed,))], [probe], repeats=2, depth=depth)["peer", "decode"]
    assert cell.tokens_per_s == pytest.approx(int(speed)) and cell.share is None
