import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_published_tables_are_those_of_the_stored_results():
    publish = runpy.run_path(str(ROOT / "results/publish.py"))
    pages = dict(publish["pages"]())
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, "Run python results/publish.py"
    placed = {place[2] for text in pages.values() for place in publish["PLACE"].finditer(text)}
    assert placed == set(publish["TABLES"])
