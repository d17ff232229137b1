"""What a release stored opens in every later one. Never regenerate these examples: add new ones."""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import harness

HERE = Path(__file__).parent


def test_a_version_1_run_resumes_as_it_did_when_it_was_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "training" / "run_v1", tmp_path / "run"))
    assert harness("run", ".", "-i", "Line").stdout.startswith("Line")
    harness("train", "--resume", ".")
    losses = [json.loads(line)["loss"] for line in Path("metrics.jsonl").read_text().splitlines()]
    assert losses[3:] == pytest.approx([5.56376, 5.67951, 5.46101, 5.50867, 5.63924], abs=1e-4)


def test_version_1_benchmark_results_open_whole():
    path = HERE / "bench" / "results_v1.json"
    stored = json.loads(path.read_bytes())
    shown = json.loads(harness("bench", "--show", path, "--format", "json").stdout)
    assert len(stored["cells"]) == 6
    for old, new in zip(stored["cells"], shown["cells"], strict=True):
        assert old.items() <= new.items()
    assert (stored["machine"], stored["limits"]) == (shown["machine"], shown["limits"])
