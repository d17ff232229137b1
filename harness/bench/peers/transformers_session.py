"""transformers in float32, with a bare greedy loop in place of the slower ``generate``."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from harness import rope
from harness.bench.contracts import Session, Workload, prompt_tokens
from harness.checkpoint import Checkpoint
from harness.formats.huggingface import stored_name


class TransformersSession(Session):
    def __init__(self, checkpoint: Checkpoint, threads: int, attention: str) -> None:
        torch.set_num_threads(threads)
        self._config = checkpoint.config
        self._model = load_llama(checkpoint, attention)
        self._prefixes = {0: transformers.DynamicCache()}  # one sequence's cache, by depth

    def ready(self, workload: Workload) -> None:
        depth, count = workload.depth, workload.depth + workload.length
        prompts = [prompt_tokens(self._config, count, row) for row in range(workload.batch)]
        with torch.inference_mode():
            tokens = torch.tensor(prompts)
            if depth not in self._prefixes:
                self._prefixes[depth] = transformers.DynamicCache()
                self._choose(tokens[:1, :depth], self._prefixes[depth])
            self._inputs, self._cache = tokens[:, depth:], copy.deepcopy(self._prefixes[depth])
            self._cache.batch_repeat_interleave(workload.batch)

    def run(self, workload: Workload) -> None:
        with torch.inference_mode():
            if workload.kind == "prefill":
                self._choose(self._inputs, self._cache)
                return
            tokens = self._inputs[:, :1]
            for _ in range(workload.length):
                tokens = self._choose(tokens, self._cache)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with torch.inference_mode():
            return np.asarray(self._model(torch.tensor([list(tokens)])).logits[0].numpy())

    def _choose(self, tokens: Any, cache: Any) -> Any:
        """Feed (batch, time) tokens, and return the greedy next ones: (batch, 1)."""
        # By position: releases differ on the name of the cache's parameter.
        output = self._model(tokens, None, None, cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(-1)


def load_llama(checkpoint: Checkpoint, attention: str) -> Any:
    config = checkpoint.config
    weights = {}
    for name, spec in config.tensor_specs().items():
        values = checkpoint.tensors[name].float32()
        if spec.rotated:
            values = values.reshape(-1, config.head_dim // 2, 2, config.dim).swapaxes(1, 2)
        weights[stored_name(name, config)] = torch.tensor(values.reshape(spec.shape))
    settings = transformers.LlamaConfig(
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        num_key_value_heads=config.n_kv_heads,
        head_dim=config.head_dim,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.seq_len,
        tie_word_embeddings=config.tied,
        rms_norm_eps=config.norm_eps,
    )
    model = transformers.LlamaForCausalLM.from_pretrained(
        None,
        config=settings,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation=attention,
    )
    frequencies = rope.frequencies(config.head_dim, config.rope_base)
    if config.rope_scaling is not None:
        frequencies = frequencies / config.rope_scaling.divisors(frequencies)
    model.model.rotary_emb.inv_freq = torch.from_numpy(frequencies)
    return model
