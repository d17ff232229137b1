"""``check --url`` on llama-server, with SmolLM2-135M and files that llama.cpp quantised."""

import shutil
import subprocess

import pytest

from harness.cli.check_url import check_url
from harness.sources.model_files import ModelFiles
from support.commands import HARNESS
from support.llama_server import llama_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed"),
]


@pytest.fixture(scope="module")
def original(smollm2, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "f32.gguf"
    subprocess.run([*HARNESS, "convert", smollm2, path], check=True)
    return path


@pytest.fixture
def check(smollm2, original, tmp_path, capsys):
    def run(kind, edit=lambda template: template):
        llama_cpp = pytest.importorskip("llama_cpp")
        settings, path = llama_cpp.llama_model_quantize_default_params(), tmp_path / "served.gguf"
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert llama_cpp.llama_model_quantize(bytes(original), bytes(path), settings) == 0
        template = tmp_path / "template.jinja"
        template.write_text(edit(ModelFiles(smollm2).tokenizer.chat_template))
        with llama_server(path, template) as server:
            return check_url(server.url, str(smollm2)), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("kind", "name"), [("F16", "16-bit floats"), ("Q8_0", "8-bit integers"), ("Q4_0", "Q4_0")]
)
def test_each_precision_passes_and_is_named(check, kind, name):
    passed, report = check(kind)
    assert passed and f"look like {name}" in report, report
    assert "prompts: passed (10 cases)" in report and "stopping: passed" in report


def test_one_other_word_in_the_default_system_prompt_fails(check):
    passed, report = check("Q8_0", lambda template: template.replace("helpful", "useful"))
    assert not passed and "prompts: FAILED (4 of 10 cases)" in report, report
    assert "useful" in report and "logprobs: passed" in report
