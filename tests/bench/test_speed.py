"""The workloads of `harness bench` through pytest-benchmark, in this process."""

import functools

import pytest

from harness import plugins
from harness.bench import tasks
from harness.bench.contender_run import shortest
from harness.bench.contracts import INFERENCE, Subject
from harness.bench.model_session import ModelSession
from harness.bench.output_check import OutputCheck
from harness.bench.peers.libraries import PyTorch
from harness.bench.plan import BABY, STANDARD_MODELS, Plan, find_model
from harness.bench.workloads import BackendPeer
from harness.contracts import Options
from harness.system.machine import usable_cores

LONGEST_ROUND = 1.5  # seconds, by the estimate

check_inference = functools.cache(tasks.check_inference)


@pytest.fixture(scope="module", params=STANDARD_MODELS[:-1])
def model(request):
    return find_model(request.param)


@functools.cache
def output_check_of(model):
    return OutputCheck(model.open())


@pytest.fixture(scope="module", params=list(plugins.installed().backends))
def loaded(request, model):
    """A session whose logits are right, and its pace."""
    backend = plugins.installed().backends[request.param]
    if reason := backend.unavailable():
        pytest.skip(reason)
    cost, output_check = check_inference(backend), output_check_of(model)
    if (
        cost.seconds(model.config, shortest(Plan().workload("decode", model.config)))
        > LONGEST_ROUND
    ):
        pytest.skip(f"{backend.name} is too slow for {model.name}")
    session = ModelSession(backend, model.open(), Options(threads=usable_cores()))
    with session.model:
        assert (
            output_check.error(session.logits(output_check.tokens[:3]), backend.precision) is None
        )
        yield backend.name, session, cost


@pytest.mark.parametrize("kind", INFERENCE)
def test_speed(benchmark, record_property, model, loaded, kind):
    name, session, cost = loaded
    workload = Plan().workload(kind, model.config)
    # The pace is measured on one thread and short prompts, so it overstates fast backends' times.
    if cost.seconds(model.config, workload) > 4 * LONGEST_ROUND:
        workload = shortest(workload)
        if cost.seconds(model.config, workload) > LONGEST_ROUND:
            pytest.skip(f"{name} is too slow for {kind} on {model.name}")
    measure(benchmark, record_property, model, name, session, workload)


# PyTorch is last, since it tunes the whole process for itself.
TRAINERS = [*map(BackendPeer, plugins.installed().backends.values()), PyTorch()]


@pytest.mark.timeout(PyTorch.compile_timeout)
@pytest.mark.parametrize(
    ("peer", "setting"),
    [(peer, setting) for peer in TRAINERS for setting in peer.settings()],
    ids=lambda value: getattr(value, "name", value),
)
def test_training_speed(benchmark, record_property, tmp_path, peer, setting):
    model = find_model(BABY)
    workload = Plan().workload("train", model.config)
    if reason := peer.unavailable():
        pytest.skip(reason)
    if "train" not in peer.kinds:
        pytest.skip(f"{peer.name} cannot train")
    if isinstance(peer, BackendPeer):
        if check_inference(peer.backend).seconds(model.config, workload) > 4 * LONGEST_ROUND:
            pytest.skip(f"{peer.name} is too slow to train {model.name}")
        tasks.check_trainer(peer.backend)
    session = peer.start(Subject(model.open(), tmp_path), usable_cores(), setting, [workload])
    assert output_check_of(model).loss_error(session.loss(workload), workload) is None
    measure(benchmark, record_property, model, f"{peer.name} {setting}".strip(), session, workload)


def measure(benchmark, record_property, model, name, session, workload):
    benchmark.group = model.label
    benchmark.pedantic(
        lambda: session.run(workload),
        setup=lambda: session.ready(workload),
        rounds=3,
        warmup_rounds=1,
    )
    if benchmark.stats:
        speed = workload.tokens / benchmark.stats["median"]
        benchmark.extra_info.update(tokens=workload.tokens, tokens_per_s=speed)
        row = {"model": benchmark.group, "backend": name, "workload": workload.kind}
        record_property("speed", row | {"tokens": workload.tokens, "tok/s": speed})
