"""How Hugging Face's config.json and GGUF describe a BERT encoder, and name its tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from harness.checkpoint import Config, EncoderSpec
from harness.errors import CheckpointError
from harness.formats.embedding_spec import GGUF_RANK
from harness.formats.settings import (
    OTHER_RUNNER,
    Settings,
    drop_nulls,
    get_int,
    get_positive,
    refusal,
)

NAME = "bert"  # the model_type in config.json, and the architecture in GGUF

# Our name for a tensor: its module in transformers, and its name in GGUF.
_NAMES = {
    "embedding": ("embeddings.word_embeddings", "token_embd"),
    "position_embedding": ("embeddings.position_embeddings", "position_embd"),
    "token_type_embedding": ("embeddings.token_type_embeddings", "token_types"),
    "embedding_norm": ("embeddings.LayerNorm", "token_embd_norm"),
    "wq": ("attention.self.query", "attn_q"),
    "wk": ("attention.self.key", "attn_k"),
    "wv": ("attention.self.value", "attn_v"),
    "wo": ("attention.output.dense", "attn_output"),
    "attention_out_norm": ("attention.output.LayerNorm", "attn_output_norm"),
    "up": ("intermediate.dense", "ffn_up"),
    "down": ("output.dense", "ffn_down"),
    "ffn_out_norm": ("output.LayerNorm", "layer_output_norm"),
    "pooler": ("pooler.dense", "cls"),
    "score": ("classifier", "cls.output"),
}
# Config's field: its key in config.json, transformers' default, and its key in GGUF.
_SIZES = {
    "dim": ("hidden_size", 768, "embedding_length"),
    "hidden_dim": ("intermediate_size", 3072, "feed_forward_length"),
    "n_layers": ("num_hidden_layers", 12, "block_count"),
    "n_heads": ("num_attention_heads", 12, "attention.head_count"),
    "seq_len": ("max_position_embeddings", 512, "context_length"),
}
# These settings of config.json can be run only with these values, which are their defaults.
_FIXED = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "auto_map": None,  # The model is defined by code of its own.
    "quantization_config": None,
}
_FIXED_IN_GGUF: dict[str, tuple[Any, ...]] = {
    "attention.causal": (False,),
    "hidden_activation": ("gelu",),
    "classifier.pooling_type": (2,),  # the first token
}
_GGUF_EPS = "attention.layer_norm_epsilon"
_RERANKER = "BertForSequenceClassification"
_CLASSES = ("BertModel", "BertForMaskedLM", "BertForPreTraining", _RERANKER)

BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
# An embedding model may ship these heads, and never uses them.
HEADS = ("pooler.", "cls.", "classifier.")


def parse_config(given: Settings) -> Config:
    settings: dict[str, Any] = {key: default for key, default, _ in _SIZES.values()} | _FIXED
    settings |= {"vocab_size": 30522, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
    settings |= drop_nulls(given)
    classes = settings.get("architectures") or [_CLASSES[0]]
    if classes not in [[name] for name in _CLASSES]:
        raise CheckpointError(
            f"the architecture is {classes!s:.80}, and of BERT's only embedding models and "
            f"rerankers can be run. {OTHER_RUNNER}"
        )
    for key, value in _FIXED.items():
        if settings[key] != value:
            raise refusal(f"{key} is {settings[key]!s:.80}")
    labels = settings.get("id2label")
    n_labels = len(labels) if isinstance(labels, dict) else settings.get("num_labels", 2)
    return _config(
        {field: get_int(settings, key) for field, (key, _, _) in _SIZES.items()},
        get_int(settings, "vocab_size"),
        get_positive(settings, "layer_norm_eps"),
        EncoderSpec(get_int(settings, "type_vocab_size"), n_labels if _RERANKER in classes else 0),
    )


def parse_gguf(settings: Settings, shapes: Mapping[str, tuple[int, ...]]) -> Config:
    """``settings`` is the metadata, without the architecture's prefix on its keys."""

    def rows(name: str) -> int:
        """llama-quantize writes a matrix of one row as a vector."""
        shape = shapes.get(gguf_name(name))
        return math.prod(shape[:-1]) if shape else 0

    for key, values in _FIXED_IN_GGUF.items():
        if settings.get(key, values[0]) not in values:
            raise refusal(f"{NAME}.{key} is {settings[key]!s:.40}")
    is_reranker = rows("score") or settings.get("pooling_type") == GGUF_RANK
    if is_reranker and not (rows("pooler") and rows("score")):
        raise CheckpointError(
            f"it lacks {gguf_name('pooler' if rows('score') else 'score')}, a part of a reranker's "
            "head that llama.cpp's converter leaves out, so its scores would not be the model's. "
            "Use the model's Hugging Face folder."
        )
    return _config(
        {field: get_int(settings, key) for field, (_, _, key) in _SIZES.items()},
        rows("embedding"),
        get_positive({_GGUF_EPS: None, **settings}, _GGUF_EPS),
        EncoderSpec(rows("token_type_embedding"), rows("score")),
    )


def stored_name(name: str) -> str:
    """Return transformers' name for one of our tensors, as ``current_name`` spells it."""
    return _spelt(name, "encoder.layer", 0)


def current_name(stored: str) -> str:
    """Drop a classifier's prefix, and rename the gamma and beta of old checkpoints."""
    return stored.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def gguf_name(name: str) -> str:
    return _spelt(name, "blk", 1)


def _spelt(name: str, layers: str, column: int) -> str:
    layer, dot, kind = name.removesuffix("_bias").rpartition(".")
    ending = "bias" if name.endswith("_bias") else "weight"
    return f"{layer.replace('layers', layers)}{dot}{_NAMES[kind][column]}.{ending}"


def _config(sizes: dict[str, Any], vocab_size: int, eps: float, encoder: EncoderSpec) -> Config:
    if encoder.n_scores not in (0, 1):
        raise CheckpointError(
            f"it is a classifier of {encoder.n_scores!s:.20} labels, and only a reranker, which "
            f"gives one score, can be run. {OTHER_RUNNER}"
        )
    sizes |= {"n_kv_heads": sizes["n_heads"], "vocab_size": vocab_size}
    return Config(**sizes, norm_eps=eps, encoder=encoder, family=NAME)
