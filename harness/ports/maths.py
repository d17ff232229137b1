"""The forward pass, judged by greedy text from seeded random models.

Each case adds one thing to the case it builds on, and runs only if that one passed. So a failure
points at what was added. tests/ports/record.py records the expected tokens from transformers.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.formats.seeded import seeded_checkpoint
from harness.ports.invocations import Candidate, Invocation, Verdict
from harness.ports.labels import BOS, FIRST_PIECE, find_tokens, labelled_vocabulary, spell
from harness.ports.program import Arguments
from harness.text.tokenizer import SPACE_MARK

RECORDED = Path(__file__).with_name("recorded.json")
PROMPT = "abcdefghijklm"
PIECES = dict.fromkeys(SPACE_MARK + PROMPT, 0.0)
FIRST_LABEL = FIRST_PIECE + len(PIECES)
SPARE_STEPS = 2  # ports disagree on whether -n counts BOS
# Every width is a multiple of 32, so no vector loop has a tail.
PLAIN = Config(128, 192, n_layers=2, n_heads=4, n_kv_heads=4, vocab_size=512, seq_len=80)


@dataclass(frozen=True)
class Case:
    name: str
    builds_on: str | None
    cause: str
    shape: Mapping[str, Any] = field(default_factory=dict)  # changes to PLAIN
    gains: Mapping[str, float] = field(default_factory=dict)  # by kind of tensor
    length: int = 48  # tokens compared
    prompt: str | None = None

    @property
    def config(self) -> Config:
        return dataclasses.replace(PLAIN, head_dim=0, **self.shape)

    def checkpoint(self, seed: int) -> Checkpoint:
        config = self.config
        # Embeddings near 1 hide the epsilon, and large queries make attention selective.
        gains = {"embedding": 8, "classifier": 8, "final_norm": 1 / 8, "wq": 3, **self.gains}
        tensors = {}
        for name, tensor in seeded_checkpoint(config, seed).tensors.items():
            values = tensor.float32() * np.float32(gains.get(name.rpartition(".")[2], 1))
            if name == "final_norm":
                values[::2] *= -1  # or else a shared classifier makes each token predict itself
            if name == ("embedding" if config.tied else "classifier"):
                # Only labels should be chosen, but BOS and the prompt need some embedding.
                values[:BOS] = values[BOS + 1 : FIRST_PIECE] = 0
                values[:FIRST_LABEL] /= 4
            tensors[name] = Tensor.from_array(name, values)
        return Checkpoint(config, tensors)


_TAIL = "a dropped vector tail: a loop over {} misses its last elements"
CASES = (
    Case(
        "feed_forward",
        None,
        "reading the checkpoint, RMSNorm, the matrix product, SwiGLU or the greedy choice",
        gains={"wo": 0},
    ),
    Case(
        "even_attention",
        "feed_forward",
        "the value cache, the softmax over positions, wv or wo (all scores are 0 here)",
        gains={"wq": 0, "wo": 2},
    ),
    Case(
        "rope",
        "even_attention",
        "RoPE, which turns adjacent pairs (2i, 2i + 1) of q and k with base 10000; "
        "or else the key cache or the scores' 1 / sqrt(head size)",
    ),
    Case(
        "grouped_heads",
        "rope",
        "the KV head mapping: query head h reads KV head h / (n_heads / n_kv_heads)",
        {"dim": 192, "n_heads": 6, "n_kv_heads": 2},
    ),
    Case("odd_hidden", "feed_forward", _TAIL.format("hidden_dim"), {"hidden_dim": 63}, {"wo": 0}),
    Case(
        "odd_dim",
        "rope",
        _TAIL.format("dim or the head size"),
        {"dim": 42, "n_heads": 3, "n_kv_heads": 3},
    ),
    Case(
        "odd_vocabulary",
        "feed_forward",
        _TAIL.format("the vocabulary"),
        {"vocab_size": 319},
        {"wo": 0},
    ),
    Case(
        "own_classifier",
        "feed_forward",
        "the separate classifier: a negative vocab_size announces it, after the RoPE tables",
        {"tied": False},
        {"wo": 0},
    ),
    Case(
        "small_embedding",
        "feed_forward",
        "RMSNorm's epsilon: it is 1e-5, added to the mean square under the root",
        gains={"wo": 0, "embedding": 2**-5, "down": 2**-7, "final_norm": 2**5},
    ),
    Case(
        "sharp_attention",
        "rope",
        "overflow in the softmax: subtract the largest score before exp",
        {"n_layers": 1},
        {"wq": 40},
        length=16,
    ),
    Case(
        "long_context",
        "rope",
        "late positions: a fixed-size buffer, the cache's layout, or drifting RoPE angles",
        {"dim": 64, "n_heads": 2, "n_kv_heads": 2, "n_layers": 1, "seq_len": 304},
        {"wq": 6, "wo": 2},
        length=300,
    ),
    Case(
        "prompt",
        "rope",
        "feeding the prompt: BOS comes first, and each token sees only those before it",
        prompt=PROMPT,
    ),
)


def check_maths(candidate: Candidate) -> Verdict:
    verdict = Verdict("maths")
    recorded = json.loads(RECORDED.read_text(encoding="utf-8"))["cases"]
    for case in CASES:
        if case.builds_on is None or case.builds_on in verdict.passed:
            # A prompt has two right texts: with the tokenizer's leading space, and without.
            seed, texts = recorded[case.name]["seed"], recorded[case.name]["tokens"]
            steps = case.length + SPARE_STEPS + (len(case.prompt) + 1 if case.prompt else 0)
            invocation = Invocation(
                case.name,
                case.checkpoint(seed),
                labelled_vocabulary(case.config.vocab_size, PIECES),
                Arguments(steps, prompt=case.prompt),
                spell(texts[0]),
            )
            candidate.attempt(invocation, partial(_judge, case, texts), verdict)
    if skipped := len(CASES) - len(verdict.passed) - len(verdict.failures):
        verdict.notes.append(f"{skipped} of {len(CASES)} cases wait for the failures to be fixed.")
    return verdict


def _judge(case: Case, texts: Sequence[list[int]], stdout: str) -> tuple[str, str] | None:
    found = find_tokens(stdout)[: case.length]
    if found in texts:
        return None
    if not found and case.builds_on is None:
        return "it printed none of the model's pieces", "the -z flag, or text that is not on stdout"
    index, expected = max((_first_difference(found, text), text) for text in texts)
    printed = spell(found[index : index + 1]) or "missing"
    problem = f"token {index + 1} of {case.length} is {printed}, not {spell([expected[index]])}"
    return problem, case.cause


def _first_difference(found: list[int], expected: list[int]) -> int:
    return next(i for i, token in enumerate(expected) if found[i : i + 1] != [token])
