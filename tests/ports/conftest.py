import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def port_binary(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("no C compiler")
    binary = tmp_path_factory.mktemp("a port") / "port"
    source = Path(__file__).with_name("port.c")
    subprocess.run(["cc", "-O2", source, "-lm", "-o", binary], check=True)
    return binary


@pytest.fixture
def port(port_binary):
    """The words that run port.c with some quirks."""
    return lambda quirks="": ["env", f"QUIRKS={quirks}", str(port_binary)]
