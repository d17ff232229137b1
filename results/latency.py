"""Record in latency.json how much of the time to a chat's first token the prefix cache saves.

python results/latency.py MODEL...

A chat is given as token ids, so that a model of random weights needs no template. As Qwen's
template does, the follow-up rewrites the last four tokens of the first prompt.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import harness
from harness.bench import results
from harness.files.atomic import atomic_write

CHAT_TOKENS, REWRITTEN_TOKENS = 1500, 4
NEW_TOKENS = 48  # of the reply and the next question, which the follow-up has to compute
REPEATS = 3


def first_token_seconds(model: harness.Model, prompt: list[int]) -> float:
    began = time.perf_counter()
    "".join(model.generate(prompt, max_tokens=1))
    return time.perf_counter() - began


def measure(name: str) -> dict[str, object]:
    cold, follow_up = [], []
    with harness.load(name) as model:
        for seed in range(REPEATS):
            size = CHAT_TOKENS + NEW_TOKENS
            ids = np.random.default_rng(seed).integers(1000, 30_000, size).tolist()
            cold.append(first_token_seconds(model, ids[:CHAT_TOKENS]))
            del ids[CHAT_TOKENS - REWRITTEN_TOKENS : CHAT_TOKENS]
            follow_up.append(first_token_seconds(model, ids))
    return {"model": Path(name).name, "cold_s": median(cold), "follow_up_s": median(follow_up)}


rows = [*map(measure, sys.argv[1:])]
with atomic_write(Path(__file__).with_name("latency.json")) as out:
    out.write(json.dumps({"machine": results.describe(), "models": rows}, indent=1).encode())
