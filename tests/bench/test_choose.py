import json
from dataclasses import replace

import pytest

from harness.bench.choosing import conversation, labels
from harness.bench.results import Cell, Results
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_llama2c
from support.commands import harness
from support.scripted import CHATML, TINY
from support.vocabularies import write_tokenizer


def test_77_labels_are_listed_in_a_shared_system_prompt_and_no_query_repeats():
    systems, queries = ({conversation(n)[turn]["content"] for n in range(50)} for turn in (0, 1))
    assert (len(set(labels())), len(systems), len(queries)) == (77, 1, 50)
    assert systems.pop().splitlines()[1:] == labels()


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_a_model_is_checked_and_timed_unless_its_context_is_too_short(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size, extra=CHATML)
    roomy = write_llama2c(tmp_path / "m.bin", seeded_checkpoint(replace(TINY, seq_len=2048)))
    flags = "--workload", "choose", "--backend", "c_ref", "--repeats", 1, "--format", "json"
    timed, demo = json.loads(harness("bench", roomy, "demo", *flags).stdout)["cells"]
    assert (timed["status"], timed["checked"]) == ("ok", "logits")
    assert "labels does not fit" in demo["reason"]


@pytest.mark.parametrize("style", ["terminal", "html"])
def test_the_speed_is_in_queries(tmp_path, style):
    cell = Cell(model="m", backend="b", workload="choose", threads=1, length=4, samples=[4.0])
    Results({}, cells=[cell], complete=True).save(file := tmp_path / "a.json")
    assert "queries a second" in harness("bench", "--show", file, "--format", style).stdout
