"""Have an installed release write its examples, which are never edited or written again:

PYTHONPATH=tests RELEASE/bin/python -P -m release.record tests/release/COMMIT
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from release.observations import observe_model, observe_resumed
from release.surface import describe

TEXT = "".join(f"Line {n}: café {n * n} is the square of {n}.\n\n" for n in range(60))
CHATS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}]}
    for n in range(12)
]
SHAPE = "--dim 8 --layers 1 --heads 2 --multiple-of 8 --tied"
PAUSED = "--steps 8 --pause-at 4 --eval-every 2 --lr 0.01"
RUNS = {
    "run_chuck": f"--dataset text.txt {SHAPE} --ctx 8 {PAUSED}",
    "run_json": f"--dataset text.txt {SHAPE} --ctx 8 {PAUSED} -z foreign/tokenizer.json",
    "run_adamw": f"--dataset text.txt {SHAPE} --ctx 64 {PAUSED} -z bpe:300 --optimizer adamw",
    "run_chat": f"--dataset chats.jsonl --init-from model --batch 2 {PAUSED}",
}
CONVERSIONS = ["model.gguf", "model.bin"]
BENCH = "--backend c_ref --workload decode --workload train --length 4 --repeats 3 --budget 1 -j 1"


def harness(line):
    subprocess.run([sys.executable, "-P", "-m", "harness", *line.split()], check=True)


def write_foreign_files():
    """A tokenizer.json with a template, and a llama2.c model whose tokens are TEXT's bytes."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 270, special_tokens=["<|end|>"], show_progress=False)
    Path("foreign").mkdir()
    tokenizer.save("foreign/tokenizer.json", pretty=False)
    settings = {"eos_token": "<|end|>", "chat_template": "{{ messages[-1].content }}<|end|>"}
    Path("foreign/tokenizer_config.json").write_text(json.dumps(settings))
    shape = dim, *_, vocab_size, context = 8, 8, 1, 1, 1, len(set(TEXT.encode())), 16
    weights = np.random.default_rng(0).normal(size=(vocab_size + 3 + 7 * dim + context) * dim)
    Path("foreign/bytes.bin").write_bytes(np.int32(shape).tobytes() + np.float32(weights).tobytes())


def write_examples():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    write_foreign_files()
    harness("convert foreign/bytes.bin model_bytes -z text.txt")
    for name, flags in RUNS.items():
        if name == "run_chat":
            harness("convert run_adamw model")
        harness(f"train {flags} --out {name}")
        record = Path(name, "run.json")  # its paths become relative to this folder
        record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))
    for name in CONVERSIONS:
        harness(f"convert model {name}")
    harness(f"bench model {BENCH} --json results.json")


def observe_examples():
    models = {name: observe_model(name) for name in [*RUNS, "model", "model_bytes", *CONVERSIONS]}
    with tempfile.TemporaryDirectory() as scratch:
        home = Path.cwd()
        os.chdir(shutil.copytree(home, Path(scratch, "copy"), symlinks=True))
        resumed = {}
        for name in RUNS:
            harness(f"train --resume {name}")
            resumed[name] = observe_resumed(name)
        os.chdir(home)
    return {"models": models, "resumed": resumed}


def write_lines(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    (folder / "stored").mkdir(parents=True)
    os.chdir(folder / "stored")
    write_examples()
    for name, observed in observe_examples().items():
        write_lines(folder / f"{name}.json", observed)
    write_lines(folder / "surface.json", describe("model"))
