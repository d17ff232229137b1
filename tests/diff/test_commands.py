import json

import numpy as np
import pytest

from support.checkpoints import write_hf
from support.commands import harness
from support.faulty_port import model_of, run_port, write_dump

TOKENS = list(range(3, 15))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_hf(tmp_path_factory.mktemp("llama"), model_of("llama"))


def dump_of(folder, kinds=None, **port):
    return write_dump(folder, TOKENS, run_port(model_of("llama"), TOKENS, **port), kinds)


def test_a_trace_holds_every_step_of_an_independent_port(llama, tmp_path):
    harness("trace", llama, "--tokens", str(TOKENS), "--out", tmp_path / "dump")
    assert np.fromfile(tmp_path / "dump/tokens.i32", "<i4").tolist() == TOKENS
    expected = run_port(model_of("llama"), TOKENS)
    assert {path.stem for path in tmp_path.glob("dump/*.f32")} == expected.keys()
    for name, values in expected.items():
        written = np.fromfile(tmp_path / f"dump/{name}.f32", "<f4")
        np.testing.assert_allclose(written, values.ravel(), atol=1e-4)


def test_a_trace_of_a_text_passes(tmp_path):
    harness("trace", "demo", "-i", "Once upon a time there was a cat", "--out", tmp_path)
    assert harness("diff", "demo", tmp_path).stdout.startswith("No fault found.\n")


def test_a_trace_replaces_only_a_dump_and_only_if_forced(tmp_path):
    command = "trace", "demo", "-i", "Hi", "--out", dump_of(tmp_path)
    assert "--force" in harness(*command, status=1).stderr
    (tmp_path / "notes.txt").write_text("mine")
    assert "not a tensor dump" in harness(*command, "--force", status=1).stderr
    (tmp_path / "notes.txt").unlink()
    harness(*command, "--force")
    harness("diff", "demo", tmp_path)


def test_a_fault_is_reported_in_text_json_and_html(llama, tmp_path):
    dump, page = dump_of(tmp_path / "<b>dump", fault="modulo", layer=1), tmp_path / "page.html"
    text = harness("diff", llama, dump, "--html", page, status=1).stdout
    assert text.startswith(
        "First wrong step: layers.1.attention\nWhere: every position; heads 1, 4;"
    )
    assert "reads KV head h % n_kv_heads" in text and "WRONG in layer 1" in text
    report = json.loads(harness("diff", llama, dump, "--json", status=1).stdout)
    assert (report["first_wrong"], report["cause"]) == ("layers.1.attention", "kv_head_mapping")
    html = page.read_text()
    assert html.count('class="wrong') == 1 and "&lt;b&gt;dump" in html and "<b>" not in html


def test_nan_is_blamed_on_the_step_that_makes_it(llama, tmp_path):
    tensors = run_port(model_of("llama"), TOKENS)
    names = list(tensors)
    for name in names[names.index("layers.1.gate") :]:
        tensors[name][4, 0] = np.nan
    write_dump(tmp_path, TOKENS, tensors)
    report = json.loads(harness("diff", llama, tmp_path, "--json", status=1).stdout)
    assert (report["first_wrong"], report["positions"]) == ("layers.1.gate", [4])
    assert "NaN" in harness("diff", llama, tmp_path, "--html", tmp_path / "a.html", status=1).stdout


def test_the_precision_can_be_required(llama, tmp_path):
    dump_of(tmp_path, precision="bf16")
    harness("diff", llama, tmp_path)
    harness("diff", llama, dump_of(tmp_path, precision="int8"), "--precision", "float32", status=1)


def test_a_port_that_crashed_is_told_where(llama, tmp_path):
    tensors = run_port(model_of("llama"), TOKENS[:1])
    written = dict(list(tensors.items())[:7])
    said = "layers.0.attention, where 6 query heads share 2 KV heads"
    assert said in harness("diff", llama, write_dump(tmp_path, TOKENS, written), status=2).stderr
    text = harness("diff", llama, write_dump(tmp_path, TOKENS[:1], written)).stdout
    assert text.startswith("No fault found up to layers.0.k_rope, where the dump ends.")
    assert said in text
    report = json.loads(harness("diff", llama, tmp_path, "--json").stdout)
    assert report["next_step"] == "layers.0.attention"


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("layers.1.k.f32", lambda data: data[:-6], "12 positions of 32 float32 values take 1,536"),
        ("layers.1.k.f32", lambda data: b"", "has 0 bytes"),
        ("layers.1.k.f32", lambda data: data * 2, "appends"),
        ("logits.f32", lambda data: data[-800:], "not only the last"),
        ("layers.1.kk.f32", lambda data: b"", "Is it layers.1.k?"),
        ("layers.3.out.f32", lambda data: b"", "has 3 layers"),
        ("tokens.i32", None, "is missing"),
        ("tokens.i32", lambda data: b"", "has 0 bytes"),
        ("tokens.i32", lambda data: data[:-1], "has 47 bytes"),
        ("tokens.i32", lambda data: data[::-1], "the vocabulary has 200 tokens"),
        ("tokens.i32", lambda data: np.array(TOKENS, "<i8").tobytes(), "not 64-bit"),
        ("tokens.i32", lambda data: data * 6, "the limit is 64"),
    ],
)
def test_a_damaged_dump_gets_a_clear_error(llama, tmp_path, name, damage, said):
    path = dump_of(tmp_path) / name
    if damage:
        path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    else:
        path.unlink()
    assert said in harness("diff", llama, tmp_path, status=2).stderr


def test_a_dump_needs_a_tensor(llama, tmp_path):
    assert "no tensors" in harness("diff", llama, dump_of(tmp_path, set()), status=2).stderr
