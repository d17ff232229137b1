import shlex
import subprocess

import pytest

from harness.cli.check import check_command
from harness.ports import invocations, maths
from harness.ports.check import candidate_for, verdicts
from harness.ports.command import Template
from harness.ports.maths import check_maths
from harness.ports.program import ProgramResult
from harness.ports.sampler import check_sampler
from harness.ports.tokenizer import check_tokenizer
from support.commands import HARNESS, harness

ALL_PASSED = "maths: passed (12 cases)\ntokenizer: passed (14 cases)\nsampler: passed (3 cases)\n"


def candidate(words, keep):
    return candidate_for(Template.parse(shlex.join(words)), 30, keep)


def test_a_right_port_passes_despite_banners_and_leaves_nothing(port, tmp_path, capsys):
    assert check_command(shlex.join(port("banner")), None, tmp_path / "kept")
    assert capsys.readouterr().out == ALL_PASSED  # no note: its draws are llama2.c's
    assert not list(tmp_path.iterdir())


def test_harness_run_passes_as_a_port(monkeypatch, tmp_path, capsys):
    def in_this_process(words, timeout, folder):
        return ProgramResult(harness(*words[1:]).stdout, "", None, False)

    monkeypatch.setattr(invocations, "run_program", in_this_process)
    assert check_command(shlex.join([HARNESS[0], "run"]), None, tmp_path)
    assert capsys.readouterr().out == ALL_PASSED


@pytest.mark.parametrize(
    ("check", "quirk", "cases", "cause"),
    [
        (check_maths, "quick_gelu", "feed_forward", "SwiGLU"),
        (check_maths, "first_value", "even_attention", "value cache"),
        (check_maths, "rope_halves", "rope", "adjacent pairs"),
        (check_maths, "kv_modulo", "grouped_heads", "KV head mapping"),
        (check_maths, "column_tail", "odd_hidden odd_dim", "vector tail"),
        (check_maths, "row_tail", "odd_vocabulary", "vector tail"),
        (check_maths, "always_tied", "own_classifier", "separate classifier"),
        (check_maths, "small_epsilon", "small_embedding", "epsilon"),
        (check_maths, "large_epsilon", "small_embedding", "epsilon"),
        (check_maths, "unshifted_softmax", "sharp_attention", "overflow"),
        (check_maths, "byte_position", "long_context", "late positions"),
        (check_tokenizer, "no_leading_space", "leading_space", "no leading space"),
        (check_tokenizer, "no_fallback", "byte_fallback utf8_fallback", "no byte fallback"),
        (check_tokenizer, "merge_by_id", "best_pair_right best_pair_left", "highest score"),
        (check_tokenizer, "rightmost", "tied_pairs", "leftmost"),
        (check_tokenizer, "kept_space", "print_spaces", "after BOS"),
        (check_tokenizer, "byte_names", "print_bytes", "names of byte tokens"),
        (check_sampler, "no_top_p", "top_p", "ignores -p"),
        (check_sampler, "own_random no_temperature", "temperature", "ignores the temperature"),
        (check_sampler, "no_seed", "other_seed", "ignores the seed"),
    ],
)
@pytest.mark.lengthy
def test_a_fault_fails_its_own_cases_and_is_named(port, tmp_path, check, quirk, cases, cause):
    verdict = check(candidate(port(quirk), tmp_path))
    assert [failure.case for failure in verdict.failures] == cases.split()
    assert all(cause in failure.cause for failure in verdict.failures)


@pytest.mark.parametrize(
    ("quirks", "expected"),
    [
        ("quick_gelu rope_halves column_tail small_epsilon always_tied", [False, True, True]),
        ("no_leading_space no_fallback kept_space no_top_p", [True, False, False]),
    ],
)
def test_the_verdicts_are_independent(port, tmp_path, quirks, expected):
    assert [v.ok for v in verdicts(candidate(port(quirks), tmp_path))] == expected


def test_only_the_named_part_is_checked(port):
    checked = harness("check", "--command", shlex.join(port("rope_halves")), "--only", "sampler")
    assert checked.stdout == "sampler: passed (3 cases)\n"


def test_honest_int8_passes(port, tmp_path):
    checked = verdicts(candidate([*port("int8"), "{model_int8}"], tmp_path))
    assert [(len(v.passed), v.failures) for v in checked] == [(14, []), (14, []), (3, [])]


@pytest.mark.parametrize(
    ("quirk", "case"),
    [
        ("group_32", "feed_forward"),
        ("group_64", "group_size"),
        ("scale_per_64", "group_size"),
        ("shared_scale", "group_scales"),
        ("rope_halves", "rope"),
    ],
)
def test_an_int8_fault_is_beyond_the_margin(port, tmp_path, monkeypatch, quirk, case):
    monkeypatch.setattr(maths, "CASES", maths.CASES[:3])  # for speed
    verdict = check_maths(candidate([*port(f"int8 {quirk}"), "{model_int8}"], tmp_path))
    assert [failure.case for failure in verdict.failures] == [case]


def test_another_random_generator_passes_with_a_note(port, tmp_path):
    verdict = check_sampler(candidate(port("own_random"), tmp_path))
    assert verdict.ok
    assert "random generator is not llama2.c's" in verdict.notes[0]


def test_the_printed_command_reproduces_a_failure(port, tmp_path, capsys):
    assert not check_command(shlex.join(port("rope_halves")), None, tmp_path / "kept here")
    (case,) = (tmp_path / "kept here").iterdir()
    command = (case / "command.txt").read_text()
    assert f"reproduce: {command}" in capsys.readouterr().out
    wrong = subprocess.check_output(command, shell=True, text=True)
    right = subprocess.check_output(command.replace("rope_halves", ""), shell=True, text=True)
    expected = (case / "expected.txt").read_text().strip()
    assert wrong == (case / "stdout.txt").read_text()
    assert right.startswith(expected)
    assert not wrong.startswith(expected)
