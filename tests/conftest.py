import gc
import os
import re
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import harness
from harness.errors import DownloadError
from harness.formats.seeded import seeded_checkpoint
from harness.sources import locate_model
from harness.system.machine import usable_cores
from support.backends import BACKENDS, KERNELS, select_backend
from support.checkpoints import write_llama2c
from support.scripted import CHATML, TINY
from support.skips import summarise_skips
from support.vocabularies import write_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

REFERENCE_DATA = Path(
    os.environ.get("HARNESS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
)

# A shell's background jobs ignore SIGINT, and the Ctrl-C tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No folder can be made under a file, so no n-gram table is cached, and none is built.
os.environ["HARNESS_CACHE"] = str(Path(__file__, "cache"))

# Workers share the cores, and collecting garbage often slows the import of the oracles.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)


def pytest_xdist_auto_num_workers(config):
    """Benchmarks need the machine to themselves. A worker may hold a gigabyte."""
    return 0 if config.getoption("benchmark_only", False) else min(usable_cores(), 4)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if re.search(r"(every_kernel_set|byte_for_byte)\[pure_python", item.name):
            item.add_marker("lengthy")
        if item.get_closest_marker("needs_c") and not KERNELS:
            item.add_marker(pytest.mark.skip(reason="the C backends are not built"))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped")
    if skipped and not terminalreporter.hasopt("s"):
        terminalreporter.section("skipped tests, by reason (-rs lists them all)")
        for line in summarise_skips(it.longrepr[2].removeprefix("Skipped: ") for it in skipped):
            terminalreporter.line(line)


@pytest.fixture(scope="session")
def data():
    """The folder of real checkpoints and of outputs recorded from other programs."""
    if not REFERENCE_DATA.is_dir():
        reason = "no reference data: set HARNESS_TEST_DATA to its folder"
        (pytest.fail if os.environ.get("HARNESS_REQUIRE_TEST_DATA") else pytest.skip)(reason)
    return REFERENCE_DATA


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Each float32 backend, and each kernel set of it that this CPU runs."""
    return select_backend(request.param, monkeypatch)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A llama2.c file of random weights with a context of 40, beside its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    write_tokenizer(folder / "tokenizer.bin", TINY.vocab_size, extra=CHATML)
    return write_llama2c(folder / "tiny.bin", seeded_checkpoint(TINY))


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real SmolLM2-135M-Instruct."""
    try:
        return locate_model("smollm2-135m").weights
    except DownloadError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")


@pytest.fixture
def model(tiny_model):
    with harness.load(tiny_model) as model:
        yield model
