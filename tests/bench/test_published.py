import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results")
    return runpy.run_path(str(ROOT / "results/publish.py"))


def test_all_speeds_come_from_one_cpu_and_every_file_is_used(publish):
    files = {path.stem: path for path in ROOT.glob("results/*.json")}
    assert set(files) == {*publish["RUNS"], *publish["OTHER_RESULTS"]}
    del files["quality"]  # It holds no speed.
    machines = [json.loads(it.read_text(encoding="utf-8"))["machine"] for it in files.values()]
    assert len({machine["cpu"] for machine in machines}) == 1


def test_the_chart_is_that_of_the_stored_results(publish):
    shown = publish["chart_text"]().encode()
    assert shown in (ROOT / "results/speed.png").read_bytes(), "Run python results/publish.py"


def test_each_ratio_is_between_contenders_that_took_turns_and_says_if_one_is_unchecked(publish):
    found = publish["matchups"](publish["RUNS"])
    assert found
    for each in found:
        assert each.ours.checked, each.model
        assert each.peer.checked or "unchecked" in each.columns()[1], each.model
        assert each.ours.group == each.peer.group, each.model
        assert not each.ours.contended and not each.peer.contended, each.model


def test_the_published_tables_are_those_of_the_stored_results(publish):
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
