"""The derivative of each function in ``llama.py``.

``d_x`` is the gradient of the loss with respect to x: how fast the loss grows with each element.
Each function takes the gradient of a result and returns the gradients of the arguments. That is
the chain rule: d_x[i] is the sum over j of d_out[j] times how fast out[j] grows with x[i].
"""

import math

from harness_backends.pure_python.llama import (
    GELU_CUBIC,
    GELU_LINEAR,
    Matrix,
    Vector,
    attention_shares,
    dot,
    inverse_rms,
    matvec,
    openness,
    rotate,
    softmax,
    times,
)


def cross_entropy(logits: Vector, target: int) -> tuple[float, Vector]:
    """The loss, -log softmax(logits)[target], and its gradient: what was predicted, less truth."""
    d_logits, top = softmax(logits), max(logits)
    loss = top - logits[target] - math.log(max(d_logits))  # the target's own share may round to 0
    d_logits[target] -= 1
    return loss, d_logits


def matvec_backward(d_out: Vector, matrix: Matrix, x: Vector) -> tuple[Matrix, Vector]:
    """out[j] is the sum of matrix[j][i] * x[i], and each factor's slope is the other factor."""
    d_matrix = [[d * value for value in x] for d in d_out]
    return d_matrix, matvec(list(zip(*matrix, strict=True)), d_out)


def rmsnorm_backward(
    d_out: Vector, x: Vector, gains: Vector, epsilon: float
) -> tuple[Vector, Vector]:
    """x acts twice: directly, and through the scale, which shrinks every output as x grows."""
    scale = inverse_rms(x, epsilon)
    d_gains = [d * scale * value for d, value in zip(d_out, x, strict=True)]
    d_scaled = [d * gain for d, gain in zip(d_out, gains, strict=True)]
    shrink = dot(d_scaled, x) * scale**3 / len(x)  # scale's slope is -scale**3 * x[i] / len(x)
    return [d * scale - shrink * value for d, value in zip(d_scaled, x, strict=True)], d_gains


def softmax_backward(d_out: Vector, out: Vector) -> Vector:
    """The shares sum to 1, so one gains only at the others' cost: what counts is d - mean."""
    mean = dot(d_out, out)
    return [share * (d - mean) for d, share in zip(d_out, out, strict=True)]


def gated_backward(d_out: Vector, gate: Vector, up: Vector, gelu: bool) -> tuple[Vector, Vector]:
    """The product rule on g * s * u, where s = sigmoid(z) has the slope s * (1 - s) in z."""
    d_gate, d_up = [], []
    for d, g, u in zip(d_out, gate, up, strict=True):
        s, z_slope = openness(g, gelu), GELU_LINEAR + 3 * GELU_CUBIC * g * g if gelu else 1
        d_gate.append(d * u * (s + g * s * (1 - s) * z_slope))
        d_up.append(d * g * s)
    return d_gate, d_up


def rotate_backward(d_out: Vector, cos: Vector, sin: Vector) -> Vector:
    """A gradient goes back through a matrix's transpose, and a turn's is the opposite turn."""
    return rotate(d_out, cos, [-s for s in sin])


def attend_backward(
    d_out: Vector, query: Vector, keys: Matrix, values: Matrix, scale: float
) -> tuple[Vector, Matrix, Matrix]:
    """Back through the weighted average, then the softmax, then the matching of keys."""
    shares = attention_shares(query, keys, scale)
    d_values = [[share * d for d in d_out] for share in shares]
    d_scores = softmax_backward(matvec(values, d_out), shares)
    d_keys, d_query = matvec_backward(times(d_scores, scale), keys, query)
    return d_query, d_keys, d_values
