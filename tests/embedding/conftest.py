import pytest

from support.encoders import write_bert


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("reranker"), reranker=True)
