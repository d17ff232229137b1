"""The usual mistakes in a port, each as wrong versions of one of the reference's operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from harness import rope
from harness.checkpoint import Checkpoint, Tensor
from harness.diff.rounding import rms
from harness.numpy_pass.operations import (
    Array,
    Attention,
    Embedding,
    Gate,
    Linear,
    Norm,
    Operation,
    Residual,
    Rope,
    by_head,
    gelu_tanh,
    silu,
)
from harness.numpy_pass.steps import Step

ROPE_BASES = 1e3, 1e4, 5e4, 1e5, 1.3e5, 5e5, 1e6, 2e6, 5e6, 1e7
EPSILONS = 0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3


class Place(NamedTuple):
    checkpoint: Checkpoint
    step: Step
    is_thorough: bool  # There are few steps to search, so unlikely versions are worth trying.
    is_last: bool  # The step's own output is in the dump.
    steps: Mapping[str, Step]  # all of the model's, by name
    value: Callable[[str], Array]  # the port's output of an earlier step, dumped or recomputed


# Each version has a sentence that says what the port does. It is the same in every layer.
Versions = Iterator[tuple[str, Operation]]


class Mistake(NamedTuple):
    cause: str  # as ``diff --json`` gives it
    operations: tuple[type, ...]
    versions: Callable[[Any, Place], Versions]
    shows_early: bool  # It can be seen in the first few positions, when they are run alone.


MISTAKES: list[Mistake] = []


def mistake(
    cause: str, *operations: type, shows_early: bool = True
) -> Callable[[Callable[[Any, Place], Versions]], None]:
    return lambda versions: MISTAKES.append(Mistake(cause, operations, versions, shows_early))


def to_halves(x: Array, head_dim: int) -> Array:
    """From adjacent pairs to Hugging Face's order: every pair's first, and then every second."""
    return x.reshape(*x.shape[:-1], -1, head_dim // 2, 2).swapaxes(-1, -2).reshape(x.shape)


def to_pairs(x: Array, head_dim: int) -> Array:
    return x.reshape(*x.shape[:-1], -1, 2, head_dim // 2).swapaxes(-1, -2).reshape(x.shape)


def _in_order(columns: Array, operation: Operation, x: Array) -> Array:
    """Apply the operation to the columns in this order, and then put them back."""
    return operation(x[..., columns])[..., np.argsort(columns)]


# RoPE


@mistake("rope_pairing", Rope)
def _(right: Rope, place: Place) -> Versions:
    columns = place.step.hf_columns
    assert columns is not None
    yield (
        "RoPE pairs i with i + head_dim / 2, but these weights are in llama2.c's and GGUF's order, "
        "which pairs 2i with 2i + 1.",
        partial(_in_order, columns, right),
    )
    yield (
        "RoPE pairs 2i with 2i + 1, but these weights are in Hugging Face's order, which pairs i "
        "with i + head_dim / 2.",
        partial(_in_order, np.argsort(columns), right),
    )


def _rotating(frequencies: Array) -> Array:
    return frequencies > 1e-25  # GGUF divides the others by 1e30.


@mistake("rope_base", Rope)
def _(right: Rope, place: Place) -> Versions:
    config, size = place.checkpoint.config, place.step.head_dim or 0
    if right.frequencies is None:
        if size == config.rope_head_dim(0):
            yield "RoPE is applied in a layer that has none.", Rope(config.rope_frequencies())
        return
    ours = " and ".join(f"{base:,.0f}" for base in config.rope_bases)
    rotates = _rotating(right.frequencies)
    scaling = ", with no scaling" if config.rope_scaling and rotates.all() else ""
    rotated = size if rotates.all() else config.rope_dim or size
    for base in dict.fromkeys([*config.rope_bases, *ROPE_BASES]):
        wrong = Rope(np.resize(rope.frequencies(rotated, base), size // 2) * rotates)
        yield f"RoPE's base is {base:,.0f}{scaling}. The model has {ours}.", wrong
    halved = Rope(np.sqrt(right.frequencies))
    yield "RoPE's exponent is i / head_dim for pair i, and should be 2i / head_dim.", halved
    stretched = Rope(right.frequencies ** np.float32(size / config.dim))
    yield "RoPE's exponent is 2i / dim for pair i, and should be 2i / head_dim.", stretched
    constant = Rope(rotates.astype(np.float32))
    yield "RoPE's exponent is always 0, as when 2i / head_dim divides integers.", constant


@mistake("rope_fraction", Rope)
def _(right: Rope, place: Place) -> Versions:
    """A model that rotates part of each head does so in one of two ways."""
    if right.frequencies is None or (rotates := _rotating(right.frequencies)).all():
        return
    config, size, count = place.checkpoint.config, 2 * len(rotates), 2 * int(rotates.sum())
    whole = rope.frequencies(size, config.rope_base)
    wrong = [(f"RoPE rotates the whole head, and should rotate {count} of {size}.", whole, size)]
    if config.rope_dim:
        said = f"RoPE is that of a head of {size}, cut short. It should be that of one of {count}."
        wrong.append((said, whole * rotates, size))
    elif count:
        said = f"RoPE is that of a head of {count}. It should be that of one of {size}, cut short."
        smaller = np.resize(rope.frequencies(count, config.rope_base), size // 2)
        wrong.append((said, smaller * rotates, count))
    ours = place.step.hf_columns
    assert ours is not None
    for said, frequencies, paired in wrong:
        yield said, Rope(frequencies)
        columns = np.argsort(ours)[rope.halves(place.step.width, size, paired)]
        said += " Its pairs are in Hugging Face's order."
        yield said, partial(_in_order, columns, Rope(frequencies))


@mistake("rope_rotation", Rope)
def _(right: Rope, place: Place) -> Versions:
    if (frequencies := right.frequencies) is None:
        return

    def in_place(x: Array) -> Array:
        tables = rope.tables(frequencies, 0, x.shape[-2])
        cos, sin = (np.tile(it, x.shape[-1] // (2 * len(frequencies))) for it in tables)
        y = right(x)
        y[..., 1::2] = y[..., ::2] * sin + x[..., 1::2] * cos
        return y

    def first_head_only(x: Array) -> Array:
        first_head = np.arange(x.shape[-1]) < 2 * len(frequencies)
        return np.where(first_head, right(x), x)

    yield "RoPE overwrites a pair's first value before it computes the second.", in_place
    yield "RoPE rotates only the first head.", first_head_only


@mistake("rope_position", Rope)
def _(right: Rope, place: Place) -> Versions:
    if right.frequencies is not None:
        yield "RoPE counts positions from 1, and not from 0.", replace(right, first_position=1)
        yield "RoPE's position is one too low.", replace(right, first_position=-1)
        yield "RoPE is not applied, or its position is always 0.", Rope(None)
        yield "RoPE rotates in the opposite direction.", Rope(-right.frequencies)


# Attention


@mistake("kv_head_mapping", Attention)
def _(right: Attention, place: Place) -> Versions:
    config = place.checkpoint.config
    heads, group = np.arange(config.n_heads), config.n_heads // config.n_kv_heads

    def mapped(k_heads: Array, v_heads: Array, q: Array, k: Array, v: Array) -> Array:
        k, v = (by_head(x, right.head_dim)[..., at, :] for x, at in ((k, k_heads), (v, v_heads)))
        return right(q, k.reshape(q.shape), v.reshape(q.shape))

    wrong = {"h % n_kv_heads": heads % config.n_kv_heads, "0": heads * 0}
    wrong["h / n_kv_heads"] = heads // config.n_kv_heads % config.n_kv_heads
    for formula, at in wrong.items():
        said = f"KV head {formula}, and should read KV head h / {group}."
        yield f"Query head h reads {said}", partial(mapped, at, at)
        if place.is_thorough:
            yield f"For keys, query head h reads {said}", partial(mapped, at, heads // group)
            yield f"For values, query head h reads {said}", partial(mapped, heads // group, at)
    has_keys = np.repeat((heads + 1) % group == 0, right.head_dim)
    yield (
        "Only the last query head of each group reads any keys, as when their slice ends at KV "
        f"head (h + 1) / {group}. It should end at h / {group} + 1.",
        lambda q, k, v: right(q * has_keys, k, v),
    )


@mistake("attention_scale", Attention)
def _(right: Attention, place: Place) -> Versions:
    config, said = place.checkpoint.config, f"They should be multiplied by {right.scale:.4g}."
    yield f"Attention's scores are not scaled. {said}", replace(right, scale=1)
    divisors = {"sqrt(head_dim)": math.sqrt(right.head_dim), "head_dim": right.head_dim}
    yield f"Attention's scale is applied twice. {said}", replace(right, scale=right.scale**2)
    for name, divisor in (divisors | {"sqrt(dim)": math.sqrt(config.dim)}).items():
        yield f"Attention's scores are divided by {name}. {said}", replace(right, scale=1 / divisor)


@mistake("attention_span", Attention)
def _(right: Attention, place: Place) -> Versions:
    def earlier_only(q: Array, k: Array, v: Array) -> Array:
        return np.nan_to_num(replace(right, min_distance=1)(q, k, v))  # Position 0 sees nothing.

    yield "A token does not attend to itself, as when the loop has t < pos.", earlier_only
    said = "A token attends only to itself, as when the KV cache is not kept."
    yield said, replace(right, window=1)


@mistake("transposed_heads", Attention, Linear, Norm, Rope, shows_early=False)
def _(right: Operation, place: Place) -> Versions:
    def heads_first(size: int, *inputs: Array) -> Array:
        y = right(*inputs)
        return by_head(y, size).swapaxes(-2, -3).reshape(y.shape)

    if place.step.head_dim and (place.is_last or isinstance(right, Attention)):
        yield (
            "The values are in the order (heads, positions, head_dim), and should be (positions, "
            "heads, head_dim). A transpose is missing, in the port or in its dump code.",
            partial(heads_first, place.step.head_dim),
        )


@mistake("causal_mask", Attention, shows_early=False)
def _(right: Attention, place: Place) -> Versions:
    everything = -place.checkpoint.config.seq_len
    yield (
        "There is no causal mask, so tokens see later ones.",
        replace(right, min_distance=everything),
    )
    yield "The causal mask lets each token see the next one.", replace(right, min_distance=-1)


@mistake("sliding_window", Attention, shows_early=False)
def _(right: Attention, place: Place) -> Versions:
    windows = {layer.window for layer in place.checkpoint.config.layer_pattern} - {None}
    if right.window:
        yield "The sliding window is ignored.", replace(right, window=None)
        yield "The sliding window is one token too long.", replace(right, window=right.window + 1)
        yield "The sliding window is one token too short.", replace(right, window=right.window - 1)
    for window in () if right.window else windows:
        yield "The sliding window is used in a layer that has none.", replace(right, window=window)


# Norms


@mistake("norm_epsilon", Norm)
def _(right: Norm, place: Place) -> Versions:
    for epsilon in (it for it in EPSILONS if not math.isclose(it, right.epsilon, rel_tol=1e-3)):
        said = f"The norm's epsilon is {epsilon:g}, and should be {right.epsilon:g}."
        yield said, replace(right, epsilon=epsilon)

    def outside(x: Array) -> Array:
        parts = by_head(x, right.gains.shape[0])
        normed = parts / (rms(parts, -1)[..., None] + right.epsilon) * right.gains.float32()
        return np.asarray(normed).reshape(x.shape)

    yield "The norm's epsilon is added outside the square root.", outside


@mistake("norm_formula", Norm)
def _(right: Norm, place: Place) -> Versions:
    size = right.gains.shape[0]

    def centred(x: Array) -> Array:
        parts = by_head(x, size)
        return right((parts - parts.mean(axis=-1, keepdims=True)).reshape(x.shape))

    def summed(x: Array) -> Array:
        return replace(right, epsilon=right.epsilon / size)(x) / np.float32(math.sqrt(size))

    def across_heads(x: Array) -> Array:
        gains = np.tile(right.gains.float32(), place.step.width // size)
        return replace(right, gains=Tensor.from_array("gains", gains))(x)

    yield "The norm subtracts the mean, as LayerNorm does and RMSNorm does not.", centred
    yield "The norm uses the sum of the squares, and should use their mean.", summed
    if size < place.step.width:
        yield "The norm is taken over all heads together, and should be over each.", across_heads


@mistake("norm_offset", Norm)
def _(right: Norm, place: Place) -> Versions:
    def shifted(offset: int, x: Array) -> Array:
        gains = Tensor.from_array("gains", right.gains.float32() + np.float32(offset))
        return replace(right, gains=gains)(x)

    said = "Only the Hugging Face files of Gemma 3 and Qwen3.5 store them less 1."
    yield f"The norm's weights are too low by 1. {said}", partial(shifted, -1)
    yield f"The norm's weights are too high by 1. {said}", partial(shifted, 1)


@mistake("missing_norm", Norm)
def _(right: Norm, place: Place) -> Versions:
    ones = Tensor.from_array("gains", np.ones(right.gains.shape, np.float32))
    yield "The norm is left out.", lambda x: x
    yield "The norm's weights are not applied.", replace(right, gains=ones)


# The feed-forward block


@mistake("gate_up_swapped", Gate, Linear)
def _(right: Gate | Linear, place: Place) -> Versions:
    other, layer = {"gate": "up", "up": "gate"}.get(place.step.kind), place.step.layer
    if isinstance(right, Gate):
        yield "The activation is applied to up, and should be to gate.", lambda a, b: right(b, a)
    elif other and layer is not None and place.is_thorough:
        said = "The weights of gate and up are swapped. In llama2.c, gate is w1 and up is w3."
        yield said, Linear(place.checkpoint.layer(layer, other))


@mistake("activation", Gate)
def _(right: Gate, place: Place) -> Versions:
    ours = "SiLU" if right.activation is silu else "GELU"
    others = {"SiLU": silu, "GELU": gelu_tanh, "ReLU": lambda x: np.maximum(x, 0)}
    for name, activation in (others | {"a sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2}).items():
        yield f"The activation is {name}, and should be {ours}.", Gate(activation)
    yield f"There is no activation, and there should be {ours}.", Gate(lambda x: x)
    said = "The activation is applied to gate * up, and should be to gate alone."
    yield said, lambda gate, up: right.activation(gate * up)


# Matrices


@mistake("missing_bias", Linear)
def _(right: Linear, place: Place) -> Versions:
    if right.bias:
        yield "The bias is not added.", replace(right, bias=None)


@mistake("transposed_matrix", Linear)
def _(right: Linear, place: Place) -> Versions:
    rows, columns = right.matrix.shape
    said = "The matrix is read as (inputs, outputs), but is stored as (outputs, inputs)."
    yield said, lambda x: right.finish(_times(x, right.matrix.float32().reshape(columns, rows)))
    if (order := place.step.hf_columns) is not None:

        def in_halves(x: Array) -> Array:
            stored = right.matrix.float32()[np.argsort(order)]
            return right.finish(_times(x, stored.reshape(columns, rows))[..., order])

        yield f"{said} Its rows are in Hugging Face's order.", in_halves


@mistake("wrong_layer", Linear, Norm)
def _(right: Linear | Norm, place: Place) -> Versions:
    layer, count = place.step.layer, place.checkpoint.config.n_layers
    if layer is None:
        return
    others = {"layer 0": 0, "the layer before": layer - 1, "the next layer": layer + 1}
    if place.is_thorough:
        others = {f"layer {index}": index for index in range(count)}
    field = "matrix" if isinstance(right, Linear) else "gains"
    ours = getattr(right, field)
    for which, index in others.items():
        tensor = place.checkpoint.tensors.get(f"layers.{index}.{ours.name.rpartition('.')[2]}")
        if index != layer and tensor and tensor.shape == ours.shape:
            weights: dict[str, Any] = {field: tensor}
            yield f"The weights are those of {which}.", replace(right, **weights)


@mistake("wrong_tensor", Linear, Norm)
def _(right: Linear | Norm, place: Place) -> Versions:
    """Another tensor of the same layer and shape."""
    field, layer = "matrix" if isinstance(right, Linear) else "gains", place.step.layer
    ours = getattr(right, field)
    if layer is None or place.step.kind in ("gate", "up"):
        return
    for key, tensor in place.checkpoint.tensors.items():
        is_sibling = key.rpartition(".")[0] == f"layers.{layer}" and not key.endswith("_bias")
        if is_sibling and tensor.shape == ours.shape and tensor is not ours:
            weights: dict[str, Any] = {field: tensor}
            pair = " and ".join(sorted(it.name.rpartition(".")[2] for it in (ours, tensor)))
            yield f"The weights of {pair} are mixed up.", replace(right, **weights)


@mistake("nibble_order", Linear, Embedding)
def _(right: Linear | Embedding, place: Place) -> Versions:
    packed = (right.matrix if isinstance(right, Linear) else right.table).packed
    said = "Byte j of a Q4_0 block is read as weights 2j and 2j + 1. It holds j and j + 16."
    if packed and packed.type == "Q4_0":
        if isinstance(right, Linear):
            yield said, lambda x: right(to_halves(x, 32))
        else:
            yield said, lambda tokens: to_pairs(right(tokens), 32)


@mistake("tied_classifier", Linear)
def _(right: Linear, place: Place) -> Versions:
    if place.step.name == "logits" and not place.checkpoint.config.tied:
        wrong = replace(right, matrix=place.checkpoint.tensors["embedding"])
        yield "The embedding is used as the classifier, but this model has its own.", wrong


@mistake("dropped_tail", Linear)
def _(right: Linear, place: Place) -> Versions:
    def shortened(count: int, x: Array) -> Array:
        return right(x * (np.arange(x.shape[-1]) < x.shape[-1] - count))

    columns = right.matrix.shape[1]
    counts = {columns % (1 << power) for power in range(1, 9)}
    counts |= {*range(1, 9), 16, 32, 64} if place.is_thorough else set()
    for count in sorted(counts & set(range(1, columns))):
        said = f"Each dot product leaves out the last {count} of its {columns:,} columns."
        yield said, partial(shortened, count)


def _times(x: Array, matrix: Array) -> Array:
    return np.asarray(x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


# Scales and the residual stream


@mistake("embedding_scale", Embedding)
def _(right: Embedding, place: Place) -> Versions:
    if place.step.name != "embedding":
        return
    if right.scale != 1:
        yield f"The embedding is not multiplied by {right.scale:.4g}.", replace(right, scale=1)
    else:
        wrong = replace(right, scale=math.sqrt(place.step.width))
        yield "The embedding is multiplied by sqrt(dim), and should not be scaled.", wrong


@mistake("token_offset", Embedding)
def _(right: Embedding, place: Place) -> Versions:
    def shifted(offset: int, tokens: Array) -> Array:
        return right((tokens + offset) % right.table.shape[0])

    yield "Token t reads row t - 1 of the embedding.", partial(shifted, -1)
    yield "Token t reads row t + 1 of the embedding.", partial(shifted, 1)


@mistake("logit_scale", Linear)
def _(right: Linear, place: Place) -> Versions:
    if right.divisor != 1 and place.step.name == "logits":
        yield f"The logits are not divided by {right.divisor:.4g}.", replace(right, divisor=1)
        wrong = replace(right, divisor=1 / right.divisor)
        yield f"The logits are multiplied by {right.divisor:.4g}, and should be divided.", wrong


@mistake("residual_scale", Residual)
def _(right: Residual, place: Place) -> Versions:
    if right.scale != 1:
        yield f"The block's output is not multiplied by {right.scale:.4g}.", Residual(1)
        yield (
            f"The sum of the residual stream and the block's output is multiplied by "
            f"{right.scale:.4g}. Only the block's output should be.",
            lambda stream, block: (stream + block) * np.float32(right.scale),
        )


@mistake("missing_residual", Residual)
def _(right: Residual, place: Place) -> Versions:
    said = "The block's output replaces the residual stream, and should be added to it."
    yield said, lambda stream, block: right(stream * 0, block)
    block_name = place.step.inputs[1].partition("_")[0]  # such as layers.0.ffn
    if normed := place.steps.get(f"{block_name}_norm"):
        norm = normed.operation
        said = "The block's output is added to its normed input, as when the norm works in place."
        yield said, lambda stream, block: right(norm(stream), block)
