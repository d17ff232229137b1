"""A model's forward pass as a list of named steps, each an operation on earlier steps' outputs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from harness.checkpoint import Checkpoint, DeltaSpec, ExpertSpec, Tensor
from harness.numpy_pass import operations as ops
from harness.numpy_pass.operations import Array, Operation
from harness.rope import halves

TOKENS = "tokens"  # the first step's input: ids, (..., positions)


class Step(NamedTuple):
    name: str  # of its output, as in a tensor dump
    operation: Operation
    inputs: tuple[str, ...]
    width: int
    layer: int | None = None
    head_dim: int | None = None  # set if its columns are heads, side by side
    is_paired: bool = False  # It holds queries or keys, whose adjacent columns RoPE rotates.
    # If Hugging Face has its columns in another order, this is the place there of each of ours.
    hf_columns: Array | None = None

    @property
    def kind(self) -> str:
        """Its name within a layer."""
        return self.name.rpartition(".")[2]


def steps_of(checkpoint: Checkpoint) -> list[Step]:
    config, tensors = checkpoint.config, checkpoint.tensors
    embedding = ops.Embedding(tensors["embedding"], config.embedding_scale)
    steps, stream = [Step("embedding", embedding, (TOKENS,), config.dim)], "embedding"
    if config.ple_dim:
        steps += _per_layer_embedding_steps(checkpoint)
    for index in range(config.n_layers):
        steps += _Layer(checkpoint, index).build(stream)
        stream = steps[-1].name
    final_norm = ops.Norm(tensors["final_norm"], config.norm_eps)
    classifier = ops.Linear(checkpoint.classifier, None, config.logit_divisor, config.logit_softcap)
    return [
        *steps,
        Step("final_norm", final_norm, (stream,), config.dim),
        Step("logits", classifier, ("final_norm",), config.vocab_size),
    ]


def kv_steps(checkpoint: Checkpoint, layer: int) -> tuple[str, str]:
    """Return the names of the steps that give the keys and values which that layer caches."""
    return f"layers.{layer}.k_rope", f"layers.{layer}.v{'_norm' * checkpoint.config.v_norm}"


def _per_layer_embedding_steps(checkpoint: Checkpoint) -> list[Step]:
    config, tensors = checkpoint.config, checkpoint.tensors
    width = config.n_layers * config.ple_dim
    embedding = ops.Embedding(tensors["ple_embedding"], math.sqrt(config.ple_dim))
    projection = ops.Linear(tensors["ple_projection"], divisor=math.sqrt(config.dim))
    norm = ops.Norm(tensors["ple_norm"], config.norm_eps)
    return [
        Step("ple_embedding", embedding, (TOKENS,), width),
        Step("ple_projection", projection, ("embedding",), width),
        Step("ple_norm", norm, ("ple_projection",), width),
        Step("ple_inputs", ops.ScaledSum(2**-0.5), ("ple_norm", "ple_embedding"), width),
    ]


class _Layer:
    """Lists one layer's steps. A method takes the names of steps, and returns that of its last.

    Matmuls that share an input are adjacent, so that the quantiser can take them together.
    """

    def __init__(self, checkpoint: Checkpoint, index: int) -> None:
        self.checkpoint, self.config, self.index = checkpoint, checkpoint.config, index
        self.kind, self.prefix = self.config.layer_kind(index), f"layers.{index}."
        self.activation = ops.gelu_tanh if self.config.gelu else ops.silu
        self.steps: list[Step] = []

    def build(self, stream: str) -> list[Step]:
        config, dim = self.config, self.config.dim
        x = self.norm("attention_norm", dim, stream)
        if self.kind.mixer == "attention":
            x = self.attention(x)
        elif self.kind.mixer == "delta" and config.delta:
            x = self.gated_delta_rule(x, config.delta)
        else:
            convolution = ops.ShortConvolution(ops.Convolution(self.tensor("conv")))
            x = self.add("conv", convolution, dim, self.linear("conv_in", "conv_in", x))
        stream = self.residual("attention", stream, self.linear("attention_out", "wo", x))

        x = self.norm("ffn_norm", dim, stream)
        if self.kind.routed and config.experts:
            x = self.mixture_of_experts(x, config.experts)
        else:
            x = self.feed_forward(x)
        stream = self.residual("ffn", stream, x)

        if config.ple_dim:
            gate = ops.PerLayerGate(self.activation, self.index)
            x = self.linear("ple_gate", "ple_gate", stream)
            x = self.add("ple_hidden", gate, config.ple_dim, x, "ple_inputs")
            stream = self.residual("ple", stream, self.linear("ple_out", "ple_down", x))
        if config.layer_scale:
            self.add("out", ops.LayerScale(self.tensor("layer_scale")), dim, stream)
        return [*self.steps[:-1], self.steps[-1]._replace(name=self.prefix + "out")]

    def attention(self, x: str) -> str:
        config, size, source = self.config, self.kind.head_dim, self.kind.kv_from
        window, table = config.layer_spec(self.index)
        widths = {"q": config.n_heads * size}
        if source is None:
            widths["k"] = config.n_kv_heads * size
        rotated = config.rope_dim if table == 0 and config.rope_dim else size
        paired: dict[str, dict[str, Any]] = {
            name: {"head_dim": size, "is_paired": True, "hf_columns": halves(width, size, rotated)}
            for name, width in widths.items()
        }

        heads = {name: self.linear(name, f"w{name}", x, **paired[name]) for name in widths}
        if source is None:
            v = self.linear("v", "wv", x, head_dim=size)
        if config.attention_gate:
            gates = self.linear("attention_gate", "wg", x)
        for name in widths if config.qk_norm else ():
            heads[name] = self.norm(f"{name}_norm", widths[name], heads[name], **paired[name])
        if config.v_norm and source is None:
            ones = np.ones(size, np.float32)
            norm = ops.Norm(Tensor.from_array("v_norm", ones), config.norm_eps)
            self.add("v_norm", norm, widths["k"], v, head_dim=size)
        rotate = ops.Rope(None if table is None else config.rope_frequencies(table))
        for name, width in widths.items():
            heads[name] = self.add(f"{name}_rope", rotate, width, heads[name], **paired[name])

        attention = ops.Attention(size, config.score_scale, window)
        cached = kv_steps(self.checkpoint, self.index if source is None else source)
        x = self.add("attention", attention, widths["q"], heads["q"], *cached, head_dim=size)
        if config.attention_gate:
            gate = ops.AttentionGate(ops.sigmoid)
            x = self.add("attention_gated", gate, widths["q"], x, gates, head_dim=size)
        return x

    def gated_delta_rule(self, x: str, spec: DeltaSpec) -> str:
        size, width = spec.value_dim, spec.n_value_heads * spec.value_dim
        heads = values = channels = None
        if spec.n_value_heads > spec.n_key_heads > 1:
            heads, values, channels = spec.hf_orders()

        qkv = self.linear("delta_qkv", "delta_qkv", x, hf_columns=channels)
        z = self.linear("delta_z", "delta_z", x, head_dim=size, hf_columns=values)
        alphas, betas = (
            self.add(name, ops.Linear(self.tensor(name)), spec.n_value_heads, x, hf_columns=heads)
            for name in ("delta_alpha", "delta_beta")
        )
        convolution = ops.Convolution(self.tensor("conv"), ops.silu)
        qkv = self.add("delta_conv", convolution, spec.channels, qkv, hf_columns=channels)
        rule = ops.DeltaRule(spec, self.tensor("delta_rate"), self.tensor("delta_alpha_bias"))
        x = self.add("delta", rule, width, qkv, alphas, betas, head_dim=size, hf_columns=values)
        norm = ops.GatedNorm(ops.Norm(self.tensor("delta_norm"), self.config.norm_eps), ops.silu)
        return self.add("delta_gated", norm, width, x, z, head_dim=size, hf_columns=values)

    def feed_forward(self, x: str) -> str:
        gate, up = self.linear("gate", "gate", x), self.linear("up", "up", x)
        x = self.add("ffn_hidden", ops.Gate(self.activation), self.kind.hidden_dim, gate, up)
        return self.linear("ffn_out", "down", x)

    def mixture_of_experts(self, x: str, spec: ExpertSpec) -> str:
        logits = self.add("router", ops.Router(self.tensor("router")), spec.n_experts, x)
        routing = ops.Routing(spec, self.tensor("expert_bias") if spec.biased else None)
        weights = self.add("expert_weights", routing, spec.n_experts, logits)
        matrices = tuple(
            (self.tensor(f"{it}.gate"), self.tensor(f"{it}.up"), self.tensor(f"{it}.down"))
            for it in map("experts.{}".format, range(spec.n_experts))
        )
        experts = ops.Experts(matrices, ops.Gate(self.activation))
        return self.add("ffn_out", experts, self.config.dim, x, weights)

    def residual(self, block: str, stream: str, x: str) -> str:
        dim, scale = self.config.dim, self.config.residual_scale
        if f"{self.prefix}{block}_post_norm" in self.checkpoint.tensors:
            x = self.norm(f"{block}_post_norm", dim, x)
        return self.add(f"{block}_residual", ops.Residual(scale), dim, stream, x)

    def norm(self, name: str, width: int, x: str, **layout: Any) -> str:
        return self.add(name, ops.Norm(self.tensor(name), self.config.norm_eps), width, x, **layout)

    def linear(self, name: str, weights: str, x: str, **layout: Any) -> str:
        matrix = self.tensor(weights)
        bias = self.checkpoint.tensors.get(f"{self.prefix}{weights}_bias")
        return self.add(name, ops.Linear(matrix, bias), matrix.shape[0], x, **layout)

    def add(self, name: str, operation: Operation, width: int, *inputs: str, **layout: Any) -> str:
        self.steps.append(Step(self.prefix + name, operation, inputs, width, self.index, **layout))
        return self.prefix + name

    def tensor(self, name: str) -> Tensor:
        return self.checkpoint.layer(self.index, name)
