"""A Hugging Face config.json as a Config. Defaults are those of transformers."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from harness.checkpoint import LIMITS, Config
from harness.errors import CheckpointError
from harness.files.reading import read_json
from harness.formats.architectures import (
    ARCHITECTURES,
    Architecture,
    architecture_for,
    by_model_type,
)
from harness.formats.huggingface_layers import layer_settings, read_layers
from harness.formats.values import OTHER_RUNNER, positive, without_nulls

# Config's field: its key in config.json.
KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "seq_len": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
}
DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "head_dim": 0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
# Settings that change the arithmetic in ways that we lack, unless they are null, false or zero.
UNIMPLEMENTED = (
    *("attention_bias", "mlp_bias", "attn_logit_softcapping", "final_logit_softcapping"),
    *("use_bidirectional_attention", "dual_chunk_attention_config", "use_mrope"),
)
SILU, GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")
INVERSE_SQUARE = "query_pre_attn_scalar"  # of the scale that it stands for
VERSION_KEY, VERSION = "llama_harness_format", 1  # in the folders that we write


def read_config(path: Path) -> Config:
    given = read_json(path, CheckpointError)
    try:
        return parsed(given)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}. Add it, or download it again.") from error
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from error


def family_of(config: Config) -> Architecture:
    """The one that a folder of this model names."""
    layer_settings(config, ARCHITECTURES[0])  # says why, if none could hold its RoPE
    return architecture_for(config, lambda family: parsed(_settings(config, family)))


def config_settings(config: Config, dtype: str) -> dict[str, Any]:
    """The contents of config.json, in transformers 4's spelling, which 5 also reads."""
    return _settings(config, family_of(config)) | {"torch_dtype": dtype}


def _settings(config: Config, family: Architecture) -> dict[str, Any]:
    values = vars(config) | {"attention_scale": config.score_scale}
    scales = {key: values[field] for field, key in family.scale_keys.items()}
    if INVERSE_SQUARE in scales:
        scales[INVERSE_SQUARE] = round(config.score_scale**-2)
    return {
        VERSION_KEY: VERSION,
        "architectures": [family.classes[0]],
        "model_type": family.model_type,
        family.activation_key: (GELU if config.gelu else SILU)[0],
        **{key: getattr(config, field) for field, key in KEYS.items()},
        **layer_settings(config, family),
        **scales,
        "pad_token_id": None,  # a family's default may lie outside a small vocabulary
    }


def parsed(given: dict[str, Any]) -> Config:
    if given.get(VERSION_KEY) not in (None, VERSION):
        raise CheckpointError(
            f"its format is version {given[VERSION_KEY]}, and only {VERSION} can be read. "
            "Upgrade llama-harness."
        )
    family = _family(without_nulls(given))
    settings = DEFAULTS | without_nulls({**family.defaults, **given})  # a null undoes a default
    settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    if not isinstance(settings["tie_word_embeddings"], bool):
        raise CheckpointError("tie_word_embeddings must be true or false.")
    for key in (KEYS[field] for field in LIMITS):
        if type(settings[key]) is not int:
            raise CheckpointError(
                f"{key} is {settings[key]!r:.40}, but must be a whole number, with no quotes "
                "or decimal point."
            )
    positive(settings, "rms_norm_eps")
    fields: dict[str, Any] = {field: settings[key] for field, key in KEYS.items()}
    Config(**fields)  # bounds the layers before they are listed
    if family.scales_embedding:
        fields["embedding_scale"] = math.sqrt(fields["dim"])
    for field, key in family.scale_keys.items():
        if key in settings:
            value = float(positive(settings, key))
            fields[field] = value**-0.5 if key == INVERSE_SQUARE else value
    fields |= family.switches | read_layers(settings, family)
    return Config(**fields, family=family.model_type)


def _family(settings: dict[str, Any]) -> Architecture:
    family, classes = by_model_type(settings["model_type"]), settings.get("architectures")
    if family is None:
        known = ", ".join(row.model_type for row in ARCHITECTURES)
        raise CheckpointError(
            f"the architecture is {settings['model_type']}, and only {known} can be run. "
            + OTHER_RUNNER
        )
    activations = GELU if "gelu" in family.features else SILU
    unread = ["attention_bias"] if "qkv_bias" in family.features else []  # it has them anyway
    if classes and classes not in [[name] for name in family.classes]:
        found = f"the architecture is {classes}, and only {family.classes[0]} can be run"
    elif (activation := settings.get(family.activation_key, activations[0])) not in activations:
        found = f"the activation is {activation}, and only {activations[0]} can be run"
    elif keys := [key for key in UNIMPLEMENTED if settings.get(key) and key not in unread]:
        found = f"{keys[0]} is set, which cannot be run"
    elif settings.get("is_causal") is False:
        found = "is_causal is false, which cannot be run"
    elif quantisation := settings.get("quantization_config") or settings.get("quantization"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise CheckpointError(
            f"the weights are quantised ({method or 'method not named'}), which cannot be read. "
            "Use the float32, float16 or bfloat16 model that they were made from."
        )
    else:
        return family
    raise CheckpointError(f"{found}. {OTHER_RUNNER}")
