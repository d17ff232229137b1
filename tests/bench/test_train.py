import json

import pytest

from harness.bench import tasks
from harness.bench.contender_run import ContenderRun
from harness.bench.contracts import Workload
from harness.bench.limits import training_operations
from harness.bench.output_check import OutputCheck
from harness.bench.plan import BenchModel, Plan, find_model
from harness.bench.runner import Benchmark
from harness.bench.workloads import BackendPeer, TrainerSession
from harness.checkpoint import Config
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness_backends.c_ref import CRef
from harness_backends.pure_python import PurePython
from support.commands import harness
from support.wrong_trainers import SOUND_UP_TO, Misreporting

STEP = Workload("train", 12, batch=2)


@pytest.fixture
def torch():
    """On one thread: with more, tiny operations crawl on a busy machine."""
    module = pytest.importorskip("torch")
    threads = module.get_num_threads()
    module.set_num_threads(1)
    yield module
    module.set_num_threads(threads)


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_train_times_baby_by_default_and_skips_those_that_cannot():
    backends = "--backend", "c_ref", "--backend", "quant_int8"
    options = "--workload", "train", "--length", 4, "--repeats", 1, "-j", 1, "--format", "json"
    cells = json.loads(harness("bench", *backends, *options).stdout)["cells"]
    timed, skipped = sorted(cells, key=lambda cell: cell["backend"])
    assert (timed["model"], timed["weights"], timed["checked"]) == ("baby", "random", "loss")
    assert (timed["status"], timed["length"], timed["batch"]) == ("ok", 4, 1)
    assert skipped["status"] == "skipped"
    assert "cannot train" in skipped["reason"]


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_bf16_is_timed_where_it_is_offered_and_labelled():
    backends = "--backend", "c_ref", "--backend", "pure_python"
    options = "--workload", "train", "--length", 64, "--repeats", 1, "-j", 1, "--format", "json"
    cells = json.loads(harness("bench", *backends, *options, "--precision", "bf16").stdout)["cells"]
    ours, other = sorted(cells, key=lambda cell: cell["backend"])
    assert ours["status"] == ("ok" if "bf16" in CRef().training_precisions() else "skipped")
    assert (ours["precision"], ours["share"]) == ("bf16", None)
    assert "cannot train in bf16" in other["reason"]


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_a_wrong_trainer_gets_no_speed_but_still_decodes():
    peers = [
        BackendPeer(Misreporting("always", 0)),
        BackendPeer(Misreporting("large", SOUND_UP_TO)),
    ]
    model = BenchModel("m", Config(16, 32, 1, 2, 2, SOUND_UP_TO + 1, 8))
    plan = Plan(kinds=("train", "decode"), repeats=1, budget=0.5)
    cells = {(c.backend, c.workload): c for c in Benchmark([model], peers, plan).run().cells}
    for name, reason in ("always", "conformance"), ("large", "wrong loss"):
        assert (cells[name, "train"].status, cells[name, "train"].samples) == ("failed", [])
        assert reason in cells[name, "train"].reason
    assert cells["large", "decode"].status == "ok"


def test_a_slow_trainer_is_skipped_before_it_loads(tmp_path):
    peer, plan = BackendPeer(PurePython()), Plan(kinds=("train",))
    cost = tasks.TokenCost(3e-8, 3e-8)
    run = ContenderRun(peer, "", 1, find_model("baby"), plan, tmp_path, cost)
    run.skip_infeasible()
    assert "too slow" in run.cells["train"].reason


@pytest.mark.needs_c
@pytest.mark.parametrize("tied", [True, False])
def test_pytorch_takes_the_same_steps_as_a_backend(torch, tied):
    from harness.bench.peers.torch_sessions import PyTorchSession

    checkpoint = seeded_checkpoint(Config(24, 40, 2, 4, 2, 50, 16, tied=tied, head_dim=10))
    with CRef().trainer(checkpoint, Options()) as trainer:
        sessions = TrainerSession(trainer), PyTorchSession(checkpoint, compiled=False)
        ours, theirs = ([session.loss(STEP) for _ in range(10)] for session in sessions)
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert OutputCheck(checkpoint).loss_error(theirs[0], STEP) is None


def test_the_operation_count_is_pytorchs_plus_causal_attention(torch):
    from torch.utils.flop_counter import FlopCounterMode

    from harness.bench.peers.torch_sessions import PyTorchSession

    config = Config(24, 40, 2, 4, 2, 50, 16)
    session = PyTorchSession(seeded_checkpoint(config), compiled=False)
    with FlopCounterMode(display=False) as counter:
        session.loss(STEP)
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    pairs = STEP.batch * sum(range(STEP.length + 1))  # of a query and a key at or before it
    attention = config.n_layers * pairs * config.q_dim * 2 * 2 * 3
    assert training_operations(config, STEP.length) * STEP.tokens == products + attention
