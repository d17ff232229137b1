"""The Encoder of the C backends: it packs a BERT into encoder_api.h's model, and runs that."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from harness.checkpoint import Checkpoint
from harness.contracts import Floats
from harness.encoder import Encoder, PackedTexts
from harness.errors import BackendError
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import Formats
from harness_backends.native.runtimes import Pointer, Runtimes
from harness_backends.native.weights import pack, padded_rows, plan_for, qkv_plans, shape_of

QKV = "wq", "wk", "wv"


class NativeEncoder(Encoder):
    def __init__(self, checkpoint: Checkpoint, runtimes: Runtimes, formats: Formats) -> None:
        super().__init__(checkpoint.config)
        self._runtimes, self._model = runtimes, ffi.new("EncoderModel *")
        model, tensors = self._model, checkpoint.tensors
        model.shape = shape_of(self.config)
        model.layers = layers = ffi.new("EncoderLayer[]", self.config.n_layers)
        self._owned = [layers]  # the memory that the model points to

        def floats(*names: str) -> Pointer:
            self._owned.append(padded_rows(np.stack([tensors[name].float32() for name in names])))
            return self._owned[-1]

        model.position_embedding = floats("position_embedding")
        model.token_type_embedding = floats("token_type_embedding")
        model.embedding_norm = floats("embedding_norm"), floats("embedding_norm_bias")
        plans = []
        for index, layer in enumerate(layers):
            prefix = f"layers.{index}."
            plans += qkv_plans(formats, layer, [tensors[prefix + name] for name in QKV])
            layer.qkv_bias = floats(*(f"{prefix}{name}_bias" for name in QKV))
            for name in ("wo", "up", "down"):
                plans.append(plan_for(formats, layer, name, tensors[prefix + name]))
                setattr(layer, f"{name}_bias", floats(f"{prefix}{name}_bias"))
            for name in ("attention_out_norm", "ffn_out_norm"):
                setattr(layer, name, (floats(prefix + name), floats(f"{prefix}{name}_bias")))
        for plan, following in pairwise(plans):
            plan.matrix.next = following.matrix
        plans.append(plan_for(formats, model, "embedding", tensors["embedding"]))
        self._owned.append(pack(runtimes, plans, checkpoint.while_loading))

    def compute(self, texts: PackedTexts, first_only: bool) -> Floats:
        n_texts, n_tokens = len(texts.starts) - 1, len(texts.tokens)
        out = np.empty((n_texts if first_only else n_tokens) * self.config.dim, np.float32)
        fields = (*(ffi.from_buffer("int32_t[]", ids) for ids in texts), n_texts)
        arguments = self._model, [fields], first_only, ffi.from_buffer("float[]", out)
        if not self._runtimes.call(lib.encode, *arguments):
            raise BackendError(
                f"Memory or threads ran out on {n_tokens:,} tokens. Encode fewer at a time."
            )
        return out

    def release(self) -> None:
        del self._runtimes, self._model, self._owned
