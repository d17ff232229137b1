from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "numpy_backend"


@pytest.mark.parametrize(
    ("name", "language"),
    [("harness_numpy.py", "python"), ("pyproject.toml", "toml"), ("test_conformance.py", "python")],
)
def test_the_tutorial_lists_each_file_as_it_is(name, language):
    source = (EXAMPLE / name).read_text(encoding="utf-8")
    assert f"```{language}\n{source}```" in (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 100
