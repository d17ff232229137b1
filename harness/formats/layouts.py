"""How each format names, fuses and orders a model's tensors, for reading and writing alike.

Tensors that have the same name in a format are fused: their rows are stored one after another, in
canonical order. That covers a gate stored above its up projection, and stacks of experts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Config, Tensor, TensorSpec
from harness.formats import bert
from harness.formats.architectures import Architecture
from harness.formats.transforms import (
    concatenated,
    mapped,
    sliced,
    with_adjacent_pairs,
    with_columns,
    with_offset,
    with_rows,
    with_split_pairs,
)
from harness.rope import halves

Order = NDArray[np.intp]  # For each row or column in our layout, its index in the format's.

# Our name for a tensor: its module in transformers, and its name in GGUF. A family may override
# either. Stored names end in .weight or .bias, except those of _PARAMETERS.
_NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "classifier": ("lm_head", "output"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    "wq": ("self_attn.q_proj", "attn_q"),
    "wk": ("self_attn.k_proj", "attn_k"),
    "wv": ("self_attn.v_proj", "attn_v"),
    "wg": ("self_attn.g_proj", "attn_gate"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "wo": ("self_attn.o_proj", "attn_output"),
    "attention_post_norm": ("post_attention_layernorm", "post_attention_norm"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "ffn_post_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "conv_in": ("conv.in_proj", "shortconv.in_proj"),
    "conv:conv": ("conv.conv", "shortconv.conv"),  # A prefix limits a name to one kind of layer.
    "conv:wo": ("conv.out_proj", "shortconv.out_proj"),
    "delta_qkv": ("linear_attn.in_proj_qkv", "attn_qkv"),
    "delta_z": ("linear_attn.in_proj_z", "attn_gate"),
    "delta_alpha": ("linear_attn.in_proj_a", "ssm_alpha"),
    "delta_beta": ("linear_attn.in_proj_b", "ssm_beta"),
    "delta_norm": ("linear_attn.norm", "ssm_norm"),
    "delta:conv": ("linear_attn.conv1d", "ssm_conv1d"),
    "delta:wo": ("linear_attn.out_proj", "ssm_out"),
    "router": ("feed_forward.gate", "ffn_gate_inp"),
    "experts.gate": ("feed_forward.experts.{expert}.w1", "ffn_gate_exps"),
    "experts.up": ("feed_forward.experts.{expert}.w3", "ffn_up_exps"),
    "experts.down": ("feed_forward.experts.{expert}.w2", "ffn_down_exps"),
    "ple_embedding": ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    "ple_projection": ("model.per_layer_model_projection", "per_layer_model_proj"),
    "ple_norm": ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    "ple_gate": ("per_layer_input_gate", "inp_gate"),
    "ple_down": ("per_layer_projection", "proj"),
    "ple_post_norm": ("post_per_layer_input_norm", "post_norm"),
}
_PARAMETERS = {  # These names are complete.
    "delta_alpha_bias": ("linear_attn.dt_bias", "ssm_dt.bias"),
    "delta_rate": ("linear_attn.A_log", "ssm_a"),
    "expert_bias": ("feed_forward.expert_bias", "exp_probs_b.bias"),
    "layer_scale": ("layer_scalar", "layer_output_scale.weight"),
}
_OUR_NAME = re.compile(r"(?:layers\.(\d+)\.)?(?:experts\.(\d+)\.)?(\w+)")


class StoredTensor(NamedTuple):
    """One tensor of a file, and those of ours that it holds."""

    shape: tuple[int, ...]
    parts: dict[str, TensorSpec]
    groups: int = 1  # The parts take turns this many times, each with an equal share of its rows.

    def rows_of_parts(self) -> dict[str, Order]:
        sizes = [spec.shape[0] // self.groups for spec in self.parts.values()]
        rows = np.arange(sum(sizes) * self.groups).reshape(self.groups, -1)
        columns = np.split(rows, np.cumsum(sizes)[:-1], axis=1)
        return {name: it.ravel() for name, it in zip(self.parts, columns, strict=True)}

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        if len(self.parts) == 1:
            return dict.fromkeys(self.parts, tensor)
        return {
            name: with_rows(tensor, it) if self.groups > 1 else sliced(tensor, int(it[0]), len(it))
            for name, it in self.rows_of_parts().items()
        }

    def join(self, parts: list[Tensor]) -> Tensor:
        whole = concatenated(parts)
        if self.groups == 1:
            return whole
        return with_rows(whole, np.argsort(np.concatenate([*self.rows_of_parts().values()])))


def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape in which a stored tensor is read and written: a stack becomes its rows."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape


class Layout:
    """The tensors of one model in one format. A ``key`` is a tensor's name in that format."""

    column: int  # of _NAMES
    layer_prefix: str

    def __init__(self, config: Config, family: Architecture) -> None:
        self.config, self.family = config, family

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        """Every tensor that a file holds, by its key."""
        parts: dict[str, dict[str, TensorSpec]] = {}
        for name, spec in self.config.tensor_specs().items():
            parts.setdefault(self.key(name), {})[name] = spec
        return {key: self._fused(specs) for key, specs in parts.items()}

    def key(self, name: str) -> str:
        """Return the format's name for one of our tensors."""
        [(layer, expert, kind)] = _OUR_NAME.findall(name)
        prefix = f"{self.layer_prefix}{layer}." if layer else ""
        if kind in _PARAMETERS:
            return prefix + _PARAMETERS[kind][self.column]
        ending = ".bias" if kind.endswith("_bias") else ".weight"
        kind = f"experts.{kind}" if expert else kind.removesuffix("_bias")
        if layer and (limited := f"{self.config.layer_kind(int(layer)).mixer}:{kind}") in _NAMES:
            kind = limited
        overrides = (self.family.modules, self.family.gguf_tensors)[self.column]
        template = overrides.get(kind, _NAMES[kind][self.column])
        return prefix + template.format(expert=expert) + ending

    def read(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return those of our tensors that a stored one holds, in the canonical layout."""
        specs = self.stored[key].parts
        return {
            name: self._read_values(part, specs[name])
            for name, part in self.read_rows(key, tensor).items()
        }

    def read_rows(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        """Split and reorder any tensor that has the rows of a stored one, such as LoRA's B."""
        stored = self.stored[key]
        return {
            name: self._reordered(replace(part, name=name), stored.parts[name], is_reading=True)
            for name, part in stored.split(tensor).items()
        }

    def write(self, key: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Undo ``read``. The result has the shape ``as_matrix`` of the stored one."""
        parts = self.stored[key].parts.items()
        values = {n: self._write_values(replace(tensors[n], name=n), spec) for n, spec in parts}
        return self.write_rows(key, values)

    def write_rows(self, key: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """Undo ``read_rows``."""
        stored = self.stored[key]
        return stored.join(
            [
                self._reordered(replace(tensors[name], name=name), spec, is_reading=False)
                for name, spec in stored.parts.items()
            ]
        )

    def _fused(self, parts: dict[str, TensorSpec]) -> StoredTensor:
        (name, first), config = next(iter(parts.items())), self.config
        shape = (sum(spec.shape[0] for spec in parts.values()), *first.shape[1:])
        if len(parts) == 1 and ".experts." not in name:
            return StoredTensor(shape, parts)
        if first.rotated:  # Each head's query rows are followed by its gate rows.
            return StoredTensor(shape, parts, config.n_heads)
        if config.experts and ".experts." in name and ".experts." not in self.key(name):
            shape = (config.experts.n_experts, shape[0] // config.experts.n_experts, shape[1])
        return StoredTensor(shape, parts)

    def _reordered(self, tensor: Tensor, spec: TensorSpec, is_reading: bool) -> Tensor:
        """Convert between our order of rows and transformers', whose RoPE pairs are apart."""
        if not spec.rotated or spec.layer is None:
            return tensor
        head_dim, rope_dim = self.config.layer_kind(spec.layer).head_dim, self.config.rope_dim
        if rope_dim is None:
            return (with_adjacent_pairs if is_reading else with_split_pairs)(tensor, head_dim)
        order = halves(spec.shape[0], head_dim, rope_dim)
        return with_rows(tensor, order if is_reading else np.argsort(order))

    def _read_values(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        return tensor

    def _write_values(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        return tensor


class GgufLayout(Layout):
    column, layer_prefix = 1, "blk."

    def key(self, name: str) -> str:
        return bert.gguf_name(name) if self.config.encoder else super().key(name)

    def _reordered(self, tensor: Tensor, spec: TensorSpec, is_reading: bool) -> Tensor:
        if self.family.gguf_pairs_adjacent:
            return tensor
        return super()._reordered(tensor, spec, is_reading)


class HuggingFaceLayout(Layout):
    column, layer_prefix = 0, "model.layers."

    def key(self, name: str) -> str:
        return bert.stored_name(name) if self.config.encoder else super().key(name)

    def read_columns(self, name: str, tensor: Tensor) -> Tensor:
        """Reorder any tensor that has the columns of the named one, such as LoRA's A."""
        order = self._delta_order(name, axis=1)
        return tensor if order is None else with_columns(tensor, order)

    def _fused(self, parts: dict[str, TensorSpec]) -> StoredTensor:
        stored, [first, *_] = super()._fused(parts), parts.values()
        if first.role == "conv":  # as a depthwise Conv1d's weight
            return stored._replace(shape=(first.shape[0], 1, first.shape[1]))
        return stored

    def _reordered(self, tensor: Tensor, spec: TensorSpec, is_reading: bool) -> Tensor:
        order = self._delta_order(tensor.name, axis=0)
        if order is None:
            return super()._reordered(tensor, spec, is_reading)
        return with_rows(tensor, order if is_reading else np.argsort(order))

    def _read_values(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        if spec.role == "rate":
            return mapped(tensor, lambda log: -np.exp(log))
        return with_offset(self.read_columns(tensor.name, tensor), self._offset(tensor.name, spec))

    def _write_values(self, tensor: Tensor, spec: TensorSpec) -> Tensor:
        if spec.role == "rate":
            return mapped(tensor, lambda rate: np.log(np.finfo(np.float32).tiny - rate))
        if (order := self._delta_order(tensor.name, axis=1)) is not None:
            return with_columns(tensor, np.argsort(order))
        return with_offset(tensor, -self._offset(tensor.name, spec))

    def _offset(self, name: str, spec: TensorSpec) -> float:
        is_offset = spec.role == "gain" and not name.endswith("delta_norm")
        return self.family.gain_offset if is_offset else 0

    def _delta_order(self, name: str, axis: int) -> Order | None:
        """Return the order of a tensor's rows (axis 0) or columns, if value heads set it."""
        delta = self.config.delta
        if not delta or delta.n_key_heads == delta.n_value_heads:
            return None
        [(layer, _, kind)] = _OUR_NAME.findall(name)
        if not layer or self.config.layer_kind(int(layer)).mixer != "delta":
            return None
        heads, values, channels = delta.hf_orders()
        rows = dict.fromkeys(("delta_alpha", "delta_beta", "delta_alpha_bias", "delta_rate"), heads)
        rows |= {"delta_qkv": channels, "conv": channels, "delta_z": values}
        return (rows, {"wo": values})[axis].get(kind)
