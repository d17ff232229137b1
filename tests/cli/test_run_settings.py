import json

import pytest

from harness import load
from support.commands import harness
from support.scripted import BOS, byte_tokens, write_scripted


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--top-k", 3], {"top_k": 3}),
        (["--min-p", 0.8], {"min_p": 0.8}),
        (["--mirostat", 2], {"mirostat": 2}),
        (["--repetition-penalty", 0.1], {"repetition_penalty": 0.1}),
        (["--logit-bias", "70=9", "--logit-bias", "2=-inf"], {"logit_bias": {70: 9, 2: -1e9}}),
        (["--logit-bias", "13=99", "--stop", r"\n"], {"logit_bias": {13: 99}, "stop": "\n"}),
        (["--regex", "[0-9]{4}"], {"regex": "[0-9]{4}"}),
    ],
    ids=str,
)
def test_a_flag_means_what_its_keyword_does(tiny_model, flags, settings):
    (result,) = lines(harness("run", tiny_model, "-s0", "--json", "--logprobs", 0, *flags))
    with load(tiny_model) as model:
        text = "".join(model.generate(seed=0, **settings))
        assert result["text"] == text != "".join(model.generate(seed=0))
    assert [entry["token"] for entry in result["logprobs"]] == result["tokens"]


@pytest.mark.parametrize(
    ("flag", "source"), [("--schema", '{"const":\n[1]}'), ("--grammar", 'root ::= a\na ::= "[1]"')]
)
def test_constrained_output_is_printed_alone(tiny_model, tmp_path, flag, source):
    (tmp_path / "rules").write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert harness("run", tiny_model, "-i", "a", flag, tmp_path / "rules").stdout == "[1]\n"


def test_samples_are_the_runs_of_consecutive_seeds(tiny_model):
    run = ["run", tiny_model, "-i", "a", "--max-tokens", 5]
    alone = [harness(*run, "-s", seed).stdout for seed in (4, 5, 6)]
    assert harness(*run, "-s", 4, "--samples", 3, "--batch-size", 2).stdout == "\n".join(alone)


def test_prompts_are_answered_in_order_and_bad_rows_fail_alone(tiny_model):
    chat = b'{"messages": [{"role": "user", "content": "a"}]}'
    rows = [b'\xef\xbb\xbf{"prompt": "a"}', b"", b"{", b"\xe9", b"[]", b'{"messages": 3}', chat]
    run = ["run", tiny_model, "--max-tokens", 3]
    result = harness(*run, "-s", 1, "--prompts", "-", stdin=b"\r\n".join(rows), status=1)
    done = lines(result)
    assert [each["line"] for each in done if not each["error"]] == [1, 7]
    assert ("not JSON" in done[1]["error"], "UTF-8" in done[2]["error"]) == (True, True)
    assert "4 of 6 texts failed" in result.stderr
    assert done[0]["text"] == lines(harness(*run, "-s", 1, "-i", "a", "--json"))[0]["text"]
    for more in ([], ["--samples", 1]):
        reply = harness(*run, "-s", 6, "-m", "chat", "-i", "a", *more)
        assert reply.stdout == done[5]["text"] + "\n"


def test_a_full_context_mentions_slide_which_goes_past_it(tmp_path):
    model = write_scripted(tmp_path, [BOS, *byte_tokens(b"abcdefghijk")], seq_len=4)
    assert "--slide" in harness("run", model, "-t0").stderr
    assert harness("run", model, "-t0", "--slide", "--max-tokens", 11).stdout == "abcdefghijk\n"


@pytest.mark.parametrize(("prompt", "mentioned"), [("a", True), ("<|im_start|>a", False)])
def test_a_plain_prompt_on_a_chat_model_mentions_chat(tiny_model, prompt, mentioned):
    assert ("harness chat" in harness("run", tiny_model, "-i", prompt).stderr) == mentioned


@pytest.mark.parametrize(
    "flags", [["--logit-bias", "a"], ["--logprobs", 1], ["--prompts", "-", "-i", "a"]], ids=str
)
def test_a_misused_flag_is_named(tiny_model, flags):
    assert flags[0] in harness("run", tiny_model, *flags, status=2).stderr


def test_a_null_in_a_row_counts_as_a_missing_key(tiny_model):
    run = ["run", tiny_model, "--max-tokens", 3, "-s", 1, "--prompts", "-"]
    rows = [{"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}]
    padded = [{"prompt": None, "messages": None} | row for row in rows]
    plain, with_nulls = (
        harness(*run, stdin="\n".join(map(json.dumps, each))).stdout for each in (rows, padded)
    )
    assert with_nulls == plain


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "no rows"),
        ("\n \n", "no rows"),
        ('["a"]', "not a JSON object. Write one object on each line"),
        ('\n{"prompt": "a"},', "Line 2: The line is not JSON (Extra data: column 16)"),
        ('{"prompt": 12}', "must be text or a list of token ids, not 12"),
    ],
)
def test_a_prompts_file_that_gives_no_text_says_why(tiny_model, rows, cause):
    assert cause in harness("run", tiny_model, "--prompts", "-", stdin=rows, status=1).stderr


def test_an_empty_prompt_file_is_pointed_out(tiny_model):
    assert "-f file is empty" in harness("run", tiny_model, "-f", "-", stdin="").stderr
