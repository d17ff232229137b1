"""The usual mistakes in convolutions, the delta rule, experts, and Gemma 4's layers."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from harness.checkpoint import Tensor
from harness.diff.mistakes import Place, Versions, mistake
from harness.diff.rounding import rms
from harness.numpy_pass.operations import (
    Array,
    Attention,
    AttentionGate,
    Convolution,
    DeltaRule,
    Embedding,
    Experts,
    GatedNorm,
    LayerScale,
    Linear,
    Operation,
    PerLayerGate,
    Routing,
    ScaledSum,
    ShortConvolution,
    recall,
    sigmoid,
    silu,
    softmax,
)
from harness.numpy_pass.steps import kv_steps

# Convolutions


@mistake("conv_taps", Convolution, ShortConvolution)
def _(right: Convolution | ShortConvolution, place: Place) -> Versions:
    inner = right.convolution if isinstance(right, ShortConvolution) else right
    taps = inner.taps.float32()
    is_last = np.arange(taps.shape[1]) == taps.shape[1] - 1
    wrong = {
        "The taps are reversed. The last should meet the current token.": taps[:, ::-1],
        "The taps are read as (taps, channels), but are stored as (channels, taps).": (
            taps.reshape(taps.shape[::-1]).T
        ),
        "Only the current token is convolved, as when earlier inputs are not kept.": taps * is_last,
        "The convolution is one token late. Its last tap should meet the current token.": (
            np.pad(taps, ((0, 0), (0, 1)))
        ),
    }
    for said, values in wrong.items():
        convolution = replace(inner, taps=Tensor.from_array("conv", values))
        yield said, convolution if inner is right else ShortConvolution(convolution)


@mistake("conv_activation", Convolution, ShortConvolution)
def _(right: Convolution | ShortConvolution, place: Place) -> Versions:
    if isinstance(right, Convolution):
        yield "SiLU is not applied after the convolution.", replace(right, activation=None)
    else:
        wrong = ShortConvolution(replace(right.convolution, activation=silu))
        yield "SiLU is applied after the convolution, which has no activation.", wrong


@mistake("conv_order", ShortConvolution)
def _(right: ShortConvolution, place: Place) -> Versions:
    def reordered(order: tuple[int, ...], projected: Array) -> Array:
        parts = np.split(projected, 3, axis=-1)
        return right(np.concatenate([parts[at] for at in order], axis=-1))

    for order in permutations(range(3)):
        if order[1] != 1 and order[0] < order[2]:  # B and x multiply, so their order is free.
            said = f"Part {order[1] + 1} of the projection is taken for C. The order is B, C, x."
            yield said, partial(reordered, order)


# The gated delta rule


def _overriding(right: DeltaRule, method: str, wrong: Any) -> DeltaRule:
    variant: type[DeltaRule] = type("Wrong", (DeltaRule,), {method: staticmethod(wrong)})
    return variant(right.spec, right.rates, right.alpha_bias)


@mistake("delta_update", DeltaRule)
def _(right: DeltaRule, place: Place) -> Versions:
    def decay_last(state: Array, k: Array, v: Array, decay: Array, beta: Array) -> None:
        right.update(state, k, v, np.ones_like(decay), beta)
        state *= decay

    def recall_first(state: Array, k: Array, v: Array, decay: Array, beta: Array) -> None:
        right.update(state, k, v - (1 - decay[:, 0]) * recall(state, k), decay, beta)

    def no_recall(state: Array, k: Array, v: Array, decay: Array, beta: Array) -> None:
        right.update(state, k, v + decay[:, 0] * recall(state, k), decay, beta)

    wrong = {
        "The state decays after its update, and should decay before it.": decay_last,
        "The key's value is recalled before the state decays, and should be after.": recall_first,
        "The update does not subtract the value that the state recalls for the key.": no_recall,
    }
    for said, update in wrong.items():
        yield said, _overriding(right, "update", update)
    said = "The state is not kept from one token to the next."
    yield said, _overriding(right, "decays", np.zeros_like)


@mistake("delta_gates", DeltaRule)
def _(right: DeltaRule, place: Place) -> Versions:
    rates, bias = right.rates.float32(), right.alpha_bias.float32()
    wrong = {"exp is applied to ssm_a, which already holds -exp(A_log).": -np.exp(rates)}
    if (rates < 0).all():
        wrong["A_log is used as the rate of decay, which is -exp(A_log)."] = np.log(-rates)
    for said, values in wrong.items():
        yield said, replace(right, rates=Tensor.from_array("rates", values))
    yield "dt_bias is not added.", replace(right, alpha_bias=Tensor.from_array("bias", 0 * bias))
    yield "The state does not decay.", _overriding(right, "decays", np.ones_like)
    yield "No sigmoid is applied to beta.", _overriding(right, "betas", lambda logits: logits)


@mistake("delta_scale", DeltaRule)
def _(right: DeltaRule, place: Place) -> Versions:
    def by_mean(heads: Array) -> Array:
        return np.asarray(heads / np.hypot(rms(heads, -1)[..., None], np.float32(1e-3)))

    yield "Queries are not divided by sqrt(key_dim).", _overriding(right, "scale", lambda: 1)
    said = "Queries and keys are normalised by the mean of their squares, and should be by the sum."
    yield said, _overriding(right, "normalised", by_mean)
    said = "Queries and keys are not brought to unit length."
    yield said, _overriding(right, "normalised", lambda heads: heads)


@mistake("value_head_order", DeltaRule)
def _(right: DeltaRule, place: Place) -> Versions:
    count, group = right.spec.n_key_heads, right.spec.n_value_heads // right.spec.n_key_heads
    yield (
        f"Value head j reads key head j / {group}, but these weights are in GGUF's order, where "
        f"it is j % {count}.",
        _overriding(right, "key_heads", lambda: np.arange(count * group) // group),
    )
    yield (
        f"Value head j reads key head j % {count}, but these weights are in Hugging Face's order, "
        f"where it is j / {group}.",
        _overriding(right, "key_heads", lambda: right.spec.hf_orders()[0] % count),
    )


@mistake("gated_norm", GatedNorm)
def _(right: GatedNorm, place: Place) -> Versions:
    said = "The gate is applied before the norm, as in Mamba-2, and should be after it."
    yield said, lambda x, gate: right.norm(x * silu(gate))
    said = "The gate's activation is a sigmoid, and should be SiLU."
    yield said, replace(right, activation=sigmoid)
    gains = Tensor.from_array("gains", right.norm.gains.float32() + 1)
    said = "1 is added to this norm's weights, which every format stores as they are."
    yield said, replace(right, norm=replace(right.norm, gains=gains))


# Attention's gate, and shared KV caches


@mistake("attention_gate", AttentionGate, Linear)
def _(right: AttentionGate | Linear, place: Place) -> Versions:
    checkpoint, step = place.checkpoint, place.step
    if isinstance(right, AttentionGate):
        yield "Attention's output is not gated.", AttentionGate(np.ones_like)
        yield "Attention's gate is SiLU, and should be a sigmoid.", AttentionGate(silu)
    elif checkpoint.config.attention_gate == "element" and step.kind in ("q", "attention_gate"):
        assert step.layer is not None
        queries = place.steps[f"layers.{step.layer}.q"]
        wq, wg = (checkpoint.layer(step.layer, name).float32() for name in ("wq", "wg"))
        assert queries.hf_columns is not None
        parts = wq[np.argsort(queries.hf_columns)], wg
        fused = np.hstack([it.reshape(checkpoint.config.n_heads, -1) for it in parts])
        first, second = fused.reshape(2, *wq.shape)
        rows = first[queries.hf_columns] if step is queries else second
        yield (
            "q_proj is split into all queries and then all gates. Each head has its queries and "
            "then its gates.",
            replace(right, matrix=Tensor.from_array("wq", rows)),
        )


@mistake("shared_kv_layer", Attention)
def _(right: Attention, place: Place) -> Versions:
    def reading(layer: int, q: Array, k: Array, v: Array) -> Array:
        cached = (place.value(name)[: q.shape[-2]] for name in kv_steps(place.checkpoint, layer))
        return right(q, *(np.broadcast_to(it, k.shape) for it in cached))

    config, index = place.checkpoint.config, place.step.layer or 0
    if (source := config.layer_kind(index).kv_from) is None:
        return
    for other in range(index):
        kind = config.layer_kind(other)
        if other != source and kind.kv_from is None and kind[:2] == ("attention", right.head_dim):
            said = f"The KV cache of layer {other} is read, in place of layer {source}'s."
            yield said, partial(reading, other)


# Experts


@mistake("expert_weights", Routing)
def _(right: Routing, place: Place) -> Versions:
    spec = right.spec

    def chosen(logits: Array) -> Array:
        return right.choose(right.biased_scores(logits))

    if spec.scoring == "softmax":
        said = "The softmax is over all experts, and should be over the chosen ones alone."
        yield said, lambda logits: softmax(logits) * chosen(logits) * np.float32(spec.scale)
    else:
        said = "are not divided" if spec.normalised else "should not be divided"
        wrong = replace(right, spec=spec._replace(normalised=not spec.normalised))
        yield f"The chosen experts' scores {said} by their sum.", wrong
        wrong = replace(right, spec=spec._replace(scoring="softmax"))
        said = "The experts' weights are a softmax, and should be sigmoids."
        yield said, lambda logits: wrong.weights(logits, chosen(logits))
    if spec.scale != 1:
        said = f"The experts' weights are not multiplied by {spec.scale:.4g}."
        yield said, replace(right, spec=spec._replace(scale=1))


@mistake("expert_bias", Routing)
def _(right: Routing, place: Place) -> Versions:
    def in_weights(logits: Array) -> Array:
        scores = right.biased_scores(logits)
        return right.weights(scores, right.choose(scores))

    if bias := right.bias:
        yield "expert_bias is in the weights, and should only choose the experts.", in_weights
        yield "The experts are chosen without expert_bias.", replace(right, bias=None)
        yield (
            "expert_bias is added to the logits, and should be to their sigmoids.",
            lambda logits: right.weights(
                right.scores(logits), right.choose(logits + bias.float32())
            ),
        )


@mistake("gate_up_swapped", Experts)
def _(right: Experts, place: Place) -> Versions:
    said = "The experts' gate and up are swapped. In a fused matrix, gate comes first."
    yield said, replace(right, gate=lambda gate, up: right.gate(up, gate))


# Per-layer embeddings, and the scales of Gemma 4


@mistake("per_layer_embeddings", Embedding, Linear, ScaledSum, PerLayerGate)
def _(right: Operation, place: Place) -> Versions:
    if isinstance(right, ScaledSum):
        yield "The sum of the two per-layer inputs is not divided by sqrt(2).", ScaledSum(1)
    elif isinstance(right, PerLayerGate):
        yield "Every layer takes layer 0's part of the per-layer inputs.", replace(right, layer=0)
    elif isinstance(right, Linear) and place.step.name == "ple_projection":
        yield "The per-layer projection is not divided by sqrt(dim).", replace(right, divisor=1)
    elif isinstance(right, Embedding) and place.step.name == "ple_embedding":
        yield "The per-layer embedding is not multiplied by sqrt(ple_dim).", replace(right, scale=1)


@mistake("layer_scale", LayerScale)
def _(right: LayerScale, place: Place) -> Versions:
    yield "The residual stream is not multiplied by the layer's scalar.", lambda stream: stream


@mistake("logit_softcap", Linear)
def _(right: Linear, place: Place) -> Versions:
    if cap := right.softcap:
        yield (
            f"The logits are not capped as {cap:g} tanh(logit / {cap:g}).",
            replace(right, softcap=None),
        )
