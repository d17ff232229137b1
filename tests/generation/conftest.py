import pytest

import harness


@pytest.fixture
def model(tiny_model):
    with harness.load(tiny_model) as model:
        yield model


@pytest.fixture
def passes(model, monkeypatch):
    """The number of tokens of each sequence, for each forward pass of ``model``."""
    seen, compute = [], model._engine.compute

    def counting(steps):
        seen.append([len(step.tokens) for step in steps])
        return compute(steps)

    monkeypatch.setattr(model._engine, "compute", counting)
    return seen
