import pytest

import harness
from support.servers import serving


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
