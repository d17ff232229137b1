"""Record what transformers computes, for the tests to expect: python tests/make_golden.py"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.conformance.ablations import ABLATED_MODELS
from harness.conformance.golden_models import (
    GOLDEN_ENCODERS,
    GOLDEN_MODELS,
    HIDDEN_STATES_MODEL,
    LAYER_MODELS,
    LOGITS_FILE,
)
from harness.conformance.golden_training import GOLDEN_TRAININGS, TRAINING_FILE
from support.grafts import grafted_logits
from support.oracle import (
    pytorch_training,
    transformers_encoding,
    transformers_hidden_states,
    transformers_logits,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Il était une fois, à 東京, un 🦙 qui",
    "1, 1, 2, 3, 5, 8,",
    "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n",
]


def record_models():
    logits = {}
    for name, golden in (GOLDEN_MODELS | ABLATED_MODELS).items():
        oracle = grafted_logits if name in LAYER_MODELS else transformers_logits
        logits[name] = oracle(golden.checkpoint(), golden.tokens())
    for name, golden in GOLDEN_ENCODERS.items():
        logits[name] = transformers_encoding(golden.checkpoint(), golden.texts())
    model = HIDDEN_STATES_MODEL
    states = transformers_hidden_states(model.checkpoint(), model.tokens()).swapaxes(0, 1)
    np.savez(LOGITS_FILE, **logits, **{f"{model.name}.hidden_states": states.copy()})


def record_trainings():
    results = {
        f"{name}.{quantity}": np.float32(values)
        for name, training in GOLDEN_TRAININGS.items()
        for quantity, values in pytorch_training(training).items()
    }
    np.savez(TRAINING_FILE, **results)


def record_smollm2():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    texts = {}
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=48)
        new = output[0, inputs["input_ids"].shape[1] :]
        texts[prompt] = tokenizer.decode(new, skip_special_tokens=True)
    path = Path(__file__).parent / "cli" / "smollm2_greedy.json"
    path.write_text(json.dumps(texts, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    record_models()
    record_trainings()
    record_smollm2()
