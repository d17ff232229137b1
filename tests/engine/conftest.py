import gzip

import pytest

import harness
from harness.engine.speculative import corpus
from harness.sources.resolve import demo_folder


@pytest.fixture
def passes(model, monkeypatch):
    """The number of tokens of each sequence, for each forward pass of ``model``."""
    seen, compute = [], model._engine.compute

    def counting(steps):
        seen.append([len(step.tokens) for step in steps])
        return compute(steps)

    monkeypatch.setattr(model._engine, "compute", counting)
    return seen


@pytest.fixture(scope="session")
def stories():
    """A small corpus that the demo model wrote."""
    with harness.load(demo_folder(), threads=1) as model:
        done = model.generate_batch([""] * 32, seed=1000, temperature=0.5, max_tokens=100)
    return gzip.compress("\f".join(each.text for each in done).encode())


@pytest.fixture
def story_corpus(stories, tmp_path, monkeypatch):
    """Put the stories in place of the shipped corpus. Returns a cache folder, not yet made."""
    (tmp_path / "corpus.txt.gz").write_bytes(stories)
    monkeypatch.setattr(corpus, "CORPUS", tmp_path / "corpus.txt.gz")
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
