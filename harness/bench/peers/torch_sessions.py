"""The sessions of the pytorch, transformers and peft peers. Each imports only its own libraries."""

from __future__ import annotations

import copy
import ctypes
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from harness.adapters import Adapters
from harness.bench.contracts import Session, Workload, prompt_tokens
from harness.bench.workloads import CLIP, RATE, WEIGHT_DECAY, TrainingSession
from harness.checkpoint import Checkpoint, Config
from harness.formats.huggingface import stored_name
from harness.formats.transforms import with_split_pairs
from harness.trainer import Tokens
from harness.training.optimizers import BETA1, EPSILON, AdamW

LAYER = (("attention_norm",), ("wq", "wk", "wv"), ("wo",), ("ffn_norm",), ("gate", "up"), ("down",))
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class _TorchTraining(TrainingSession):
    """Trains ``weights`` on ``loss(tokens, targets)``, with clipping and fused AdamW."""

    def __init__(self, config: Config, weights: list[Any], loss: Any, bf16: bool) -> None:
        super().__init__(config)
        self._weights, self._loss, self._bf16 = weights, loss, bf16
        groups = [
            {"params": [w for w in weights if w.ndim == ndim], "weight_decay": decay}
            for ndim, decay in [(1, 0.0), (2, WEIGHT_DECAY)]
        ]
        self._optimizer = torch.optim.AdamW(groups, RATE, (BETA1, AdamW.BETA2), EPSILON, fused=True)

    def step(self, tokens: Tokens, targets: Tokens) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            loss = self._loss(torch.from_numpy(tokens).long(), torch.from_numpy(targets).long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._weights, CLIP, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss.item())


class PyTorchSession(_TorchTraining):
    def __init__(self, checkpoint: Checkpoint, compiled: bool, bf16: bool = False) -> None:
        # Eager RoPE is one complex product. The compiler has no complex kernels, and vectorises
        # best when a head's pairs are split into halves, which leaves the scores as they are.
        model = _Llama(checkpoint, split_pairs=compiled)
        loss = torch.compile(model.loss, dynamic=False) if compiled else model.loss
        super().__init__(checkpoint.config, model.weights, loss, bf16)


class PeftSession(_TorchTraining):
    def __init__(
        self, checkpoint: Checkpoint, adapters: Adapters, compiled: bool, bf16: bool
    ) -> None:
        import peft

        base = load_llama(checkpoint, "sdpa").to(torch.bfloat16 if bf16 else torch.float32)
        lora = peft.LoraConfig(
            r=adapters.rank, lora_alpha=adapters.alpha, target_modules="all-linear"
        )
        model = peft.get_peft_model(base, lora)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        forward = torch.compile(model, dynamic=False) if compiled else model

        def loss(tokens: Any, targets: Any) -> Any:
            logits = forward(tokens, use_cache=False).logits
            return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

        super().__init__(checkpoint.config, weights, loss, bf16)


class TransformersSession(Session):
    def __init__(self, checkpoint: Checkpoint, threads: int, attention: str) -> None:
        from transformers import DynamicCache

        torch.set_num_threads(threads)
        self._config = checkpoint.config
        self._model = load_llama(checkpoint, attention)
        self._prefixes = {0: DynamicCache()}  # one sequence's KV cache, by depth

    def ready(self, workload: Workload) -> None:
        depth, count = workload.depth, workload.depth + workload.length
        prompts = [prompt_tokens(self._config, count, row) for row in range(workload.batch)]
        with torch.inference_mode():
            tokens = torch.tensor(prompts)
            if depth not in self._prefixes:
                self._prefixes[depth] = copy.deepcopy(self._prefixes[0])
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


def tune_process(threads: int) -> None:
    torch.set_flush_denormal(True)  # before there are threads, which inherit it
    torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":  # keep freed tensors' pages, or each step faults them in
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


class _Llama:
    def __init__(self, checkpoint: Checkpoint, split_pairs: bool) -> None:
        config = self._config = checkpoint.config
        self._split_pairs = split_pairs
        self.weights: list[Any] = []
        specs = config.tensor_specs()

        def rows(name: str) -> Any:
            tensor = checkpoint.tensors[name]
            if split_pairs and specs[name].rotated:
                tensor = with_split_pairs(tensor, config.head_dim)
            return tensor.float32()

        def weight(*names: str) -> Any:
            self.weights.append(torch.tensor(np.concatenate([*map(rows, names)])).requires_grad_())
            return self.weights[-1]

        self._embedding, self._final_norm = weight("embedding"), weight("final_norm")
        self._classifier = self._embedding if config.tied else weight("classifier")
        self._layers = [
            [weight(*(f"layers.{index}.{name}" for name in merged)) for merged in LAYER]
            for index in range(config.n_layers)
        ]
        # (seq_len, 1, head_dim / 2)
        self._cos, self._sin = (torch.tensor(each)[:, None] for each in checkpoint.rope_tables())
        self._rotations = torch.complex(self._cos, self._sin)

    def loss(self, tokens: Any, targets: Any) -> Any:
        config = self._config
        heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
        x = functional.embedding(tokens.flatten(), self._embedding)  # (batch * time, dim)
        for attention_norm, qkv, wo, ffn_norm, gate_up, down in self._layers:
            projected = functional.linear(self._norm(x, attention_norm), qkv)
            q, k, v = projected.view(*tokens.shape, -1, config.head_dim).split(heads, dim=2)
            attn_out = functional.scaled_dot_product_attention(
                self._rotate(q).transpose(1, 2),
                self._rotate(k).transpose(1, 2),
                v.transpose(1, 2),
                is_causal=True,
                enable_gqa=config.n_kv_heads != config.n_heads,
            )
            x = x + functional.linear(attn_out.transpose(1, 2).reshape(-1, config.q_dim), wo)
            gate, up = functional.linear(self._norm(x, ffn_norm), gate_up).chunk(2, dim=1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        logits = functional.linear(self._norm(x, self._final_norm), self._classifier)
        return functional.cross_entropy(logits, targets.flatten())

    def _norm(self, x: Any, gains: Any) -> Any:
        return functional.rms_norm(x, gains.shape, gains, self._config.norm_eps)

    def _rotate(self, x: Any) -> Any:  # (batch, time, heads, head_dim)
        time = x.shape[1]
        if self._split_pairs:
            (a, b), cos, sin = x.chunk(2, dim=3), self._cos[:time], self._sin[:time]
            return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=3)
        pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * self._rotations[:time]).flatten(3)


def load_llama(checkpoint: Checkpoint, attention: str) -> Any:
    import transformers

    config = checkpoint.config
    weights = {}
    for name, spec in config.tensor_specs().items():
        tensor = checkpoint.tensors[name]
        if spec.rotated:
            tensor = with_split_pairs(tensor, config.head_dim)
        weights[stored_name(name, config)] = torch.tensor(tensor.float32())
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
    model.model.rotary_emb.inv_freq = torch.from_numpy(config.rope_frequencies())
    return model
