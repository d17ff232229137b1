from dataclasses import replace
from pathlib import Path

import pytest

import harness
from harness.formats.seeded import seeded_checkpoint
from support.call_templates import FORMATS
from support.checkpoints import write_llama2c
from support.forecaster import KEY
from support.replies import load_chat_model
from support.scripted import TINY
from support.servers import serving
from support.vocabularies import write_tokenizer

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def server():
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(scope="session")
def model():
    with harness.load("demo", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A model of random weights whose context takes minutes to fill."""
    folder = tmp_path_factory.mktemp("endless")
    write_tokenizer(folder / "tokenizer.bin", TINY.vocab_size)
    return write_llama2c(folder / "m.bin", seeded_checkpoint(replace(TINY, seq_len=200_000)))


@pytest.fixture(scope="session")
def forecaster(tmp_path_factory):
    """A server with a key, whose random model says what ``support.forecaster`` scripts."""
    folder = tmp_path_factory.mktemp("forecaster")
    load_chat_model(folder, FORMATS["hermes"].template, ["<|im_start|>"]).close()
    setup = (
        f"import sys; sys.path[:0] = [{str(TESTS)!r}]; import support.forecaster as it; it.start()"
    )
    flags = "-z", folder / "tokenizer", "--api-key", KEY
    with serving(folder / "model.bin", *flags, setup=setup) as running:
        running.headers = {"Authorization": f"Bearer {KEY}"}
        yield running
