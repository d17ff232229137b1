import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.checkpoint import Config
from harness.formats.seeded import seeded_checkpoint
from harness.sources.resolve import demo_folder
from support.checkpoints import write_llama2c
from support.commands import HARNESS, harness
from support.scripted import BOS, EOS, IM_END, IM_START, TINY, byte_tokens, write_scripted
from support.vocabularies import write_tokenizer

SMOLLM2_GREEDY = json.loads(Path(__file__).with_name("smollm2_greedy.json").read_bytes())


@pytest.mark.parametrize("case", range(5))
def test_llama2c_output_is_reproduced_byte_for_byte(backend, data, case):
    folder = data / "stories260K"
    expected = json.loads((folder / "expected.json").read_bytes())[case]
    result = harness(
        "run", folder / "stories260K.bin", "--backend", backend.name, *expected["args"]
    )
    assert result.stdout_bytes == expected["stdout"].encode()
    assert result.stderr.startswith("achieved tok/s: ")


@pytest.mark.parametrize("prompt", SMOLLM2_GREEDY)
@pytest.mark.lengthy
def test_smollm2_gives_the_greedy_text_of_transformers(smollm2, prompt):
    result = harness("run", "smollm2-135m", "-t", 0, "--max-tokens", 48, "-i", prompt)
    assert result.stdout == prompt + SMOLLM2_GREEDY[prompt] + "\n"


def test_a_typed_chatml_prompt_has_real_newlines_and_ends_at_im_end(tmp_path):
    newline = byte_tokens(b"\n")[0]
    model = write_scripted(tmp_path, [newline, *byte_tokens(b"Yo"), IM_END, *byte_tokens(b"!")])
    typed = r"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    result = json.loads(harness("run", model, "-t", 0, "-i", typed, "--json").stdout)
    special = [token for token in result["prompt_tokens"] if token in (IM_START, IM_END, newline)]
    assert special == [IM_START, newline, IM_END, newline, IM_START, newline]
    assert (result["text"], result["finish_reason"]) == ("Yo", "stop")


def test_no_escape_keeps_backslashes(tiny_model):
    result = harness("run", tiny_model, "-i", r"a\n", "--no-escape", "--max-tokens", 0)
    assert result.stdout == "a\\n\n"


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["-n", 3], "abc"),
        (["-n", 0], "abcdefgh"),
        (["-n", 99], "abcdefgh"),
        (["-n", 5, "--max-tokens", 2], "ab"),
    ],
)
def test_steps_count_positions(tmp_path, flags, text):
    model = write_scripted(tmp_path, [BOS, *byte_tokens(b"abcdefghijk")], seq_len=8)
    result = harness("run", model, "-t", 0, *flags)
    assert result.stdout == text + "\n"
    assert ("context of 8 tokens is full" in result.stderr) == (len(text) == 8)


def test_steps_that_the_prompt_uses_up_are_explained(tiny_model):
    result = harness("run", tiny_model, "-i", "a b c d", "-n", 2)
    assert (result.stdout, "use up -n 2" in result.stderr) == ("a b\n", True)


@pytest.mark.parametrize("saved", [b"a\nb", b"a\r\nb", b"\xef\xbb\xbfa\nb"])
def test_a_prompt_file_gives_the_same_ids_however_it_was_saved(tiny_model, saved):
    from_file = harness("tokenize", tiny_model, "-f", "-", stdin=saved).stdout
    assert from_file == harness("tokenize", tiny_model, "-i", r"a\nb").stdout


def test_a_prompt_file_in_another_encoding_is_refused(tiny_model, tmp_path):
    (tmp_path / "p.txt").write_text("naïve", encoding="utf-16")
    assert "UTF-8" in harness("run", tiny_model, "-f", tmp_path / "p.txt", status=1).stderr


def test_a_mistake_gives_one_message_and_nothing_on_stdout(tiny_model):
    result = harness("run", tiny_model, "--backend", "cref", status=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert "c_ref" in result.stderr


def test_with_no_model_the_demo_tells_a_story_and_points_to_real_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = harness("run", "-t", 0)
    assert result.stdout.startswith("Once upon a time")
    assert "harness models" in result.stderr
    assert harness("run", "demo", "-t", 0).stdout == result.stdout
    assert sum(file.stat().st_size for file in demo_folder().iterdir()) < 2_000_000


@pytest.mark.needs_c
def test_a_float16_cache_is_used_or_refused():
    flags = ["--cache", "float16", "--against", "c_ref", "--max-tokens", 100, "--json"]
    result = json.loads(harness("eval", "demo", __file__, *flags).stdout)
    assert 0 < result["against"]["mean_kl"] < 1e-3
    refusal = harness("run", "--backend", "pure_python", "--cache", "float16", status=1)
    assert "has no float16 cache" in refusal.stderr


def test_print_config_goes_to_stderr(tiny_model):
    assert "dim 32" in harness("run", tiny_model, "-pc", 1, "-p", 0.5).stderr


def test_control_characters_reach_a_pipe_but_not_a_terminal(tmp_path):
    model = write_scripted(tmp_path, [BOS, *byte_tokens(b"\x1b[2J"), EOS])
    assert harness("run", model, "-t", 0).stdout == "\x1b[2J\n"
    ours, theirs = pty.openpty()
    subprocess.run([*HARNESS, "run", model, "-t0"], stdout=theirs, check=True, timeout=60)
    assert os.read(ours, 100) == b"\\x1b[2J\r\n"
    os.close(ours)
    os.close(theirs)


@pytest.fixture
def start_endless(tmp_path):
    """Starts runs on a model whose context takes minutes to fill."""
    config = Config(256, 256, 4, 4, 4, TINY.vocab_size, seq_len=200_000)
    model = write_llama2c(tmp_path / "long.bin", seeded_checkpoint(config))
    write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size)
    command = [*HARNESS, "run", model, "-n0", "-t0"]
    with contextlib.ExitStack() as stack:

        def start(*flags):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen([*command, *flags], **pipes))
            stack.callback(process.kill)
            return process

        yield start


def test_a_closed_pipe_ends_the_run_quietly(start_endless):
    process = start_endless("-i", r"a\nb")
    assert process.stdout.readline() == b"a\n"
    process.stdout.close()
    assert process.wait(timeout=20) == 1
    assert process.stderr.read() == b""


def test_ctrl_c_in_a_long_prompt_ends_the_run_quietly(start_endless, tmp_path):
    (tmp_path / "prompt").write_text("a\n" * 90_000)
    process = start_endless("-f", tmp_path / "prompt")
    process.stdout.read(180_000)  # the echo: the model is now reading the prompt
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=20)
    assert (process.returncode, errors.strip()) == (130, b"")


@pytest.mark.needs_c
def test_running_a_local_file_imports_nothing_heavy(tiny_model):
    command = [sys.executable, "-Ximporttime", *HARNESS[1:], "run", tiny_model]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"huggingface_hub", "tqdm", "tokenizers", "numba", "torch", "tabulate"}


@pytest.mark.parametrize("quota", [[], [0.5]], ids=["cores", "quota"])
def test_more_threads_than_can_run_are_not_started(tiny_model, monkeypatch, quota):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr("harness.system.machine.cpu_quotas", lambda: quota)
    described = harness("run", tiny_model, "-j", 16, "-pc", 1).stderr
    assert f"threads: {1 if quota else 2}\n" in described


def test_a_typed_byte_token_is_six_characters_and_a_generated_one_is_a_newline(tmp_path):
    model = write_scripted(tmp_path, [*byte_tokens(b">\n"), EOS])
    assert harness("run", model, "-t", 0, "-i", "<0x0A>").stdout == "<0x0A>\n\n"
