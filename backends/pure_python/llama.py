"""A Llama's forward pass, one token at a time, in the standard library alone.

It defines the maths that every other backend must match. Names follow llama2.c's run.c.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from operator import mul

from harness import rope
from harness.checkpoint import Checkpoint, Config
from harness.contracts import Floats, TokenEngine

Vector = Sequence[float]
Matrix = Sequence[Vector]  # (outputs, inputs)
KVCache = tuple[list[Vector], list[Vector]]  # one layer's keys and values, each (positions, kv_dim)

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

    def allocate(self, capacity: int) -> list[KVCache]:
        return [([], []) for _ in range(self.config.n_layers)]

    def release(self) -> None:
        self.weights.clear()

    def step(self, state: list[KVCache], token: int, position: int) -> Floats:
        """Store the token's keys and values, and return its logits."""
        x = self.hidden_states(state, token, position)[-1]  # (dim,)
        logits = self.linear("classifier", x)  # (vocab_size,)
        return array("f", multiply(logits, 1 / self.config.logit_divisor))

    def hidden_states(self, state: list[KVCache], token: int, position: int) -> Matrix:
        """Run the layers. Return the input of each, and then the final norm's output."""
        config, inputs = self.config, []
        x = multiply(self.weights["embedding"][token], config.embedding_scale)  # (dim,)

        for index, (key_cache, value_cache) in enumerate(state):
            layer, spec = f"layers.{index}.", config.layer_spec(index)
            inputs.append(x)

            # Project the residual stream to this token's queries, keys and values.
            xb = self.norm(layer + "attention_norm", x)  # (dim,)
            q = self.norm(layer + "q_norm", self.linear(layer + "wq", xb))  # (q_dim,)
            k = self.norm(layer + "k_norm", self.linear(layer + "wk", xb))  # (kv_dim,)
            v = self.linear(layer + "wv", xb)  # (kv_dim,)
            if spec.rope is not None:
                cos, sin = rope_angles(config, spec.rope, position)  # (head_dim / 2,) each
                q, k = apply_rope(q, cos, sin), apply_rope(k, cos, sin)

            # Store them in the KV cache, in place of anything left by a truncated sequence.
            key_cache[position:], value_cache[position:] = [k], [v]

            # Each head attends to the positions in the sliding window, this one included.
            first = max(0, position + 1 - config.window(index))
            attn_out = []  # (q_dim,)
            for q_head, kv_head in head_slices(config):
                keys = [key[kv_head] for key in key_cache[first:]]  # (positions, head_dim)
                values = [value[kv_head] for value in value_cache[first:]]
                attn_out += attend(q[q_head], keys, values, config.score_scale)
            xb = self.norm(layer + "attention_post_norm", self.linear(layer + "wo", attn_out))
            x = add(x, multiply(xb, config.residual_scale))

            # The feed-forward network is down(activation(gate(x)) * up(x)).
            xb = self.norm(layer + "ffn_norm", x)  # (dim,)
            gate = self.linear(layer + "gate", xb)  # (hidden_dim,)
            up = self.linear(layer + "up", xb)  # (hidden_dim,)
            hidden = glu(gate, up, config.gelu)  # (hidden_dim,)
            xb = self.norm(layer + "ffn_post_norm", self.linear(layer + "down", hidden))
            x = add(x, multiply(xb, config.residual_scale))

        return [*inputs, self.norm("final_norm", x)]

    def linear(self, name: str, x: Vector) -> Vector:
        """Multiply x by the named matrix, and add its bias if it has one."""
        out, bias = matmul(self.weights[name], x), self.weights.get(name + "_bias")
        return add(out, bias[0]) if bias else out

    def norm(self, name: str, x: Vector) -> Vector:
        """Apply the named RMSNorm, if the model has it. q_norm and k_norm take a head at a time."""
        if name not in self.weights:
            return x
        gains, epsilon = self.weights[name][0], self.config.norm_eps
        return [value for part in split(x, len(gains)) for value in rmsnorm(part, gains, epsilon)]


def matmul(matrix: Matrix, x: Vector) -> list[float]:
    """(outputs, inputs) @ (inputs,) -> (outputs,)"""
    return [dot(row, x) for row in matrix]


def rmsnorm(x: Vector, gains: Vector, epsilon: float) -> list[float]:
    """Scale x to a root mean square of 1, and then each element by its learnt gain."""
    scale = inverse_rms(x, epsilon)
    return [gain * scale * value for gain, value in zip(gains, x, strict=True)]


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


def head_slices(config: Config) -> Iterator[tuple[slice, slice]]:
    """Yield each query head's slice of q, and its slice of k and v (grouped-query attention)."""
    size, group = config.head_dim, config.n_heads // config.n_kv_heads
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
