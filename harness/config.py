"""A model's hyperparameters, and the tensors and features that follow from them.

Plugins import these names from ``harness.checkpoint``.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.errors import CheckpointError, UsageError

# The classifier is the output projection (lm_head), and a gain is an RMSNorm weight.
Role = Literal["embedding", "classifier", "matrix", "gain", "bias"]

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


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    layer: int | None = None
    rotated: bool = False  # its rows are the features that RoPE rotates in pairs

    @property
    def is_vector(self) -> bool:
        """True for norm gains and biases, which are never quantised and have no weight decay."""
        return self.role in ("gain", "bias")


class LayerSpec(NamedTuple):
    """How one layer attends."""

    window: int | None = None  # the sliding window, which counts the token's own position
    rope: int | None = 0  # which of Checkpoint.rope_tables it uses, or None for no RoPE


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
    # This is Hugging Face's model_type. It is used only when saving.
    family: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check_sizes()
        self._check_constants()
        self._check_layers()

    def _check_sizes(self) -> None:
        for name, limit in LIMITS.items():
            if name == "head_dim" and self.head_dim == 0:
                if self.dim % self.n_heads:
                    raise CheckpointError(
                        f"dim ({self.dim}) must be a multiple of n_heads ({self.n_heads})."
                    )
                object.__setattr__(self, name, self.dim // self.n_heads)
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise CheckpointError(
                    f"{name} is {value!r:.40}, but must be a whole number from 1 to {limit:,}."
                )
        if self.n_heads % self.n_kv_heads:
            raise CheckpointError(
                f"n_heads ({self.n_heads}) must be a multiple of n_kv_heads ({self.n_kv_heads})."
            )
        if self.head_dim % 2:
            raise CheckpointError(f"RoPE needs an even head size, but it is {self.head_dim}.")
        if self.seq_len * self.head_dim > MAX_ROPE_VALUES:
            raise CheckpointError(
                f"seq_len ({self.seq_len:,}) times the head size ({self.head_dim}) "
                f"must be at most {MAX_ROPE_VALUES:,}."
            )

    def _check_constants(self) -> None:
        if not 0 < self.norm_eps < 1:
            raise CheckpointError(f"norm_eps is {self.norm_eps}, but must be between 0 and 1.")
        for name, base in zip(("rope_base", "local_rope_base"), self.rope_bases, strict=False):
            if not 1 <= base < 1e30:
                raise CheckpointError(f"{name} is {base}, but must be from 1 to 1e30.")
        for name in ("embedding_scale", "attention_scale", "residual_scale", "logit_divisor"):
            scale = getattr(self, name)
            if scale is not None and not 1e-30 < scale < 1e30:
                raise CheckpointError(f"{name} is {scale}, but must be between 1e-30 and 1e30.")
        # The default scale is stored as None, so that it does not count as a feature.
        if math.isclose(self.score_scale, self.head_dim**-0.5, rel_tol=1e-7):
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

    @property
    def score_scale(self) -> float:
        """The factor by which attention scales each query-key dot product."""
        return self.attention_scale or 1 / math.sqrt(self.head_dim)

    def rope_frequencies(self, which: int = 0) -> NDArray[np.float32]:
        """Radians per position for each pair of a head, after scaling: (head_dim / 2,)."""
        frequencies = rope.frequencies(self.head_dim, self.rope_bases[which])
        if which == 0 and self.rope_scaling is not None:
            return frequencies / self.rope_scaling.divisors(frequencies)
        return frequencies

    @property
    def rope_bases(self) -> list[float]:
        return [base for base in (self.rope_base, self.local_rope_base) if base is not None]

    @property
    def features(self) -> frozenset[str]:
        """The operations that the model needs beyond a Llama's. A backend must declare them."""
        layers = self.layer_pattern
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
        }
        return frozenset(name for name in needed if needed[name])

    @property
    def q_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def n_parameters(self) -> int:
        outer, layer = (
            sum(math.prod(spec.shape) for spec in specs.values())
            for specs in (self._outer_tensors(), self._layer_tensors(0))
        )
        return outer + layer * self.n_layers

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

    def window(self, layer: int) -> int:
        """Return the most positions that a token attends to in that layer."""
        return min(self.layer_spec(layer).window or self.seq_len, self.seq_len)

    def tensor_specs(self) -> dict[str, TensorSpec]:
        """Return every tensor's spec by its name, in canonical order."""
        outer = self._outer_tensors()
        specs = {"embedding": outer.pop("embedding")}
        for index in range(self.n_layers):
            specs |= {f"layers.{index}.{n}": it for n, it in self._layer_tensors(index).items()}
        return specs | outer

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return every tensor's shape by its name, in canonical order."""
        return {name: spec.shape for name, spec in self.tensor_specs().items()}

    def _outer_tensors(self) -> dict[str, TensorSpec]:
        """Return the tensors that belong to no layer."""
        specs = {
            "embedding": TensorSpec((self.vocab_size, self.dim), "embedding"),
            "final_norm": TensorSpec((self.dim,), "gain"),
        }
        if not self.tied:
            specs["classifier"] = TensorSpec((self.vocab_size, self.dim), "classifier")
        return specs

    def _layer_tensors(self, layer: int) -> dict[str, TensorSpec]:
        dim, q_dim, kv_dim, hidden_dim = self.dim, self.q_dim, self.kv_dim, self.hidden_dim
        specs = {
            "attention_norm": TensorSpec((dim,), "gain", layer),
            "wq": TensorSpec((q_dim, dim), "matrix", layer, rotated=True),
            "wk": TensorSpec((kv_dim, dim), "matrix", layer, rotated=True),
            "wv": TensorSpec((kv_dim, dim), "matrix", layer),
            "wo": TensorSpec((dim, q_dim), "matrix", layer),
            "ffn_norm": TensorSpec((dim,), "gain", layer),
            "gate": TensorSpec((hidden_dim, dim), "matrix", layer),
            "up": TensorSpec((hidden_dim, dim), "matrix", layer),
            "down": TensorSpec((dim, hidden_dim), "matrix", layer),
        }
        if self.qkv_bias:
            specs["wq_bias"] = TensorSpec((q_dim,), "bias", layer, rotated=True)
            specs["wk_bias"] = TensorSpec((kv_dim,), "bias", layer, rotated=True)
            specs["wv_bias"] = TensorSpec((kv_dim,), "bias", layer)
        if self.qk_norm:
            for name in ("q_norm", "k_norm"):
                specs[name] = TensorSpec((self.head_dim,), "gain", layer, rotated=True)
        if self.post_norms:
            for name in ("attention_post_norm", "ffn_post_norm"):
                specs[name] = TensorSpec((dim,), "gain", layer)
        return specs
