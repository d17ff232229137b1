"""A model's hyperparameters, their validation, and the features and sizes that follow from them.

Plugins import these names from ``harness.checkpoint``.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.errors import CheckpointError, UsageError
from harness.tasks import Task
from harness.tensor_specs import TensorSpec, count_parameters, layer_tensors, outer_tensors

# What mixes a layer's tokens: attention, a gated short convolution, or the gated delta rule.
Mixer = Literal["attention", "conv", "delta"]

# Far above any published Llama, and low enough that no index overflows in a backend.
LIMITS = {
    "dim": 1 << 16,
    "hidden_dim": 1 << 18,
    "n_layers": 1 << 10,
    "n_heads": 1 << 10,
    "n_kv_heads": 1 << 10,
    "vocab_size": 1 << 21,
    "seq_len": 1 << 20,
    "head_dim": 1 << 10,
}

# This limits seq_len * head_dim, or else a small file could ask for huge RoPE tables.
MAX_ROPE_VALUES = 1 << 27
# This limits a recurrent state likewise. Engines pad small heads, so each counts as 128 by 128.
MAX_STATE_VALUES, MIN_STATE_DIM = 1 << 27, 128
STATE_COPIES = 7  # room for a recurrent state, and for what an engine keeps in order to rewind it
MAX_CONV_TAPS, MAX_EXPERTS = 16, 1 << 10
MAX_EXPERT_LAYERS = 1 << 16  # experts times layers, since each has tensors of its own


class LayerSpec(NamedTuple):
    """How one layer attends."""

    window: int | None = None  # the sliding window, which counts the token's own position
    rope: int | None = 0  # which of Checkpoint.rope_tables it uses, or None for no RoPE


class LayerKind(NamedTuple):
    """What one layer is made of. A size of 0 means the Config's own."""

    mixer: Mixer = "attention"
    head_dim: int = 0
    hidden_dim: int = 0
    routed: bool = False  # Its FFN is a mixture of Config.experts.
    kv_from: int | None = None  # It computes no keys or values, and reads this earlier layer's.


class DeltaSpec(NamedTuple):
    """The heads of a gated delta rule. Value head ``j`` reads key head ``j % n_key_heads``."""

    n_key_heads: int
    n_value_heads: int
    key_dim: int  # of one head
    value_dim: int

    @property
    def channels(self) -> int:
        """The width of all queries, then all keys, then all values."""
        return 2 * self.n_key_heads * self.key_dim + self.n_value_heads * self.value_dim

    def hf_orders(self) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
        """Return Hugging Face's order of the value heads, of their values, and of all channels.

        transformers keeps each key head's value heads together, and ours take turns.
        """
        heads = np.arange(self.n_value_heads).reshape(self.n_key_heads, -1).T.ravel()
        values = (heads[:, None] * self.value_dim + np.arange(self.value_dim)).ravel()
        start = self.channels - len(values)
        return heads, values, np.concatenate([np.arange(start), start + values])


class ExpertSpec(NamedTuple):
    """A mixture of experts, of which each token uses those that score highest."""

    n_experts: int
    n_used: int
    hidden_dim: int  # of each
    # The weights are the softmax of the chosen logits, or each one's sigmoid.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = False  # Sigmoids are divided by their sum + 1e-6.
    biased: bool = False  # ``expert_bias`` is added to the scores when choosing, and only then.
    scale: float = 1.0  # multiplies the weights


class EncoderSpec(NamedTuple):
    """What a BERT encoder has beside the usual sizes. Its pass is in ``harness.encoder``."""

    n_token_types: int = 2
    n_scores: int = 0  # the outputs of its classification head: 1 in a reranker, 0 in an embedder


@dataclass(frozen=True)
class Config:
    """The shape of a model. Impossible shapes cannot be constructed.

    The keyword-only fields say how a model differs from Llama. ``features`` names those in use.
    """

    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    vocab_size: int
    seq_len: int
    tied: bool = True  # the embedding is also the classifier
    head_dim: int = 0  # 0 means dim / n_heads
    norm_eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scaling: rope.RopeScaling | None = None
    _: KW_ONLY
    qkv_bias: bool = False
    layer_pattern: tuple[LayerSpec, ...] = (LayerSpec(),)  # repeats through the layers
    local_rope_base: float | None = None  # the base of RoPE table 1, which ignores rope_scaling
    qk_norm: bool = False  # each query and key head is normalised, after its bias and before RoPE
    gelu: bool = False  # the gate's activation is GELU's tanh form, and not SiLU
    post_norms: bool = False  # attention and FFN outputs are normalised before the residual add
    embedding_scale: float = 1.0  # multiplies the input embeddings, but not a tied classifier
    attention_scale: float | None = None  # in place of 1 / sqrt(head_dim)
    residual_scale: float = 1.0  # multiplies attention and FFN outputs in the residual add
    logit_divisor: float = 1.0
    logit_softcap: float | None = None  # c: after that division, logits become c tanh(logit / c)
    layer_kinds: tuple[LayerKind, ...] = ()  # one for each layer, or none if all are Llama's
    conv_taps: int = 0  # of the causal convolution in "conv" and "delta" layers
    delta: DeltaSpec | None = None
    experts: ExpertSpec | None = None
    rope_dim: int | None = None  # RoPE table 0 is that of a head this small, and the rest is fixed
    v_norm: bool = False  # each value head is normalised, with no gains
    # The sigmoid of ``wg`` multiplies attention's output: each element of it, or each head.
    attention_gate: Literal["element", "head"] | None = None
    ple_dim: int = 0  # the size of each layer's own input embedding (per-layer embeddings)
    layer_scale: bool = False  # each layer ends by multiplying the residual stream by a scalar
    encoder: EncoderSpec | None = None  # If set, this is no decoder, and has no other feature.
    # This is Hugging Face's model_type. It is used only when saving.
    family: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_constants()
        self._check_layers()
        self._check_kinds()
        self._check_parts()
        if self.encoder:
            self._check_encoder(self.encoder)

    def _check_sizes(self) -> None:
        for name, limit in LIMITS.items():
            if name == "head_dim" and self.head_dim == 0:
                if self.dim % self.n_heads:
                    raise CheckpointError(
                        f"dim ({self.dim}) must be a multiple of n_heads ({self.n_heads})."
                    )
                object.__setattr__(self, name, self.dim // self.n_heads)
            _require_size(name, getattr(self, name), limit)
        if self.n_heads % self.n_kv_heads:
            raise CheckpointError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})."
            )
        self._check_head_dim(self.head_dim)

    def _check_head_dim(self, head_dim: int) -> None:
        if head_dim % 2:
            raise CheckpointError(f"RoPE needs an even head size, but it is {head_dim}.")
        if self.seq_len * head_dim > MAX_ROPE_VALUES:
            raise CheckpointError(
                f"seq_len ({self.seq_len:,}) times the head size ({head_dim}) "
                f"must be at most {MAX_ROPE_VALUES:,}."
            )

    def _check_constants(self) -> None:
        if not 0 < self.norm_eps < 1:
            raise CheckpointError(f"norm_eps is {self.norm_eps}, but must be between 0 and 1.")
        for name, base in zip(("rope_base", "local_rope_base"), self.rope_bases, strict=False):
            if not 1 <= base < 1e30:
                raise CheckpointError(f"{name} is {base}, but must be from 1 to 1e30.")
        names = "embedding_scale", "attention_scale", "residual_scale", "logit_divisor"
        scales = {name: getattr(self, name) for name in (*names, "logit_softcap")}
        for name, scale in (
            scales | {"experts.scale": self.experts and self.experts.scale}
        ).items():
            if scale is not None and not 1e-30 < scale < 1e30:
                raise CheckpointError(f"{name} is {scale}, but must be between 1e-30 and 1e30.")
        # The default scale is stored as None, so that it does not count as a feature.
        is_uniform = all(kind.head_dim in (0, self.head_dim) for kind in self.layer_kinds)
        if is_uniform and math.isclose(self.score_scale, self.head_dim**-0.5, rel_tol=1e-7):
            object.__setattr__(self, "attention_scale", None)

    def _check_layers(self) -> None:
        """Check the pattern, and shorten it to one period so that equal models compare equal."""
        if not self.layer_pattern:
            raise CheckpointError("layer_pattern is empty, but must describe at least one layer.")
        for window, table in self.layer_pattern:
            if window is not None and (type(window) is not int or window < 1):
                raise CheckpointError(f"A window is {window!r:.40}, but must be 1 token or more.")
            if table not in (None, *range(len(self.rope_bases))):
                raise CheckpointError(f"A layer uses RoPE table {table!r:.40}, which has no base.")
        layers = tuple(LayerSpec(*self.layer_spec(index)) for index in range(self.n_layers))
        # The period is the smallest shift that leaves the sequence of layers unchanged.
        period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
        object.__setattr__(self, "layer_pattern", layers[:period])

    def _check_kinds(self) -> None:
        """Check the kinds, and store 0 for the Config's own sizes so equal models are equal."""
        if len(self.layer_kinds) not in (0, self.n_layers):
            raise CheckpointError(
                f"{len(self.layer_kinds):,} layers are described, but there are {self.n_layers:,}."
            )
        kinds = [self.layer_kind(index) for index in range(len(self.layer_kinds))]
        for index, kind in enumerate(kinds):
            if kind.mixer not in get_args(Mixer):
                raise CheckpointError(f"Layer {index} is of an unknown kind, {kind.mixer!r:.40}.")
            for name in ("head_dim", "hidden_dim"):
                _require_size(f"Layer {index}'s {name}", getattr(kind, name), LIMITS[name])
            self._check_head_dim(kind.head_dim)
            if kind.kv_from is not None:
                source = kinds[kind.kv_from] if kind.kv_from in range(index) else None
                if not source or source.kv_from is not None or source[:2] != kind[:2]:
                    raise CheckpointError(
                        f"Layer {index} shares the KV cache of layer {kind.kv_from!r:.40}, which "
                        "must be an earlier layer with its own cache and the same head size."
                    )
        if any(kind.head_dim != self.head_dim for kind in kinds) and not self.attention_scale:
            raise CheckpointError("Layers with different head sizes need an attention_scale.")
        stored = tuple(
            kind._replace(
                head_dim=0 if kind.head_dim == self.head_dim else kind.head_dim,
                hidden_dim=0 if kind.hidden_dim == self.hidden_dim else kind.hidden_dim,
            )
            for kind in kinds
        )
        object.__setattr__(self, "layer_kinds", () if set(stored) == {LayerKind()} else stored)

    def _check_parts(self) -> None:
        """Check that the layers have the settings that they need, and drop any that none uses."""
        mixers = {kind.mixer for kind in self.layer_kinds}
        in_use = {
            "conv_taps": bool(mixers & {"conv", "delta"}),
            "delta": "delta" in mixers,
            "experts": any(kind.routed for kind in self.layer_kinds),
        }
        for name, is_used in in_use.items():
            if is_used and not getattr(self, name):
                raise CheckpointError(f"Some layers need {name}, which the model does not give.")
            if not is_used:
                object.__setattr__(self, name, getattr(Config, name))
        _require_size("conv_taps", self.conv_taps, MAX_CONV_TAPS, lowest=0)
        _require_size("ple_dim", self.ple_dim, LIMITS["head_dim"], lowest=0)
        if delta := self.delta:
            for name, value in delta._asdict().items():
                _require_size(f"The delta rule's {name}", value, LIMITS["head_dim"])
            if delta.n_value_heads % delta.n_key_heads:
                raise CheckpointError("The value heads must be a multiple of the key heads.")
            _require_size("The delta rule's width", delta.channels, LIMITS["hidden_dim"])
            head = max(delta.key_dim, MIN_STATE_DIM) * max(delta.value_dim, MIN_STATE_DIM)
            n_heads = delta.n_value_heads * sum(it.mixer == "delta" for it in self.layer_kinds)
            _require_size("The recurrent state's size", n_heads * head, MAX_STATE_VALUES)
        if experts := self.experts:
            most = min(MAX_EXPERTS, MAX_EXPERT_LAYERS // self.n_layers)
            _require_size("The number of experts", experts.n_experts, most)
            _require_size("The number of experts in use", experts.n_used, experts.n_experts)
            _require_size("An expert's hidden_dim", experts.hidden_dim, LIMITS["hidden_dim"])
        for which in range(len(self.rope_bases)):
            if len(self._rope_head_dims(which)) > 1:
                raise CheckpointError(
                    "Layers with different head sizes need different RoPE tables."
                )
        if self.rope_dim is not None:
            _require_size("rope_dim", self.rope_dim, self.rope_head_dim(0), lowest=2)
            self._check_head_dim(self.rope_dim)
            if self.rope_dim == self.rope_head_dim(0):
                object.__setattr__(self, "rope_dim", None)

    def _check_encoder(self, encoder: EncoderSpec) -> None:
        _require_size("n_token_types", encoder.n_token_types, 1 << 16)
        _require_size("n_scores", encoder.n_scores, 1 << 16, lowest=0)
        if len(self.features) > 1 or not self.dim == self.q_dim == self.kv_dim:
            raise CheckpointError("An encoder's heads divide its width, and it has no feature.")

    @property
    def score_scale(self) -> float:
        """The factor by which attention scales each query-key dot product."""
        return self.attention_scale or 1 / math.sqrt(self.head_dim)

    def rope_frequencies(self, which: int = 0) -> NDArray[np.float32]:
        """Radians per position for each pair of a head, after scaling: (head_dim / 2,).

        Pairs that do not rotate have a frequency of 0.
        """
        size = self.rope_head_dim(which)
        rotated = self.rope_dim if which == 0 and self.rope_dim else size
        frequencies = rope.frequencies(rotated, self.rope_bases[which])
        if which == 0 and self.rope_scaling is not None:
            frequencies = frequencies / self.rope_scaling.divisors(frequencies)
        return np.pad(frequencies, (0, (size - rotated) // 2)) if rotated < size else frequencies

    def rope_head_dim(self, which: int) -> int:
        """The head size of the layers that use this RoPE table."""
        return max(self._rope_head_dims(which), default=self.head_dim)

    def _rope_head_dims(self, which: int) -> set[int]:
        return {
            kind.head_dim or self.head_dim
            for index, kind in enumerate(self.layer_kinds)
            if kind.mixer == "attention" and self.layer_spec(index).rope == which
        }

    @property
    def rope_bases(self) -> list[float]:
        return [base for base in (self.rope_base, self.local_rope_base) if base is not None]

    @property
    def features(self) -> frozenset[str]:
        """The operations that the model needs beyond a Llama's. A backend must declare them."""
        layers, kinds = self.layer_pattern, self.layer_kinds
        needed = {
            "qkv_bias": self.qkv_bias,
            "window": any((layer.window or self.seq_len) < self.seq_len for layer in layers),
            "rope_by_layer": any(layer.rope != 0 for layer in layers),
            "qk_norm": self.qk_norm,
            "gelu": self.gelu,
            "post_norms": self.post_norms,
            "embedding_scale": self.embedding_scale != 1,
            "attention_scale": self.attention_scale is not None,
            "residual_scale": self.residual_scale != 1,
            "logit_divisor": self.logit_divisor != 1,
            "logit_softcap": self.logit_softcap is not None,
            "conv": any(kind.mixer == "conv" for kind in kinds),
            "delta": self.delta is not None,
            "experts": self.experts is not None,
            "sizes_by_layer": any(kind.head_dim or kind.hidden_dim for kind in kinds),
            "shared_kv": any(kind.kv_from is not None for kind in kinds),
            "v_norm": self.v_norm,
            "attention_gate": self.attention_gate is not None,
            "per_layer_embeddings": self.ple_dim > 0,
            "layer_scale": self.layer_scale,
            "encoder": self.encoder is not None,
        }
        return frozenset(name for name in needed if needed[name])

    @property
    def task(self) -> Task:
        """What the shape is for. A decoder's other files may make it an embedding model."""
        if self.encoder:
            return "rerank" if self.encoder.n_scores else "embed"
        return "generate"

    @property
    def q_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def n_parameters(self) -> int:
        # Layers of one kind have the same tensors, so one of each is enough to count.
        kinds = self.layer_kinds or (LayerKind(),) * self.n_layers
        layers = (
            n * count_parameters(self.layer_tensors(kinds.index(it)))
            for it, n in Counter(kinds).items()
        )
        return count_parameters(outer_tensors(self)) + sum(layers)

    @property
    def loaded_parameters(self) -> int:
        """The weights without the per-layer embeddings, which stay in their file."""
        return self.n_parameters - self.vocab_size * self.n_layers * self.ple_dim

    @property
    def active_parameters(self) -> int:
        """The loaded weights without the experts that a token skips."""
        unused = 0
        if experts := self.experts:
            skipped = (experts.n_experts - experts.n_used) * sum(
                it.routed for it in self.layer_kinds
            )
            unused = skipped * 3 * experts.hidden_dim * self.dim
        return self.loaded_parameters - unused

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, in float32."""
        if not (delta := self.delta):
            return 0
        floats = delta.n_value_heads * delta.key_dim * delta.value_dim
        n_layers = sum(kind.mixer == "delta" for kind in self.layer_kinds)
        return 4 * n_layers * (floats + self.conv_taps * delta.channels)

    def cache_bytes(self, positions: int) -> int:
        """The size of a float32 KV cache for so many tokens, with any state and its snapshots."""
        floats = 0
        for kind in map(self.layer_kind, range(self.n_layers)):
            if kind.mixer == "conv":
                floats += self.dim
            elif kind.mixer == "attention" and kind.kv_from is None:
                floats += 2 * self.n_kv_heads * kind.head_dim
        return 4 * floats * positions + STATE_COPIES * self.state_bytes

    def token_ids(self, tokens: Iterable[int]) -> list[int]:
        """Return ``tokens`` as plain ints, each checked to be in the vocabulary."""
        try:
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise UsageError("Tokens must be a sequence of whole numbers.") from None
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise UsageError(f"Token {token} is not in a vocabulary of {self.vocab_size:,}.")
        return ids

    def layer_spec(self, index: int) -> LayerSpec:
        return self.layer_pattern[index % len(self.layer_pattern)]

    def layer_kind(self, index: int) -> LayerKind:
        """Return that layer's kind, with its sizes filled in."""
        kind = self.layer_kinds[index] if self.layer_kinds else LayerKind()
        return kind._replace(
            head_dim=kind.head_dim or self.head_dim, hidden_dim=kind.hidden_dim or self.hidden_dim
        )

    def window(self, layer: int) -> int:
        """Return the most positions that a token attends to in that layer."""
        return min(self.layer_spec(layer).window or self.seq_len, self.seq_len)

    def tensor_specs(self) -> dict[str, TensorSpec]:
        """Return every tensor's spec by its name, in canonical order."""
        outer = outer_tensors(self)
        specs = {"embedding": outer.pop("embedding")}
        for index in range(self.n_layers):
            specs |= {f"layers.{index}.{n}": it for n, it in self.layer_tensors(index).items()}
        return specs | outer

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return every tensor's shape by its name, in canonical order."""
        return {name: spec.shape for name, spec in self.tensor_specs().items()}

    def layer_tensors(self, layer: int) -> dict[str, TensorSpec]:
        """Return the specs of one layer's tensors, by their names within the layer."""
        return layer_tensors(self, layer)


def _require_size(name: str, value: object, limit: int, lowest: int = 1) -> None:
    if type(value) is not int or not lowest <= value <= limit:
        raise CheckpointError(
            f"{name} is {value!r:.40}, but must be a whole number from {lowest} to {limit:,}."
        )
