"""Small seeded models, and the logits that transformers computes for them.

Each differs from ``plain`` in one respect, so the set that fails points at the cause.
"""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import (
    Checkpoint,
    Config,
    DeltaSpec,
    EncoderSpec,
    ExpertSpec,
    LayerKind,
    LayerSpec,
    Tensor,
)
from harness.encoder import EncoderInput
from harness.formats.gguf import BLOCK_TYPES, GGML_TYPES, block_tensor
from harness.formats.seeded import seeded_checkpoint
from harness.rope import LinearScaling, Llama3Scaling

LOGITS_FILE = Path(__file__).with_name("golden.npz")

# For random bytes: a weight's spread when d is 1, and the m that centres the weights.
_RANDOM_BLOCKS = {
    "Q4_0": (4.6, 0.0),
    "Q4_1": (4.6, -7.5),
    "Q5_0": (9.2, 0.0),
    "Q5_1": (9.2, -15.5),
    "Q4_K": (260.0, 7.5),
    "Q5_K": (520.0, 15.5),
    "Q6_K": (1370.0, 0.0),
    "IQ4_NL": (69.0, 0.0),
    "IQ4_XS": (1270.0, 0.0),
}


@dataclass(frozen=True)
class GoldenModel:
    name: str
    config: Config
    alter: Callable[[Tensor], Tensor] = lambda tensor: tensor
    text_seed: int = 1
    residual_gain: float = 64.0  # so large that a wrong norm epsilon does not show

    def checkpoint(self) -> Checkpoint:
        tensors = seeded_checkpoint(self.config).tensors
        altered = {
            name: self.alter(self._with_residual_gain(tensor)) for name, tensor in tensors.items()
        }
        return Checkpoint(self.config, altered)

    def _with_residual_gain(self, tensor: Tensor) -> Tensor:
        """Scale all that writes to the residual stream. The final gains keep the logits' size."""
        powers = {"embedding": 1, "classifier": 1, "wo": 1, "down": 1, "final_norm": -1}
        factor = self.residual_gain ** powers.get(tensor.name.rpartition(".")[2], 0)
        return Tensor.from_array(tensor.name, tensor.float32() * np.float32(factor))

    def tokens(self) -> list[int]:
        """Return a whole context, with the first and the last token of the vocabulary in it."""
        vocab_size, generator = self.config.vocab_size, np.random.PCG64(self.text_seed)
        draws = generator.random_raw(self.config.seq_len - 2) % np.uint64(vocab_size)
        return [*map(int, draws), 0, vocab_size - 1]

    def logits(self) -> NDArray[np.float32]:
        """Return the golden logits after each of ``tokens()``: (seq_len, vocab_size)."""
        with np.load(LOGITS_FILE) as golden:
            return np.asarray(golden[self.name])

    def hidden_states(self) -> NDArray[np.float32]:
        """Return (seq_len, n_layers + 1, dim). They are recorded for HIDDEN_STATES_MODEL alone."""
        with np.load(LOGITS_FILE) as golden:
            return np.asarray(golden[f"{self.name}.hidden_states"])


@dataclass(frozen=True)
class GoldenEncoder(GoldenModel):
    """Its ``logits`` are the last layer's output for ``texts()``, one after another."""

    lengths: tuple[int, ...] = (24,)
    has_pairs: bool = False  # The second half of each text has token type 1.
    residual_gain: float = 1.0

    def texts(self) -> list[EncoderInput]:
        texts = []
        for length in self.lengths:
            types = [int(2 * position >= length) for position in range(length)]
            texts.append(EncoderInput(self.tokens()[-length:], types if self.has_pairs else None))
        return texts


def _shape(**changes: Any) -> Config:
    plain = Config(64, 128, n_layers=2, n_heads=4, n_kv_heads=4, vocab_size=64, seq_len=24)
    return dataclasses.replace(plain, head_dim=changes.pop("head_dim", 0), **changes)


def _scaled(tensor: Tensor, **factors: float) -> Tensor:
    """Multiply the tensor by its factor, which is given by its name within a layer."""
    factor = factors.get(tensor.name.rpartition(".")[2], 1.0)
    return Tensor.from_array(tensor.name, tensor.float32() * np.float32(factor))


def _small_embedding(tensor: Tensor) -> Tensor:
    """A mean square of about 1e-6 lets the norm's epsilon matter. The final gains undo it."""
    return _scaled(tensor, embedding=2.0**-7, final_norm=2.0**7)


def _stored(tensor: Tensor, values: NDArray[Any], **fields: Any) -> Tensor:
    return dataclasses.replace(tensor, read_rows=lambda start, stop: values[start:stop], **fields)


def _float16(tensor: Tensor) -> Tensor:
    return _stored(tensor, tensor.float32().astype(np.float16), dtype="float16")


def _bfloat16(tensor: Tensor) -> Tensor:
    high_halves = (tensor.float32().view(np.uint32) >> 16).astype(np.uint16)
    return _stored(tensor, high_halves, dtype="bfloat16")


def _zero_groups(tensor: Tensor) -> Tensor:
    """Zero whole groups of weights, and so of activations, which gives a quantiser a scale of 0."""
    values = tensor.float32().copy()
    if tensor.name.endswith(".up"):
        values[:64] = 0
    return Tensor.from_array(tensor.name, values)


def _int8(group_size: int, scale_type: type[np.floating[Any]]) -> Callable[[Tensor], Tensor]:
    """Matrices as a quantised file gives them, each with one all-zero group.

    Groups that would straddle rows come in equal parts that share a scale.
    """

    def quantise(tensor: Tensor) -> Tensor:
        if len(tensor.shape) == 1:
            return tensor
        groups = tensor.float32().reshape(-1, group_size)
        steps = np.abs(groups).max(axis=1) / np.float32(127)
        values = np.rint(groups / steps[:, None]).astype(np.int8)
        values[5] = steps[5] = 0
        part = math.gcd(group_size, tensor.shape[1])
        scales = steps.astype(scale_type).repeat(group_size // part).reshape(tensor.shape[0], -1)
        return _stored(
            tensor,
            values.reshape(tensor.shape),
            dtype="int8",
            group_size=part,
            read_scales=lambda start, stop: scales[start:stop],
        )

    return quantise


def _blocks(usual: str, **others: str) -> Callable[[Tensor], Tensor]:
    """Matrices of GGUF blocks: random bytes, which set every bit, under scales of either sign."""

    def pack(tensor: Tensor) -> Tensor:
        if len(tensor.shape) == 1:
            return tensor
        name = others.get(tensor.name.rpartition(".")[2], usual)
        kind = BLOCK_TYPES[number := GGML_TYPES[name]]
        count = math.prod(tensor.shape) // kind.weights
        draws = np.random.PCG64(zlib.crc32(tensor.name.encode())).random_raw((count, kind.size))
        blocks = (draws >> np.uint64(8)).astype(np.uint8)
        spread, centre = _RANDOM_BLOCKS[name]
        size = float(np.abs(tensor.float32()).max()) / math.sqrt(3) / spread
        scales = blocks.view("<f2")[:, kind.scales]
        factors = np.array([-1.25, -0.75, 0.5, 1.25])[draws[:, :1] % np.uint64(4)]
        scales[:] = size * factors * np.array([1, centre])[: scales.shape[1]]
        rows = blocks.reshape(tensor.shape[0], -1)
        return block_tensor(tensor.name, tensor.shape, number, lambda start, stop: rows[start:stop])

    return pack


_BLOCK_SHAPE = _shape(dim=256, hidden_dim=512, n_layers=1, n_kv_heads=1, vocab_size=67)

GOLDEN_MODELS = {
    model.name: model
    for model in [
        GoldenModel("plain", _shape()),
        GoldenModel("other_text", _shape(), text_seed=2),
        GoldenModel("no_rotation", _shape(rope_scaling=LinearScaling(1e12))),
        GoldenModel("grouped_heads", _shape(n_heads=8, n_kv_heads=2)),
        GoldenModel("one_kv_head", _shape(n_kv_heads=1)),
        GoldenModel("odd_hidden", _shape(hidden_dim=173)),
        GoldenModel("odd_dim", _shape(dim=42, n_heads=3, n_kv_heads=3)),
        GoldenModel("odd_vocabulary", _shape(vocab_size=67)),
        GoldenModel("wide_heads", _shape(n_heads=2, n_kv_heads=2, head_dim=64)),
        GoldenModel("own_classifier", _shape(tied=False)),
        GoldenModel("small_embedding", _shape(), _small_embedding, residual_gain=1.0),
        GoldenModel("other_epsilon", _shape(norm_eps=1e-6), _small_embedding, residual_gain=1.0),
        GoldenModel("rope_base", _shape(rope_base=100.0)),
        GoldenModel("rope_linear", _shape(rope_scaling=LinearScaling(4.0))),
        GoldenModel("rope_llama3", _shape(rope_scaling=Llama3Scaling(8.0, 0.5, 4.0, 20))),
        GoldenModel("float16", _shape(), _float16),
        GoldenModel("bfloat16", _shape(), _bfloat16),
        GoldenModel("zero_groups", _shape(), _zero_groups),
        GoldenModel("int8", _shape(), _int8(32, np.float32)),
        GoldenModel("int8_float16_scales", _shape(), _int8(32, np.float16)),
        GoldenModel("int8_groups_of_4", _shape(hidden_dim=172), _int8(64, np.float32)),
        *(GoldenModel(name.lower(), _BLOCK_SHAPE, _blocks(name)) for name in _RANDOM_BLOCKS),
        GoldenModel("mixed_blocks", _BLOCK_SHAPE, _blocks("Q4_K", wk="Q5_0", wv="Q6_K")),
        GoldenModel("qkv_bias", _shape(qkv_bias=True)),
        GoldenModel("window", _shape(layer_pattern=(LayerSpec(window=5), LayerSpec()))),
        GoldenModel(
            "rope_by_layer",
            _shape(
                n_layers=3,
                local_rope_base=30.0,
                layer_pattern=(LayerSpec(rope=1), LayerSpec(rope=None), LayerSpec()),
            ),
        ),
        GoldenModel("qk_norm", _shape(qk_norm=True, n_kv_heads=2, head_dim=24)),
        GoldenModel("gelu", _shape(gelu=True)),
        GoldenModel("embedding_scale", _shape(embedding_scale=3.0)),
        GoldenModel("attention_scale", _shape(attention_scale=0.1)),
        GoldenModel("residual_scale", _shape(residual_scale=0.25)),
        GoldenModel("logit_divisor", _shape(logit_divisor=1.5)),
        GoldenModel("post_norms", _shape(post_norms=True, embedding_scale=8.0), residual_gain=1.0),
        GoldenModel(
            "long_window", _shape(n_layers=1, seq_len=300, layer_pattern=(LayerSpec(window=140),))
        ),
        GoldenModel("long_context", _shape(n_layers=1, seq_len=300)),
    ]
}


def _kinds(*kinds: LayerKind, **changes: Any) -> Config:
    return _shape(n_layers=len(kinds), layer_kinds=kinds, **changes)


def _small_expert_bias(tensor: Tensor) -> Tensor:
    """The bias then changes some tokens' choices, and does not decide them all."""
    return _scaled(tensor, expert_bias=0.25)


def _large_embedding(tensor: Tensor) -> Tensor:
    """A block then weighs less in the stream, and so does the rounding that its gates amplify."""
    return _scaled(tensor, embedding=4.0, final_norm=0.25)


def _layer_model(name: str, *kinds: LayerKind, **changes: Any) -> GoldenModel:
    return GoldenModel(name, _kinds(*kinds, **changes), _large_embedding)


_PLAIN, _CONV, _DELTA = LayerKind(), LayerKind("conv"), LayerKind("delta")
_ROUTED = LayerKind(routed=True)
# This epsilon is about the mean square of a delta head's output. So the heads' norm neither hides
# the queries' scale, nor amplifies the rounding of an output that is near 0.
_DELTA_SIZES: dict[str, Any] = {"conv_taps": 4, "hidden_dim": 32, "norm_eps": 1e-3}

# These have the features that no trainer has. The texts of those with experts were chosen so that
# no token is near a tie between experts, which int8's rounding could break either way.
LAYER_MODELS = {
    model.name: model
    for model in [
        _layer_model("conv", _CONV, _PLAIN, _CONV, conv_taps=3, hidden_dim=32),
        _layer_model("conv_odd_sizes", _PLAIN, _CONV, conv_taps=7, dim=42, n_heads=3, n_kv_heads=3),
        _layer_model("delta", _DELTA, _PLAIN, delta=DeltaSpec(2, 2, 32, 32), **_DELTA_SIZES),
        _layer_model(
            "delta_grouped_heads",
            _DELTA,
            _DELTA,
            delta=DeltaSpec(2, 6, 24, 20),
            seq_len=32,
            **_DELTA_SIZES,
        ),
        GoldenModel(
            "experts", _kinds(_PLAIN, _ROUTED, experts=ExpertSpec(5, 2, 32)), text_seed=3469
        ),
        GoldenModel(
            "experts_sigmoid",
            _kinds(_ROUTED, _PLAIN, experts=ExpertSpec(5, 3, 44, "sigmoid", True, True, 1.5)),
            _small_expert_bias,
            text_seed=2906,
        ),
        GoldenModel("sizes_by_layer", _kinds(LayerKind(hidden_dim=40), LayerKind(hidden_dim=256))),
        GoldenModel(
            "head_size_by_layer",
            _kinds(
                _PLAIN,
                LayerKind(head_dim=32),
                layer_pattern=(LayerSpec(rope=1), LayerSpec()),
                local_rope_base=30.0,
                attention_scale=0.2,
            ),
        ),
        GoldenModel(
            "shared_kv",
            _kinds(_PLAIN, _PLAIN, LayerKind(kv_from=0), LayerKind(kv_from=1), hidden_dim=32),
        ),
        _layer_model("v_norm", _PLAIN, _PLAIN, v_norm=True),
        _layer_model("attention_gate", _PLAIN, _PLAIN, attention_gate="element"),
        _layer_model("attention_gate_by_head", _PLAIN, _PLAIN, attention_gate="head"),
        GoldenModel("per_layer_embeddings", _shape(ple_dim=24), residual_gain=1.0),
        GoldenModel("layer_scale", _shape(layer_scale=True)),
        GoldenModel("logit_softcap", _shape(logit_softcap=2.0)),
    ]
}
GOLDEN_MODELS |= LAYER_MODELS
HIDDEN_STATES_MODEL = GOLDEN_MODELS["odd_dim"]  # A backend may pad its rows, but not these.


def _bert(**changes: Any) -> Config:
    return _shape(**{"encoder": EncoderSpec(), "norm_eps": 1e-12} | changes)


GOLDEN_ENCODERS = {
    model.name: model
    for model in [
        GoldenEncoder("encoder", _bert()),
        GoldenEncoder("encoder_types", _bert(), has_pairs=True),
        GoldenEncoder("encoder_epsilon", _bert(norm_eps=0.01)),
        GoldenEncoder("encoder_odd_sizes", _bert(dim=42, n_heads=3, n_kv_heads=3, hidden_dim=173)),
        GoldenEncoder("encoder_texts", _bert(seq_len=150), lengths=(5, 1, 150, 17, 2, 33)),
        GoldenEncoder("encoder_int8", _bert(encoder=EncoderSpec(3)), _int8(32, np.float16)),
    ]
}
