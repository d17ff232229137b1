import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

REFERENCE_DATA = Path(
    os.environ.get("HARNESS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
)


@pytest.fixture(scope="session")
def data():
    """The folder of real checkpoints and of outputs recorded from other programs."""
    if not REFERENCE_DATA.is_dir():
        reason = "no reference data: set HARNESS_TEST_DATA to its folder"
        (pytest.fail if os.environ.get("HARNESS_REQUIRE_TEST_DATA") else pytest.skip)(reason)
    return REFERENCE_DATA
