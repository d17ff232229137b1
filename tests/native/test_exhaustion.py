"""When the system refuses memory or a thread, a compiled backend raises, and works afterwards.

The refusals are real: each test is a program of its own, which caps its address space.
"""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

PRELUDE = """
import resource, sys
import psutil
from harness import plugins
from harness.checkpoint import Config
from harness.contracts import Options
from harness.errors import BackendError
from harness.formats.seeded import seeded_checkpoint

backend = plugins.installed().backend(sys.argv[1])
# So wide that the weights take 3 MB even as int8, and 128 tokens' activations 16 MB.
wide = seeded_checkpoint(Config(32, 32768, 1, 1, 1, vocab_size=32, seq_len=128))
tokens = [index % 32 for index in range(128)]

def logits(engine, cache=None, n=128):
    return engine.forward([(cache or engine.new_cache(), tokens[:n], "last")])

def refused(message, action):
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, unlimited[1]))
    try:
        action()
    except BackendError as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no error about {message!r}")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
"""


def run(code, backend):
    # With one arena, malloc has no reserve of address space to fall back on.
    done = subprocess.run(
        [sys.executable, "-P", "-c", PRELUDE + code, backend],
        env=os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.needs_c
@pytest.mark.parametrize("backend", ["c_ref", "quant_int8"])
def test_a_c_engine_survives_running_out(backend):
    code = """
other = backend.load(wide, Options(threads=1))
expected = logits(other)
refused("would not start 64 threads", lambda: backend.load(wide, Options(threads=64)))
refused("no room", lambda: backend.load(wide, Options(threads=1)))

engine = backend.load(wide, Options(threads=2))
cache = engine.new_cache()
refused("Memory or threads ran out", lambda: logits(engine, cache))
assert cache.length == 0
assert (logits(engine, cache) == expected).all()
"""
    run(code, backend)


@pytest.mark.needs_c
def test_the_c_trainer_survives_running_out():
    code = """
trainer, other = (backend.trainer(wide, Options(threads=1)) for _ in range(2))
refused("Memory or threads ran out", lambda: trainer.backward([tokens], [tokens]))
assert not trainer.gradients.any()
assert trainer.backward([tokens], [tokens]) == other.backward([tokens], [tokens])
assert trainer.gradients.any() and (trainer.gradients == other.gradients).all()
"""
    run(code, "c_ref")


@pytest.mark.lengthy
def test_a_numba_engine_survives_running_out():
    code = """
expected = logits(backend.load(wide, Options(threads=1)))
engine = backend.load(wide, Options(threads=2))
cache = engine.new_cache()
refused("would not start 2 threads", lambda: logits(engine, cache, 1))
refused("no room", lambda: logits(engine, cache))
assert (logits(engine, cache) == expected).all()
"""
    run(code, "numba")
