"""The reference forward pass, in NumPy: running the steps that ``steps_of`` lists.

``bench`` and ``check`` take their expected logits from it, the quantiser its matrices' inputs, and
``trace`` and ``diff`` every step.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from harness.checkpoint import Checkpoint, Tensor
from harness.numpy_pass.operations import Array, Embedding, Experts, Linear
from harness.numpy_pass.steps import TOKENS, Step, steps_of
from harness.sampling import log_softmax

Matmuls = tuple[list[str], Array]  # the names of some matrices, and their shared input
Pass = Generator[Matmuls, list[Array], None]


class Values(dict[str, Array]):
    """The outputs of steps, by name. Each is dropped once the last step that reads it has run."""

    def __init__(self, steps: Sequence[Step], given: dict[str, Array]) -> None:
        super().__init__(given)
        self._last_readers = {name: step.name for step in steps for name in step.inputs}

    def take_inputs(self, step: Step) -> list[Array]:
        last = self._last_readers
        return [self.pop(name) if last[name] == step.name else self[name] for name in step.inputs]


def trace(checkpoint: Checkpoint, tokens: Array) -> Iterator[tuple[Step, Array]]:
    """Yield each step with its output."""
    steps = steps_of(checkpoint)
    values = Values(steps, {TOKENS: tokens})
    for step in steps:
        values[step.name] = step.operation(*values.take_inputs(step))
        yield step, values[step.name]


def reference_logits(checkpoint: Checkpoint, sequences: Sequence[Sequence[int]]) -> Array:
    """Return the logits of sequences of one length: (sequences, time, vocab)."""
    outputs = trace(checkpoint, np.array(sequences))
    return next(output for step, output in outputs if step.name == "logits")


def reference_loss(checkpoint: Checkpoint, tokens: Array, targets: Array) -> float:
    """Return the mean cross-entropy. Tokens and targets are (batch, time)."""
    losses = []
    for sequence, wanted in zip(tokens, targets, strict=True):  # one at a time: logits are large
        [logits] = reference_logits(checkpoint, [sequence.tolist()])
        losses.append(-log_softmax(logits)[np.arange(len(wanted)), wanted])
    return float(np.mean(losses, dtype=np.float64))


def forward(
    checkpoint: Checkpoint,
    embedding: Tensor,
    sequences: Sequence[Sequence[int]],
    routes: dict[str, Array] | None = None,
) -> Pass:
    """Run sequences of one length through the model, and leave every matmul to the caller.

    The generator yields the names of some matrices with their shared input, (..., columns), and is
    sent their products. That lets the quantiser see each input before it rounds a matrix. Routers
    are not yielded. The classifier comes last, and needs no reply.

    Passes that are given the same ``routes`` send each token to the same experts, so that the rows
    of their inputs correspond.
    """
    _, *steps = steps_of(checkpoint)
    keys = {id(tensor): key for key, tensor in checkpoint.tensors.items()}
    tokens, embed = np.array(sequences), Embedding(embedding, checkpoint.config.embedding_scale)
    values = Values(steps, {TOKENS: tokens, "embedding": embed(tokens)})
    routes = {} if routes is None else routes
    for _, group in groupby(steps, _shared_input):
        sharing = list(group)
        name, operation = sharing[0].name, sharing[0].operation
        inputs = values.take_inputs(sharing[-1])
        if isinstance(operation, Experts):
            weights = routes.setdefault(name, inputs[1])
            values[name] = yield from _experts(operation, inputs[0], weights, keys)
        elif isinstance(operation, Linear):
            linears = {it.name: it.operation for it in sharing if isinstance(it.operation, Linear)}
            products = yield [keys[id(linear.matrix)] for linear in linears.values()], inputs.pop()
            for name, linear in linears.items():
                values[name] = linear.finish(products.pop(0))
        else:
            values[name] = operation(*inputs)


def _shared_input(step: Step) -> object:
    """Return a key that only matmuls of one input have in common."""
    return step.inputs if isinstance(step.operation, Linear) else step.name


def _experts(
    experts: Experts, x: Array, weights: Array, keys: Mapping[int, str]
) -> Generator[Matmuls, list[Array], Array]:
    """Each expert also gets a few tokens that did not choose it, so that no input is empty."""
    out = np.zeros_like(x)
    for expert, (gate, up, down) in enumerate(experts.matrices):
        rows = weights[..., expert] != 0
        rows.flat[expert % rows.size :: len(experts.matrices)] = True
        products = yield [keys[id(gate)], keys[id(up)]], x[rows]
        [product] = yield [keys[id(down)]], experts.gate(*products)
        out[rows] += product * weights[rows][:, expert, None]
    return out
