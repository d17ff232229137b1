"""The dump code in docs/porting.md works as printed, and its tables are complete."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.diff.compare import diff
from harness.diff.mistakes import MISTAKES
from harness.diff.report import as_json
from harness.numpy_pass.steps import steps_of
from harness.sources.model_files import ModelFiles
from support.faulty_port import model_of, run_port
from support.hybrids import HYBRIDS

PAGE = (Path(__file__).parents[2] / "docs/porting.md").read_text("utf-8")
TOKENS = list(range(3, 15))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def code_under(heading):
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL)[1]


def function_under(heading, name):
    namespace = {}
    exec(code_under(heading), namespace)
    return namespace[name]


def assert_passes(checkpoint, count, precision="float32"):
    found = as_json(diff(checkpoint, Path("dump")))
    assert (found["first_wrong"], found["precision"]) == (None, precision)
    assert len(found["steps"]) == count
    return found


def test_the_numpy_code_and_the_tables():
    checkpoint = model_of("gemma3")
    tensors = run_port(checkpoint, TOKENS)
    function_under("NumPy", "dump")(TOKENS, tensors)
    fields = assert_passes(checkpoint, len(tensors))
    steps = [step for family in ("gemma3", *HYBRIDS) for step in steps_of(model_of(family))]
    names = [re.sub(r"\d+", "N", step.name) for step in steps]
    tables = "".join(line for line in PAGE.splitlines() if line.startswith("|"))
    listed = set(re.findall(r"`([\w.]+)`", tables))
    assert {*names, *fields, *(it.cause for it in MISTAKES)} <= listed


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_code():
    tensors, calls = run_port(model_of("llama"), TOKENS), []
    for position, token in enumerate(TOKENS):
        calls.append(f'dump(-1, "tokens.i32", &(int){{{token}}}, 1);')
        for layer, name, key in (1, "out", "layers.1.out"), (-1, "logits", "logits"):
            row = tensors[key][position].tolist()
            calls.append(f'dump({layer}, "{name}.f32", (float[]){{{str(row)[1:-1]}}}, {len(row)});')
    Path("port.c").write_text(f"{code_under('C')}int main(void) {{ {' '.join(calls)} }}\n")
    subprocess.run(["cc", "-Wall", "-Werror", "port.c", "-o", "port"], check=True)
    Path("dump").mkdir()
    subprocess.run([Path("port").absolute()], check=True)
    assert_passes(model_of("llama"), 2)


@pytest.mark.lengthy
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "float32"), ("bfloat16", "bf16")])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3Text"])
def test_the_pytorch_code(family, dtype, precision):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 160, "head_dim": 32}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    if family == "Gemma3Text":
        settings |= {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings, initializer_range=0.1)
    models = transformers.AutoModelForCausalLM
    models.from_config(config).save_pretrained("model")
    model = models.from_pretrained("model", dtype=getattr(torch, dtype))
    function_under("PyTorch hooks", "dump_model")(model, TOKENS)
    assert_passes(ModelFiles("./model").checkpoint, 3 + 2 * 12, precision)


@pytest.mark.lengthy
def test_qwen3_5_passes_in_the_order_of_hugging_face():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    settings = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    settings |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    settings |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
    settings |= {"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.1}
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**settings))
    model.save_pretrained("model")
    delta = {"in_proj_qkv": "qkv", "in_proj_z": "z", "in_proj_a": "alpha", "in_proj_b": "beta"}
    names = {f"0.linear_attn.{path}": f"0.delta_{name}" for path, name in delta.items()}
    names |= {"0.linear_attn.norm": "0.delta_gated", "0": "0.out", "1": "1.out"}
    names |= {f"1.self_attn.{it}": f"1.{it}" for it in ("q_norm", "k_norm")}
    tensors = {}
    for path, name in names.items():
        model.model.layers.get_submodule(path).register_forward_hook(
            lambda _, x, y, name=name: tensors.update({f"layers.{name}": y.numpy()})
        )
    with torch.no_grad():
        model.eval()(torch.tensor([TOKENS]))
    function_under("NumPy", "dump")(TOKENS, tensors)
    assert_passes(ModelFiles("./model").checkpoint, len(names))
