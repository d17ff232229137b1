"""What the commands make of a model that generates no text. The weights are random."""

import pytest

from support.commands import harness


@pytest.mark.parametrize(
    "command",
    [
        "run MODEL -i a",
        "run MODEL --prompts a.txt",
        "chat MODEL",
        "eval MODEL a.txt",
        "convert MODEL a.gguf",
        "trace MODEL -i a --out dump",
        "diff MODEL .",
        "train --init-from MODEL --dataset a.txt",
        "train --init-from MODEL --dataset a.txt --lora 4",
    ],
)
def test_a_command_for_generators_refuses_and_writes_nothing(
    embedder, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("the cat\n" * 100)
    arguments = (embedder if it == "MODEL" else it for it in command.split())
    result = harness(*arguments, status=2 if command.startswith("diff") else 1)
    assert "This model is an embedding model, so it cannot" in result.output
    assert [it.name for it in tmp_path.iterdir()] == ["a.txt"]


def test_the_catalogue_lists_each_models_task():
    tasks = dict(line.split()[:2] for line in harness("models").stdout.splitlines())
    assert tasks["all-minilm-l6-v2"] == tasks["qwen3-embedding-0.6b"] == "embed"
    assert (tasks["ms-marco-minilm-l6-v2"], tasks["smollm2-135m"]) == ("rerank", "generate")
