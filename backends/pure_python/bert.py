"""A BERT encoder's pass, one text at a time, in the standard library alone.

It defines the maths that every other backend must match.
"""

import math
from array import array
from itertools import pairwise

from harness.checkpoint import Checkpoint
from harness.contracts import Floats
from harness.encoder import Encoder, PackedTexts
from harness_backends.pure_python.llama import (
    Matrix,
    Vector,
    add,
    attend,
    head_slices,
    matmul,
    rmsnorm,
    to_matrix,
)


class Bert(Encoder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.config)
        # A norm's gains or a bias is stored as a matrix of one row.
        self.weights = {
            name: to_matrix(tensor.float32(), tensor.shape[-1])
            for name, tensor in checkpoint.tensors.items()
        }

    def release(self) -> None:
        self.weights.clear()

    def compute(self, texts: PackedTexts, first_only: bool) -> Floats:
        values = array("f")
        for start, stop in pairwise(texts.starts):
            rows = self.encode_text(list(texts.tokens[start:stop]), list(texts.types[start:stop]))
            for row in rows[:1] if first_only else rows:
                values.extend(row)
        return values

    def encode_text(self, tokens: list[int], types: list[int]) -> Matrix:
        """Return the last layer's output, (tokens, dim)."""
        config, weights = self.config, self.weights
        xs: list[Vector] = []  # (tokens, dim)
        for position, (token, kind) in enumerate(zip(tokens, types, strict=True)):
            x = add(weights["embedding"][token], weights["token_type_embedding"][kind])
            xs.append(self.norm("embedding_norm", add(x, weights["position_embedding"][position])))

        for index in range(config.n_layers):
            layer = f"layers.{index}."
            qs, ks, vs = ([self.linear(layer + w, x) for x in xs] for w in ("wq", "wk", "wv"))

            for position, q in enumerate(qs):
                # Each head attends to the whole text, later tokens included.
                attn_out = []  # (dim,)
                for head, _ in head_slices(config):
                    keys, values = [k[head] for k in ks], [v[head] for v in vs]
                    attn_out += attend(q[head], keys, values, config.score_scale)

                # Unlike in a Llama, each norm comes after its residual sum.
                x = add(xs[position], self.linear(layer + "wo", attn_out))
                x = self.norm(layer + "attention_out_norm", x)

                # The feed-forward network has no gate.
                hidden = [gelu_erf(value) for value in self.linear(layer + "up", x)]
                x = add(x, self.linear(layer + "down", hidden))
                xs[position] = self.norm(layer + "ffn_out_norm", x)
        return xs

    def linear(self, name: str, x: Vector) -> Vector:
        return add(matmul(self.weights[name], x), self.weights[name + "_bias"][0])

    def norm(self, name: str, x: Vector) -> list[float]:
        """LayerNorm is an RMSNorm of x less its mean, and then a bias."""
        mean, gains, bias = sum(x) / len(x), self.weights[name][0], self.weights[name + "_bias"][0]
        return add(rmsnorm([value - mean for value in x], gains, self.config.norm_eps), bias)


def gelu_erf(x: float) -> float:
    """The exact GELU: x times the probability that a standard normal variable is below x."""
    return x * (1 + math.erf(x / math.sqrt(2))) / 2
