import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "docs" / "make_reference.py"


def test_the_api_and_command_references_are_current():
    pages = runpy.run_path(str(SCRIPT))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert len(pages) == 2
    assert not stale, "Run `python docs/make_reference.py`."
