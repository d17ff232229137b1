"""A decoder's forward pass, one token at a time, in the standard library alone.

It defines the maths that every other backend must match. Names follow llama2.c's run.c. To read a
plain Llama, follow ``hidden_states``, ``attention`` and ``feed_forward``, and skip each feature.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Any

from harness import rope
from harness.checkpoint import Checkpoint, Config, DeltaSpec, ExpertSpec
from harness.contracts import Floats, TokenEngine

Vector = Sequence[float]
Matrix = Sequence[Vector]  # (outputs, inputs)
# What one layer keeps, in two lists by position: attention's keys and values, or else the inputs of
# a convolution and any delta rule's states.
LayerCache = tuple[list[Vector], list[Any]]

GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Llama(TokenEngine):
    gives_hidden_states = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.config)
        # A norm's gains or a bias is stored as a matrix of one row.
        self.weights = {
            name: to_matrix(tensor.float32(), tensor.shape[-1])
            for name, tensor in checkpoint.tensors.items()
        }
        self.weights.setdefault("classifier", self.weights["embedding"])

    def allocate(self, capacity: int) -> list[LayerCache]:
        return [([], []) for _ in range(self.config.n_layers)]

    def release(self) -> None:
        self.weights.clear()

    def step(self, state: list[LayerCache], token: int, position: int) -> Floats:
        """Store the token's keys and values, and return its logits."""
        x = self.hidden_states(state, token, position)[-1]  # (dim,)
        logits = multiply(self.linear("classifier", x), 1 / self.config.logit_divisor)
        if cap := self.config.logit_softcap:
            logits = [cap * math.tanh(logit / cap) for logit in logits]
        return array("f", logits)  # (vocab_size,)

    def hidden_states(self, state: list[LayerCache], token: int, position: int) -> Matrix:
        """Run the layers. Return the input of each, and then the final norm's output."""
        config, inputs = self.config, []
        x = multiply(self.weights["embedding"][token], config.embedding_scale)  # (dim,)
        layer_embeddings = self.per_layer_embeddings(token, x) if config.ple_dim else None

        for index, cache in enumerate(state):
            layer, kind = f"layers.{index}.", config.layer_kind(index)
            inputs.append(x)
            for by_position in cache:
                del by_position[position:]  # what a truncated sequence left

            # The first half of a layer mixes this token with earlier ones.
            xb = self.norm(layer + "attention_norm", x)  # (dim,)
            if kind.mixer == "attention":
                mixed = self.attention(index, xb, state, position)
            elif kind.mixer == "delta" and config.delta:
                mixed = self.gated_delta_rule(layer, xb, cache, config.delta)
            else:
                mixed = self.short_convolution(layer, xb, cache)
            xb = self.norm(layer + "attention_post_norm", self.linear(layer + "wo", mixed))
            x = add(x, multiply(xb, config.residual_scale))

            # The second half works on this token alone.
            xb = self.norm(layer + "ffn_norm", x)  # (dim,)
            if kind.routed and config.experts:
                xb = self.mixture_of_experts(layer, xb, config.experts)
            else:
                xb = self.feed_forward(layer, xb)
            x = add(x, multiply(self.norm(layer + "ffn_post_norm", xb), config.residual_scale))

            if layer_embeddings:
                xb = glu(self.linear(layer + "ple_gate", x), layer_embeddings[index], config.gelu)
                xb = self.norm(layer + "ple_post_norm", self.linear(layer + "ple_down", xb))
                x = add(x, multiply(xb, config.residual_scale))
            if config.layer_scale:
                x = multiply(x, self.weights[layer + "layer_scale"][0][0])

        return [*inputs, self.norm("final_norm", x)]

    def attention(self, index: int, x: Vector, state: list[LayerCache], position: int) -> Vector:
        """Return the heads' outputs side by side: (q_dim,)."""
        config, layer, kind = self.config, f"layers.{index}.", self.config.layer_kind(index)
        key_cache, value_cache = state[index if kind.kv_from is None else kind.kv_from]

        # Project to this token's queries, and add its keys and values to the KV cache.
        q = self.norm(layer + "q_norm", self.linear(layer + "wq", x))  # (q_dim,)
        q = self.rotate(index, q, position)
        if kind.kv_from is None:
            k = self.norm(layer + "k_norm", self.linear(layer + "wk", x))  # (kv_dim,)
            v = self.linear(layer + "wv", x)  # (kv_dim,)
            if config.v_norm:
                v = rmsnorm_parts(v, [1] * kind.head_dim, config.norm_eps)
            key_cache.append(self.rotate(index, k, position))
            value_cache.append(v)

        # Each head attends to the positions in the sliding window, this one included.
        first, out = max(0, position + 1 - config.window(index)), []
        for q_head, kv_head in head_slices(config, index):
            keys = [key[kv_head] for key in key_cache[first:]]  # (positions, head_dim)
            values = [value[kv_head] for value in value_cache[first:]]
            out += attend(q[q_head], keys, values, config.score_scale)

        if config.attention_gate:
            gates = self.linear(layer + "wg", x)  # one for each element, or for each head
            parts = zip(split(out, len(out) // len(gates)), gates, strict=True)
            out = [value * sigmoid(gate) for part, gate in parts for value in part]
        return out

    def rotate(self, index: int, heads: Vector, position: int) -> Vector:
        """Apply RoPE, if this layer has it."""
        table = self.config.layer_spec(index).rope
        if table is None:
            return heads
        return apply_rope(heads, *rope_angles(self.config, table, position))

    def short_convolution(self, layer: str, x: Vector, cache: LayerCache) -> Vector:
        """Return C * conv(B * x): a convolution between two gates, with no activation."""
        b, c, x = split(self.linear(layer + "conv_in", x), self.config.dim)
        inputs, _ = cache
        inputs.append([*map(mul, b, x)])
        return [*map(mul, c, causal_convolution(self.weights[layer + "conv"], inputs))]

    def gated_delta_rule(self, layer: str, x: Vector, cache: LayerCache, spec: DeltaSpec) -> Vector:
        """Linear attention, in which each value head has a matrix that maps keys to values."""
        inputs, states = cache
        inputs.append(self.linear(layer + "delta_qkv", x))
        qkv = [*map(silu, causal_convolution(self.weights[layer + "conv"], inputs))]
        n_heads, qk_width = spec.n_key_heads, 2 * spec.n_key_heads * spec.key_dim
        qk = [unit_length(head) for head in split(qkv[:qk_width], spec.key_dim)]
        alphas, betas = self.linear(layer + "delta_alpha", x), self.linear(layer + "delta_beta", x)

        zeros = [[0.0] * spec.key_dim] * spec.value_dim
        states.append([*states[-1]] if states else [zeros] * spec.n_value_heads)
        out = []
        for head, v in enumerate(split(qkv[qk_width:], spec.value_dim)):
            q, k = qk[head % n_heads], qk[n_heads + head % n_heads]
            decay = math.exp(self.weights[layer + "delta_rate"][0][head] * softplus(alphas[head]))
            states[-1][head] = delta_update(states[-1][head], k, v, decay, sigmoid(betas[head]))
            out += multiply(matmul(states[-1][head], q), spec.key_dim**-0.5)
        z = self.linear(layer + "delta_z", x)
        return glu(z, self.norm(layer + "delta_norm", out), gelu=False)

    def feed_forward(self, prefix: str, x: Vector) -> Vector:
        """Return down(activation(gate(x)) * up(x))."""
        gate, up = self.linear(prefix + "gate", x), self.linear(prefix + "up", x)  # (hidden_dim,)
        return self.linear(prefix + "down", glu(gate, up, self.config.gelu))

    def mixture_of_experts(self, layer: str, x: Vector, spec: ExpertSpec) -> Vector:
        """Return the weighted sum of the feed-forward networks that the router chooses."""
        [bias] = self.weights.get(layer + "expert_bias", [[0.0] * spec.n_experts])
        out = [0.0] * len(x)
        for expert, weight in route(self.linear(layer + "router", x), bias, spec):
            out = add(out, multiply(self.feed_forward(f"{layer}experts.{expert}.", x), weight))
        return out

    def per_layer_embeddings(self, token: int, x: Vector) -> Matrix:
        """Return an input for each layer, from the token and its embedding: (n_layers, ple_dim)."""
        size = self.config.ple_dim
        looked_up = multiply(self.weights["ple_embedding"][token], size**0.5)
        projected = multiply(self.linear("ple_projection", x), self.config.dim**-0.5)
        return split(multiply(add(self.norm("ple_norm", projected), looked_up), 2**-0.5), size)

    def linear(self, name: str, x: Vector) -> Vector:
        """Multiply x by the named matrix, and add its bias if it has one."""
        out, bias = matmul(self.weights[name], x), self.weights.get(name + "_bias")
        return add(out, bias[0]) if bias else out

    def norm(self, name: str, x: Vector) -> Vector:
        """Apply the named RMSNorm, if the model has it."""
        if name not in self.weights:
            return x
        return rmsnorm_parts(x, self.weights[name][0], self.config.norm_eps)


def matmul(matrix: Matrix, x: Vector) -> list[float]:
    """(outputs, inputs) @ (inputs,) -> (outputs,)"""
    return [dot(row, x) for row in matrix]


def rmsnorm(x: Vector, gains: Vector, epsilon: float) -> list[float]:
    """Scale x to a root mean square of 1, and then each element by its learnt gain."""
    scale = inverse_rms(x, epsilon)
    return [gain * scale * value for gain, value in zip(gains, x, strict=True)]


def rmsnorm_parts(x: Vector, gains: Vector, epsilon: float) -> list[float]:
    """Normalise each part that is as long as the gains, such as each head."""
    return [value for part in split(x, len(gains)) for value in rmsnorm(part, gains, epsilon)]


def inverse_rms(x: Vector, epsilon: float) -> float:
    return 1 / math.sqrt(dot(x, x) / len(x) + epsilon)


def rope_angles(config: Config, table: int, position: int) -> tuple[Vector, Vector]:
    """Return the cosine and the sine of each pair's angle at this position."""
    cos, sin = rope.tables(config.rope_frequencies(table), position, position + 1)
    return cos[0].tolist(), sin[0].tolist()


def apply_rope(x: Vector, cos: Vector, sin: Vector) -> list[float]:
    """Rotate each adjacent pair of each head by that pair's angle."""
    rotated = []
    for pair in range(len(x) // 2):
        a, b = x[2 * pair], x[2 * pair + 1]
        c, s = cos[pair % len(cos)], sin[pair % len(sin)]
        rotated += [a * c - b * s, a * s + b * c]
    return rotated


def head_slices(config: Config, layer: int = 0) -> Iterator[tuple[slice, slice]]:
    """Yield each query head's slice of q, and its slice of k and v (grouped-query attention)."""
    size, group = config.layer_kind(layer).head_dim, config.n_heads // config.n_kv_heads
    for head in range(config.n_heads):
        q_start, kv_start = head * size, head // group * size
        yield slice(q_start, q_start + size), slice(kv_start, kv_start + size)


def attend(query: Vector, keys: Matrix, values: Matrix, scale: float) -> list[float]:
    """Return one head's output: the values, averaged by their attention weights."""
    weights = attention_weights(query, keys, scale)  # (positions,)
    return [dot(weights, column) for column in zip(*values, strict=True)]


def attention_weights(query: Vector, keys: Matrix, scale: float) -> list[float]:
    return softmax([dot(query, key) * scale for key in keys])


def softmax(scores: Vector) -> list[float]:
    top = max(scores)  # subtracted so that exp cannot overflow
    weights = [math.exp(score - top) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def causal_convolution(taps: Matrix, inputs: Matrix) -> list[float]:
    """Filter each channel: (channels, taps). The last tap meets the latest input."""
    recent = inputs[-len(taps[0]) :]  # Positions before the start count as zero.
    channels = zip(taps, zip(*recent, strict=True), strict=True)
    return [dot(weights[-len(recent) :], values) for weights, values in channels]


def delta_update(state: Matrix, k: Vector, v: Vector, decay: float, beta: float) -> Matrix:
    """Decay the state, (value_dim, key_dim), then move what it recalls for k towards v by beta."""
    state = [multiply(row, decay) for row in state]
    corrections = [beta * (wanted - dot(row, k)) for row, wanted in zip(state, v, strict=True)]
    return [add(row, multiply(k, u)) for row, u in zip(state, corrections, strict=True)]


def unit_length(x: Vector) -> list[float]:
    return multiply(x, 1 / math.sqrt(dot(x, x) + 1e-6))


def route(logits: Vector, bias: Vector, spec: ExpertSpec) -> list[tuple[int, float]]:
    """Return the chosen experts in index order, with their weights. A tie goes to the first."""
    scores = logits if spec.scoring == "softmax" else [*map(sigmoid, logits)]
    chosen = sorted(
        sorted(range(spec.n_experts), key=lambda it: -scores[it] - bias[it])[: spec.n_used]
    )
    weights = [scores[expert] for expert in chosen]
    if spec.scoring == "softmax":
        weights = softmax(weights)
    elif spec.normalised:
        weights = multiply(weights, 1 / (sum(weights) + 1e-6))
    return [*zip(chosen, multiply(weights, spec.scale), strict=True)]


def glu(gate: Vector, up: Vector, gelu: bool) -> list[float]:
    """The gated linear unit: SwiGLU, or GeGLU if ``gelu`` is set."""
    activation = gelu_tanh if gelu else silu
    return [activation(g) * u for g, u in zip(gate, up, strict=True)]


def silu(x: float) -> float:
    return x * sigmoid(x)


def gelu_tanh(x: float) -> float:
    """GELU's tanh approximation, written with (1 + tanh(z)) / 2 = sigmoid(2 z)."""
    return x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)


def sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)  # 1 / (1 + exp(-x)), without overflow


def softplus(x: float) -> float:
    return max(x, 0) + math.log1p(math.exp(-abs(x)))  # log(1 + exp(x)), without overflow


def dot(a: Vector, b: Vector) -> float:
    return float(sum(map(mul, a, b)))


def add(a: Vector, b: Vector) -> list[float]:
    return [x + y for x, y in zip(a, b, strict=True)]


def multiply(x: Vector, factor: float) -> list[float]:
    return [value * factor for value in x]


def split(x: Vector, size: int) -> Matrix:
    return [x[start : start + size] for start in range(0, len(x), size)]


def to_matrix(values: Floats, width: int) -> Matrix:
    return split(array("f", bytes(values)), width)
