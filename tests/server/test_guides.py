"""The guides' Python examples, with small models in place of those that they name."""

import re
from pathlib import Path

import numpy as np
import pytest

import harness
from support.encoders import write_bert
from support.servers import serving

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page, server):
    """Return the names that they define."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    names = {}
    exec("\n".join(blocks).replace("http://127.0.0.1:8000/v1", server.url), names)
    return names


def test_the_serving_guide(server):
    names = run_examples("serving.md", server)
    names["client"].close()
    first, second = names["first"], names["second"]
    assert second.previous_response_id == first.id
    assert second.usage.input_tokens > first.usage.input_tokens
    assert names["decision"].answers[1].choice in ("Billing", "Shipping")


@pytest.mark.lengthy
def test_the_embeddings_guide(tmp_path, monkeypatch):
    """The weights are random."""
    pytest.importorskip("langchain_openai")
    write_bert(tmp_path / "all-minilm-l6-v2")
    write_bert(tmp_path / "ms-marco-minilm-l6-v2", reranker=True)
    load = harness.load
    monkeypatch.setattr(harness, "load", lambda name: load(tmp_path / name))
    with serving(tmp_path / "all-minilm-l6-v2") as server:
        names = run_examples("embeddings.md", server)
    served = [names["reply"].data[0].embedding, names["vector"]]
    np.testing.assert_allclose(served, names["vectors"][[0, 0]], atol=1e-6)
