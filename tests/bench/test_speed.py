"""The workloads of `harness bench` through pytest-benchmark, in this process."""

import functools

import pytest

from harness import plugins
from harness.bench import tasks
from harness.bench.engines import EngineSession
from harness.bench.entrant import shortest
from harness.bench.models import STANDARD_MODELS, find_model
from harness.bench.plan import KINDS, Plan
from harness.bench.referee import Referee
from harness.contracts import Options
from harness.cores import usable_cores

LONGEST_ROUND = 1.5  # seconds, by the estimate

admit = functools.cache(tasks.admit)


@pytest.fixture(scope="module", params=STANDARD_MODELS[:-1])
def model(request):
    return find_model(request.param)


@functools.cache
def referee_of(model):
    return Referee(model.open())


@pytest.fixture(scope="module", params=list(plugins.installed().backends))
def loaded(request, model):
    """A session whose logits are right, and its pace."""
    backend = plugins.installed().backends[request.param]
    if reason := backend.unavailable():
        pytest.skip(reason)
    pace, referee = admit(backend), referee_of(model)
    if (
        pace.seconds(model.config, shortest(Plan().workload("decode", model.config)))
        > LONGEST_ROUND
    ):
        pytest.skip(f"{backend.name} is too slow for {model.name}")
    with backend.load(model.open(), Options(threads=usable_cores())) as engine:
        session = EngineSession(engine)
        assert referee.objection(session.logits(referee.tokens[:3]), backend.precision) is None
        yield backend.name, session, pace


@pytest.mark.parametrize("kind", KINDS)
def test_speed(benchmark, record_property, model, loaded, kind):
    name, session, pace = loaded
    workload = Plan().workload(kind, model.config)
    # The pace is measured on one thread and short prompts, so it overstates fast backends' times.
    if pace.seconds(model.config, workload) > 4 * LONGEST_ROUND:
        workload = shortest(workload)
        if pace.seconds(model.config, workload) > LONGEST_ROUND:
            pytest.skip(f"{name} is too slow for {kind} on {model.name}")
    benchmark.group = model.name if model.path else f"{model.name} (random weights)"
    benchmark.pedantic(
        lambda: session.run(workload),
        setup=lambda: session.ready(workload),
        rounds=3,
        warmup_rounds=1,
    )
    if benchmark.stats:
        speed = workload.tokens / benchmark.stats["median"]
        benchmark.extra_info.update(tokens=workload.tokens, tokens_per_s=speed)
        row = {"model": benchmark.group, "backend": name, "workload": kind}
        record_property("speed", row | {"tokens": workload.tokens, "tok/s": speed})
