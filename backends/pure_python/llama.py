"""A Llama, one token at a time, in the standard library alone. Start reading at ``step``."""

import math
from array import array
from collections.abc import Iterator, Sequence
from operator import mul

from harness.checkpoint import Checkpoint, Config, LayerSpec
from harness.contracts import Floats, TokenEngine

Vector = Sequence[float]
Matrix = Sequence[Vector]  # (outputs, inputs)
History = list[tuple[Vector, Vector]]  # one layer's key and value at each position so far


def dot(a: Vector, b: Vector) -> float:
    return float(sum(map(mul, a, b)))


def add(a: Vector, b: Vector) -> list[float]:
    return [x + y for x, y in zip(a, b, strict=True)]


def matvec(matrix: Matrix, x: Vector) -> list[float]:
    return [dot(row, x) for row in matrix]


def inverse_rms(x: Vector, epsilon: float) -> float:
    return 1 / math.sqrt(dot(x, x) / len(x) + epsilon)


def rmsnorm(x: Vector, gains: Vector, epsilon: float) -> list[float]:
    """Scale x to a root mean square of 1, then each element by its learnt gain."""
    scale = inverse_rms(x, epsilon)
    return [gain * scale * value for gain, value in zip(gains, x, strict=True)]


def softmax(scores: Vector) -> list[float]:
    top = max(scores)  # subtracted so that exp cannot overflow
    weights = [math.exp(score - top) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)  # 1 / (1 + exp(-x)), without overflow


def swiglu(gate: Vector, up: Vector) -> list[float]:
    return [g * sigmoid(g) * u for g, u in zip(gate, up, strict=True)]


def rotate(x: Vector, cos: Vector, sin: Vector) -> list[float]:
    """RoPE: turn each adjacent pair of each head by that pair's angle at this position."""
    turned = []
    for pair in range(len(x) // 2):
        a, b = x[2 * pair], x[2 * pair + 1]
        c, s = cos[pair % len(cos)], sin[pair % len(sin)]
        turned += [a * c - b * s, a * s + b * c]
    return turned


def attention_shares(query: Vector, keys: Matrix) -> list[float]:
    return softmax([dot(query, key) / math.sqrt(len(query)) for key in keys])


def attend(query: Vector, keys: Matrix, values: Matrix) -> list[float]:
    """One head: the average of the values, weighted by how well each key matches the query."""
    shares = attention_shares(query, keys)
    return [dot(shares, column) for column in zip(*values, strict=True)]


def head_slices(config: Config) -> Iterator[tuple[slice, slice]]:
    """Each head's own part of a query, and the part of a key or value that its group shares."""
    size, group = config.head_dim, config.n_heads // config.n_kv_heads
    for head in range(config.n_heads):
        own, shared = head * size, head // group * size
        yield slice(own, own + size), slice(shared, shared + size)


def rows(values: Floats, width: int) -> Matrix:
    flat = array("f", bytes(values))
    return [flat[start : start + width] for start in range(0, len(flat), width)]


class Llama(TokenEngine):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.config)
        # By name. A vector of gains or biases is a matrix of one row.
        self.weights = {
            name: rows(tensor.float32(), tensor.shape[-1])
            for name, tensor in checkpoint.tensors.items()
        }
        self.weights.setdefault("classifier", self.weights["embedding"])
        self.rope_tables = {  # cosines and sines, each (positions, head_dim / 2)
            which: [rows(t, self.config.head_dim // 2) for t in checkpoint.rope_tables(which)]
            for _, which in self.config.layer_pattern
            if which is not None
        }

    def allocate(self, capacity: int) -> list[History]:
        return [[] for _ in range(self.config.n_layers)]

    def release(self) -> None:
        self.weights.clear()

    def step(self, state: list[History], token: int, position: int) -> Floats:
        x = self.weights["embedding"][token]  # (dim): each block adds its findings to it
        for index, history in enumerate(state):
            layer, spec = f"layers.{index}.", self.config.layer_spec(index)
            del history[position:]  # the sequence may have been rewound
            normed = self.norm(layer + "attention_norm", x)
            x = add(x, self.attention(layer, spec, normed, history))
            x = add(x, self.feed_forward(layer, self.norm(layer + "ffn_norm", x)))
        return array("f", self.project("classifier", self.norm("final_norm", x)))

    def attention(self, layer: str, spec: LayerSpec, x: Vector, history: History) -> Vector:
        """Gather from this and earlier positions. Groups of query heads share a key/value head."""
        query = self.project(layer + "wq", x)  # (n_heads * head_dim)
        key = self.project(layer + "wk", x)  # (n_kv_heads * head_dim)
        if spec.rope is not None:
            cos, sin = (table[len(history)] for table in self.rope_tables[spec.rope])
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        history.append((key, self.project(layer + "wv", x)))
        seen = history[-spec.window :] if spec.window else history

        gathered = []
        for own, shared in head_slices(self.config):
            keys, values = [k[shared] for k, _ in seen], [v[shared] for _, v in seen]
            gathered += attend(query[own], keys, values)
        return self.project(layer + "wo", gathered)

    def feed_forward(self, layer: str, x: Vector) -> Vector:
        """SwiGLU: widen twice, let one half gate the other, and narrow again."""
        gate, up = self.project(layer + "gate", x), self.project(layer + "up", x)  # (hidden_dim)
        return self.project(layer + "down", swiglu(gate, up))

    def project(self, name: str, x: Vector) -> Vector:
        product, bias = matvec(self.weights[name], x), self.weights.get(name + "_bias")
        return add(product, bias[0]) if bias else product

    def norm(self, name: str, x: Vector) -> Vector:
        return rmsnorm(x, self.weights[name][0], self.config.norm_eps)
