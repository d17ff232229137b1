import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_published_tables_are_those_of_the_stored_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results")
    publish = runpy.run_path(str(ROOT / "results/publish.py"))
    pages = dict(publish["pages"]())
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, "Run python results/publish.py"
    placed = {place[2] for text in pages.values() for place in publish["PLACE"].finditer(text)}
    assert placed == set(publish["TABLES"])


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.S)
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = path.parent / name if name else path
            assert target.exists(), (path.name, name)
            assert not anchor or anchor in anchors(target), (path.name, name, anchor)
