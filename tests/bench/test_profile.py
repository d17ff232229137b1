import json
from dataclasses import replace

import pytest

from harness.bench import profile
from harness.bench.contracts import Workload
from harness.bench.plan import BenchModel, Plan
from harness.errors import BackendError, UsageError
from support.commands import harness
from support.contenders import TIMED

MODEL = BenchModel("timed", replace(TIMED, vocab_size=384))  # No panel has padding rows.


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(profile, "MIN_SECONDS", 1e-9)


def profile_of(backend, **plan):
    plan = Plan(kinds=("decode",), temperatures=(0.0,), **plan)
    [found] = profile.profiles([MODEL], [backend], plan, "float32")
    return found


@pytest.mark.needs_c
def test_the_rows_cover_the_whole_time_and_every_weight_once_a_token():
    [record] = json.loads(profile.as_json([profile_of("c_ref", length=64)]))["profiles"]
    rows = {row["operation"]: row for row in record["rows"]}
    assert (record["model"], record["workload"]) == ("timed (random weights)", "decode")
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert all(row["share"] >= 0 for row in rows.values())
    assert rows["Python"]["share"] > 0
    del rows["attention"]
    flops = sum(1e9 * (row["gflops"] or 0) * row["seconds_per_token"] for row in rows.values())
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64  # TIMED's q and o, k and v, and feed-forward
    assert flops == pytest.approx(2 * (2 * layer + 384 * 32))


def test_the_table_gives_each_figure_in_its_unit():
    rows = [
        profile.Row("matmul", 0.75, 0.003, 12.5, 25.0),
        profile.Row("Python", 0.25, 1e-3, None, None),
    ]
    found = profile.Profile("m", "b", 2, Workload("batch", 4, 100, 8), rows)
    title, _, _, _, *lines = profile.as_table(found, markdown=False).splitlines()
    assert (
        title == "m on b, 2 threads, batch of 8, 4 tokens at depth 100, greedy: 250 tokens a second"
    )
    assert [line.split() for line in lines] == [
        ["matmul", "75.0%", "3,000", "12.5", "25.0"],
        ["Python", "25.0%", "1,000"],
    ]


def test_what_cannot_be_profiled_is_refused_with_the_remedy():
    with pytest.raises(BackendError, match="Profile c_ref"):
        profile_of("pure_python", length=1)
    with pytest.raises(UsageError, match="Lower --depth"):
        profile_of("pure_python", depth=64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("demo --peer llama.cpp", "cannot go with --peer"),
        ("demo --json out.json", "--format json"),
        ("demo --workload train", "decode, prefill or batch"),
    ],
)
def test_other_options_are_refused(flags, message):
    assert message in harness("bench", "--profile", *flags.split(), status=2).stderr


@pytest.mark.needs_c
def test_the_command_profiles_greedy_decoding_by_default():
    assert (
        "1 thread, decode, 4 tokens, greedy"
        in harness("bench", "demo", "--profile", "--length", 4, "-j", 1).stdout
    )
