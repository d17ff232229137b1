"""A Hugging Face config.json as a Config. Defaults are those of transformers' LlamaConfig."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.checkpoint import LIMITS, Config
from harness.errors import CheckpointError
from harness.files.reading import read_json
from harness.formats.architectures import ARCHITECTURES, architecture_for, by_model_type
from harness.rope import LinearScaling, Llama3Scaling, RopeScaling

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
    "hidden_act": "silu",
}
_ORIGINAL = "original_max_position_embeddings"
VERSION_KEY, VERSION = "llama_harness_format", 1  # in the folders that we write
OTHER_RUNNER = "Choose a plain Llama model, or run this one with transformers or llama.cpp."


def read_config(path: Path) -> Config:
    settings = DEFAULTS | _without_nulls(read_json(path, CheckpointError))
    try:
        if settings.get(VERSION_KEY, VERSION) != VERSION:
            raise CheckpointError(
                f"its format is version {settings[VERSION_KEY]}, and only {VERSION} can be read. "
                "Upgrade llama-harness."
            )
        _refuse_other_models(settings)
        settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
        if not isinstance(settings["tie_word_embeddings"], bool):
            raise CheckpointError("tie_word_embeddings must be true or false.")
        for key in (KEYS[field] for field in LIMITS):
            if type(settings[key]) is not int:
                raise CheckpointError(
                    f"{key} is {settings[key]!r:.40}, but must be a whole number, with no quotes "
                    "or decimal point."
                )
        _positive(settings, "rms_norm_eps")
        rope_base, rope_scaling = _rope(settings)
        fields = {field: settings[key] for field, key in KEYS.items()}
        return Config(**fields, rope_base=rope_base, rope_scaling=rope_scaling)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}. Add it, or download it again.") from error
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from error


def config_settings(config: Config, dtype: str) -> dict[str, Any]:
    """The contents of config.json, in transformers 4's spelling, which 5 also reads."""
    architecture = architecture_for(config)
    scaling: dict[str, Any] | None
    match config.rope_scaling:
        case None:
            scaling = None
        case LinearScaling(factor):
            scaling = {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, low, high, context):
            scaling = {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": context,
            }
        case _:
            raise CheckpointError(
                "config.json holds only linear and llama3 RoPE scaling. "
                "Keep this model in its own format."
            )
    return {
        VERSION_KEY: VERSION,
        "architectures": [architecture.classes[0]],
        "model_type": architecture.model_type,
        "hidden_act": "silu",
        "torch_dtype": dtype,
        **{key: getattr(config, field) for field, key in KEYS.items()},
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
    }


def _refuse_other_models(settings: dict[str, Any]) -> None:
    architecture, classes = by_model_type(settings["model_type"]), settings.get("architectures")
    if architecture is None:
        known = ", ".join(row.model_type for row in ARCHITECTURES)
        found = f"the architecture is {settings['model_type']}, and only {known} can be run"
    elif classes and classes not in [[name] for name in architecture.classes]:
        found = f"the architecture is {classes}, and only {architecture.classes[0]} can be run"
    elif settings["hidden_act"] not in ("silu", "swish"):
        found = f"the activation is {settings['hidden_act']}, and only silu can be run"
    elif biases := [key for key in ("attention_bias", "mlp_bias") if settings.get(key)]:
        found = f"{biases[0]} is set, and layers with biases cannot be run"
    elif quantisation := settings.get("quantization_config") or settings.get("quantization"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise CheckpointError(
            f"the weights are quantised ({method or 'method not named'}), which cannot be read. "
            "Use the float32, float16 or bfloat16 model that they were made from."
        )
    else:
        return
    raise CheckpointError(f"{found}. {OTHER_RUNNER}")


def _rope(settings: dict[str, Any]) -> tuple[float, RopeScaling | None]:
    """The base and the scaling. transformers 5 keeps both in rope_parameters."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise CheckpointError(f"the RoPE parameters are {given!r}, but must be a JSON object.")
    rope = {_ORIGINAL: settings["max_position_embeddings"]}
    rope |= settings | _without_nulls(given)
    rope |= {key: settings[key] for key in [_ORIGINAL] if key in settings}  # as in transformers
    if rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(f"a partial_rotary_factor cannot be run. {OTHER_RUNNER}")
    base = _positive(rope, "rope_theta")
    match given.get("rope_type") or given.get("type") or "default":
        case "default":
            return base, None
        case "linear":
            return base, LinearScaling(_positive(rope, "factor"))
        case "llama3":
            low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
            if low > high:
                raise CheckpointError("low_freq_factor must not exceed high_freq_factor.")
            context = int(_positive(rope, _ORIGINAL))
            return base, Llama3Scaling(_positive(rope, "factor"), low, high, context)
        case other:
            raise CheckpointError(
                f"the RoPE type is {other}, and only default, linear and llama3 can be run. "
                + OTHER_RUNNER
            )


def _positive(settings: dict[str, Any], key: str) -> float:
    return float(positive(settings, key))


def positive(settings: dict[str, Any], key: str) -> Any:
    """A setting that float32 holds with room to spare."""
    value = settings[key]
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be a positive number.")
    return value


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
