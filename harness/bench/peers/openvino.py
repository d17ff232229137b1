"""OpenVINO GenAI's LLMPipeline as a peer. It gives no logits, so its greedy tokens are checked."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from harness.bench.contracts import (
    Kind,
    Session,
    Subject,
    Timing,
    Unsupported,
    Workload,
    decoding_prompts,
    prompt_tokens,
)
from harness.bench.peers.libraries import Library
from harness.bench.workloads import TOP_P, prompt_for
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import Precision

PACKED_TYPES = frozenset({"Q4_0", "Q4_1", "Q4_K", "Q6_K"})  # that its GGUF reader takes
# It is given token ids, but it loads only a file that has a byte-level BPE tokenizer.
UNUSED_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt2",
    "tokenizer.ggml.tokens": ["<|end|>", "a", "b", "ab"],
    "tokenizer.ggml.token_type": [3, 1, 1, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 0,
}

SDPA, PAGED, LOOKUP = "SDPA", "paged attention", "prompt lookup"  # The last is paged too.
LOOKUP_SETTINGS = {"num_assistant_tokens": 3, "max_ngram_size": 3}


class OpenVino(Library):
    distributions = ("openvino-genai",)
    kinds = ("decode", "prefill", "generate")
    features = frozenset({"qkv_bias", "qk_norm"})
    rounds_inputs = True  # on a CPU that has bf16 instructions

    def __init__(self, name: str, precision: Precision) -> None:
        self.name, self.precision = name, precision

    def settings_for(self, kinds: Sequence[Kind]) -> Sequence[str]:
        return [SDPA, PAGED, LOOKUP] if "generate" in kinds else [SDPA, PAGED]

    def refuses(self, config: Config, workload: Workload) -> str | None:
        is_deep = workload.kind == "prefill" and workload.depth
        return "it cannot prefill at a depth" if is_deep else None

    def prepare(self, subject: Subject) -> None:
        self._file(subject)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        return _Pipeline(self._file(subject), subject, threads, setting)

    def _file(self, subject: Subject) -> Path:
        """Write the weights as they are stored, except that 16-bit floats must be float16."""
        from harness.formats.gguf_writer import write_gguf

        checkpoint = subject.checkpoint
        types = {it.packed.type for it in checkpoint.tensors.values() if it.packed}
        stored_as: Any = "q4_0" if types else "q8_0"  # The first keeps every packed type as it is.
        if self.precision == "float32":
            if checkpoint.layer(0, "wo").dtype not in ("float16", "bfloat16"):
                raise Unsupported("it reads no float32 weights from GGUF")
            checkpoint, stored_as = _in_float16(checkpoint), "stored"
        elif unread := types - PACKED_TYPES:
            raise Unsupported(f"it cannot read {' or '.join(sorted(unread))} weights from GGUF")
        return subject.file(
            f"{self.precision}-openvino.gguf",
            lambda path: write_gguf(path, checkpoint, stored_as, UNUSED_TOKENIZER),
        )


class _Pipeline(Session):
    def __init__(self, path: Path, subject: Subject, threads: int, setting: str) -> None:
        # With this package, importing OpenVINO would send usage statistics over the network.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        self._openvino, self._genai = map(import_module, ["openvino", "openvino_genai"])
        self._subject, self._config = subject, subject.checkpoint.config
        self._lookup = LOOKUP_SETTINGS if setting == LOOKUP else {}
        properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads}
        if setting == SDPA:
            properties["ATTENTION_BACKEND"] = "SDPA"
        else:
            scheduler = properties["scheduler_config"] = self._genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False  # A repeated prompt must be computed again.
            scheduler.max_num_batched_tokens = sys.maxsize  # as in its own default, for latency
            properties["prompt_lookup"] = bool(self._lookup)
        self._pipeline = self._genai.LLMPipeline(str(path), "CPU", **properties)

    def greedy(self, count: int) -> list[int]:
        return list(self._generate([[1]], count, ignore_eos=True).tokens[0])

    def run(self, workload: Workload) -> Timing | None:
        config, length = self._config, workload.length
        if workload.kind == "prefill":
            self._generate([prompt_tokens(config, length)], 1, ignore_eos=True)
            return None
        if workload.kind == "generate":
            tokenizer = self._subject.tokenizer()
            settings: dict[str, Any] = {"stop_token_ids": set(tokenizer.stop_ids)}
            settings["eos_token_id"] = min(tokenizer.stop_ids, default=0)
            if workload.temperature:
                settings |= {"do_sample": True, "temperature": workload.temperature}
                settings |= {"top_p": TOP_P, "rng_seed": workload.seed}
            result = self._generate([prompt_for(workload, tokenizer, config)], length, **settings)
        else:
            result = self._generate(decoding_prompts(config, workload), 1 + length, ignore_eos=True)
        passes = result.perf_metrics.raw_metrics  # The first is the prefill.
        return Timing(sum(passes.m_batch_sizes[1:]), sum(passes.m_durations[1:]) / 1e6)

    def _generate(self, prompts: list[list[int]], length: int, **settings: Any) -> Any:
        config = self._genai.GenerationConfig(max_new_tokens=length, **self._lookup, **settings)
        return self._pipeline.generate(self._openvino.Tensor(np.array(prompts, np.int64)), config)


def _in_float16(checkpoint: Checkpoint) -> Checkpoint:
    """float16 holds a bf16 weight exactly, unless that is under 2**-17 or over 65,504."""

    def narrowed(tensor: Tensor) -> Tensor:
        def read_rows(start: int, stop: int) -> Any:
            return tensor.float32(start, stop).astype(np.float16)

        return replace(tensor, dtype="float16", read_rows=read_rows)

    tensors = {name: narrowed(tensor) for name, tensor in checkpoint.tensors.items()}
    return Checkpoint(checkpoint.config, tensors)
