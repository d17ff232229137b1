import pytest

from harness.bench.contracts import Workload
from harness.bench.model_session import ModelSession
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness_backends.c_ref import CRef
from support.contenders import TIMED, FaultyEngine
from support.hybrids import HYBRIDS

pytestmark = pytest.mark.needs_c


class Recording(CRef):
    """Lists each pass's (position, tokens), for each sequence."""

    def load(self, checkpoint, options):
        engine, self.passes = FaultyEngine(super().load(checkpoint, options), None), []
        compute = engine.compute

        def record(steps):
            self.passes.append([(step.position, len(step.tokens)) for step in steps])
            return compute(steps)

        engine.compute = record
        return engine


@pytest.mark.parametrize(
    ("workload", "passes"),
    [
        (Workload("decode", 40), [[(at, 1)] for at in range(1, 41)]),
        (Workload("decode", 64), [[(at, 1)] for at in range(1, 64)]),  # The context is 64.
        (Workload("decode", 4, depth=60), [[(at, 1)] for at in range(60, 64)]),
        (Workload("batch", 3, batch=5), [[(at, 1)] * 5 for at in (1, 2, 3)]),
        (Workload("batch", 2, depth=20, batch=3), [[(at, 1)] * 3 for at in (20, 21)]),
        (Workload("prefill", 30), [[(0, 30)]]),
        (Workload("prefill", 9, depth=20), [[(20, 9)]]),
        (Workload("prefill", 40, depth=20), [[(20, 40)]]),
    ],
)
@pytest.mark.parametrize("config", [TIMED, HYBRIDS["qwen3_5"]], ids=["llama", "recurrent"])
def test_every_sample_times_the_whole_workload_and_no_more(config, workload, passes):
    backend = Recording()
    session = ModelSession(backend, seeded_checkpoint(config), Options())
    for _ in range(3):
        session.ready(workload)
        backend.passes.clear()
        timing = session.run(workload)
        assert backend.passes == passes
        assert (timing or workload).tokens == sum(n for each in passes for _, n in each)
