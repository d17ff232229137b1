"""Backpropagation, one token at a time. Read ``llama.py`` first, then start at ``compute``.

Each part of the model returns its result and a function, ``back``, that remembers the part's
inputs. Given the gradient of the result, ``back`` adds to the gradients of the part's weights and
returns the gradient of its input. Calling them in reverse order is all of backpropagation.
A value that was used in several places gets the sum of the gradients that come back from each.
"""

import math
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.checkpoint import Checkpoint
from harness.contracts import Floats
from harness.trainer import IGNORED, AdamStep, Tokens, Trainer
from harness_backends.pure_python import derivatives
from harness_backends.pure_python.llama import (
    Matrix,
    Vector,
    add,
    attend,
    dot,
    head_slices,
    matvec,
    rmsnorm,
    rotate,
    rows,
    swiglu,
)

Back = Callable[[Vector], Vector]


class Remembered(NamedTuple):
    """One position's key and value in one layer, and the gradients sent to them so far."""

    key: Vector
    value: Vector
    d_key: list[float]
    d_value: list[float]


def add_to(total: Any, more: Vector) -> None:
    """``total += more``, in a row of a float32 buffer."""
    total[:] = array("f", add(total, more))


class PythonTrainer(Trainer):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.weights, self.d_weights = self.matrices(self.parameters), self.matrices(self.gradients)
        self.cos, self.sin = (rows(t, self.config.head_dim // 2) for t in checkpoint.rope_tables())

    def matrices(self, buffer: Floats) -> dict[str, Matrix]:
        """Each tensor as rows that are views of the buffer. Norm gains are a matrix of one row."""
        found: dict[str, Matrix] = {}
        for name, shape in self.config.tensor_shapes().items():
            flat, width = memoryview(buffer)[self.spans[name]], shape[-1]
            found[name] = [flat[at : at + width] for at in range(0, math.prod(shape), width)]
        found.setdefault("classifier", found["embedding"])  # tied: both uses add to one gradient
        return found

    def compute(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        total = 0.0
        for inputs, wanted in zip(tokens.tolist(), targets.tolist(), strict=True):
            histories: list[list[Remembered]] = [[] for _ in range(self.config.n_layers)]
            tape = []
            for token, target in zip(inputs, wanted, strict=True):
                logits, back = self.step(histories, token)
                d_logits: Vector = [0.0] * len(logits)
                if target != IGNORED:
                    loss, d_logits = derivatives.cross_entropy(logits, target)
                    total += loss
                tape.append((back, d_logits))
            if weight is not None:
                # Last token first: a key's gradient is whole once all who read it have gone back.
                for back, d_logits in reversed(tape):
                    back([weight * d for d in d_logits])
        return total

    def step(
        self, histories: list[list[Remembered]], token: int
    ) -> tuple[Vector, Callable[[Vector], None]]:
        x, blocks = self.weights["embedding"][token], []
        for index, history in enumerate(histories):
            layer = f"layers.{index}."
            normed, norm_back = self.norm(layer + "attention_norm", x)
            found, block_back = self.attention(layer, normed, history)
            x = add(x, found)
            blocks.append((norm_back, block_back))

            normed, norm_back = self.norm(layer + "ffn_norm", x)
            found, block_back = self.feed_forward(layer, normed)
            x = add(x, found)
            blocks.append((norm_back, block_back))
        normed, final_norm_back = self.norm("final_norm", x)
        logits, classifier_back = self.project("classifier", normed)

        def back(d_logits: Vector) -> None:
            d_x = final_norm_back(classifier_back(d_logits))
            for norm_back, block_back in reversed(blocks):
                d_x = add(d_x, norm_back(block_back(d_x)))  # x went around the block, and through
            add_to(self.d_weights["embedding"][token], d_x)

        return logits, back

    def attention(self, layer: str, x: Vector, history: list[Remembered]) -> tuple[Vector, Back]:
        position = len(history)
        cos, sin = self.cos[position], self.sin[position]
        query, wq_back = self.project(layer + "wq", x)
        key, wk_back = self.project(layer + "wk", x)
        value, wv_back = self.project(layer + "wv", x)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        history.append(now := Remembered(key, value, [0.0] * len(key), [0.0] * len(value)))

        def visible(shared: slice) -> tuple[Matrix, Matrix]:
            seen = history[: position + 1]
            return [past.key[shared] for past in seen], [past.value[shared] for past in seen]

        gathered = []
        for own, shared in head_slices(self.config):
            gathered += attend(query[own], *visible(shared))
        out, wo_back = self.project(layer + "wo", gathered)

        def back(d_out: Vector) -> Vector:
            d_gathered = wo_back(d_out)
            d_query: list[float] = []
            for own, shared in head_slices(self.config):
                d_head, d_keys, d_values = derivatives.attend_backward(
                    d_gathered[own], query[own], *visible(shared)
                )
                d_query += d_head
                for past, d_key, d_value in zip(history, d_keys, d_values, strict=False):
                    past.d_key[shared] = add(past.d_key[shared], d_key)
                    past.d_value[shared] = add(past.d_value[shared], d_value)
            by_query = wq_back(derivatives.rotate_backward(d_query, cos, sin))
            by_key = wk_back(derivatives.rotate_backward(now.d_key, cos, sin))
            return add(add(by_query, by_key), wv_back(now.d_value))

        return out, back

    def feed_forward(self, layer: str, x: Vector) -> tuple[Vector, Back]:
        gate, gate_back = self.project(layer + "gate", x)
        up, up_back = self.project(layer + "up", x)
        out, down_back = self.project(layer + "down", swiglu(gate, up))

        def back(d_out: Vector) -> Vector:
            d_gate, d_up = derivatives.swiglu_backward(down_back(d_out), gate, up)
            return add(gate_back(d_gate), up_back(d_up))

        return out, back

    def project(self, name: str, x: Vector) -> tuple[Vector, Back]:
        def back(d_out: Vector) -> Vector:
            d_matrix, d_x = derivatives.matvec_backward(d_out, self.weights[name], x)
            for total, d_row in zip(self.d_weights[name], d_matrix, strict=True):
                add_to(total, d_row)
            return d_x

        return matvec(self.weights[name], x), back

    def norm(self, name: str, x: Vector) -> tuple[Vector, Back]:
        gains, epsilon = self.weights[name][0], self.config.norm_eps

        def back(d_out: Vector) -> Vector:
            d_x, d_gains = derivatives.rmsnorm_backward(d_out, x, gains, epsilon)
            add_to(self.d_weights[name][0], d_gains)
            return d_x

        return rmsnorm(x, gains, epsilon), back

    def sum_squares(self, span: slice) -> float:
        gradients = self.gradients.data[span]
        return dot(gradients, gradients)

    def apply(self, span: slice, step: AdamStep) -> None:
        """Adam: move each weight against its gradient's recent mean, over its recent size."""
        buffers = self.parameters, self.gradients, self.first_moments, self.second_moments
        views: list[Any] = [buffer.data for buffer in buffers]
        weights, gradients, first, second = views
        for i in range(span.start, span.stop):
            g, gradients[i] = step.gradient_scale * gradients[i], 0.0
            first[i] = step.beta1 * first[i] + (1 - step.beta1) * g
            second[i] = step.beta2 * second[i] + (1 - step.beta2) * g * g
            size = math.sqrt(step.second_scale * second[i]) + step.epsilon
            weights[i] = step.keep * weights[i] - step.rate * first[i] / size
