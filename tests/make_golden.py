"""Record what transformers computes, for the tests to expect: python tests/make_golden.py"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.conformance.lessons import GOLDEN_TRAINING, LESSONS
from harness.conformance.specimens import GOLDEN, SPECIMENS
from support.oracle import pytorch_lesson, transformers_logits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Il était une fois, à 東京, un 🦙 qui",
    "1, 1, 2, 3, 5, 8,",
    "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n",
]


def record_specimens():
    logits = {
        name: transformers_logits(specimen.checkpoint(), specimen.tokens())
        for name, specimen in SPECIMENS.items()
    }
    np.savez(GOLDEN, **logits)


def record_lessons():
    results = {
        f"{name}.{quantity}": np.float32(values)
        for name, lesson in LESSONS.items()
        for quantity, values in pytorch_lesson(lesson).items()
    }
    np.savez(GOLDEN_TRAINING, **results)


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
    record_specimens()
    record_lessons()
    record_smollm2()
