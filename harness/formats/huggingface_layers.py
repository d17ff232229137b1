"""What config.json says of attention in each layer: its window, and its RoPE."""

from __future__ import annotations

from typing import Any

from harness.checkpoint import Config, LayerSpec
from harness.errors import CheckpointError
from harness.formats.architectures import Architecture
from harness.formats.values import OTHER_RUNNER, listed, positive, whole, without_nulls
from harness.rope import LinearScaling, Llama3Scaling, RopeScaling

FULL, SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"


def read_layers(settings: dict[str, Any], family: Architecture) -> dict[str, Any]:
    """Config's fields for RoPE, and its layer_pattern."""
    count, turns = settings["num_hidden_layers"], [1] * settings["num_hidden_layers"]
    if family.rope_interval:
        interval = whole({"no_rope_layer_interval": 4} | settings, "no_rope_layer_interval")
        settings.setdefault("no_rope_layers", [int((n + 1) % interval > 0) for n in range(count)])
        turns = listed(settings, "no_rope_layers", count, (0, 1))
    for key in family.defaults.keys() & {"max_window_layers", "sliding_window_pattern"}:
        whole(settings, key, lowest=int(key == "sliding_window_pattern"))
    if "layer_types" in settings and "window" in family.features:
        windowed = [it == SLIDING for it in listed(settings, "layer_types", count, (FULL, SLIDING))]
    else:
        windowed = [
            "sliding_window" in settings and family.is_windowed(settings, n) for n in range(count)
        ]
    window = whole(settings, "sliding_window") if any(windowed) else None
    pattern = [
        LayerSpec(window if has else None, int(has and family.local_rope) if turned else None)
        for has, turned in zip(windowed, turns, strict=True)
    ]

    given = settings.get("rope_scaling") or settings.get("rope_parameters")
    fields: dict[str, Any] = {"layer_pattern": tuple(pattern)}
    if family.local_rope:  # transformers 5 has parameters for each kind of layer
        kinds = _object(settings.get("rope_parameters"))
        given = _object(kinds.get(FULL)) | _object(settings.get("rope_scaling"))
        usual = settings | {"rope_theta": settings.get("rope_local_base_freq", 10000.0)}
        base, scaling = _rope(usual, _object(kinds.get(SLIDING)))
        if scaling:
            raise CheckpointError(f"RoPE scaling in windowed layers cannot be run. {OTHER_RUNNER}")
        fields["local_rope_base"] = base if any(windowed) else None
    fields["rope_base"], fields["rope_scaling"] = _rope(settings, _object(given))
    return fields


def layer_settings(config: Config, family: Architecture) -> dict[str, Any]:
    layers = [config.layer_spec(index) for index in range(config.n_layers)]
    settings = {"rope_theta": config.rope_base, "rope_scaling": _scaling(config.rope_scaling)}
    if family.rope_interval:
        settings["no_rope_layers"] = [int(layer.rope is not None) for layer in layers]
    if family.local_rope:
        settings["rope_local_base_freq"] = config.local_rope_base or 10000.0
        settings["sliding_window_pattern"] = len(config.layer_pattern)
    if "window" in family.features:
        window = max(layer.window or 0 for layer in layers)
        settings["sliding_window"] = window or (config.seq_len if family.local_rope else None)
        if family.lists_layers:
            settings["use_sliding_window"] = bool(window)
            settings["layer_types"] = [SLIDING if layer.window else FULL for layer in layers]
    return settings


def _object(given: object) -> dict[str, Any]:
    if given and not isinstance(given, dict):
        raise CheckpointError(f"the RoPE parameters are {given!r:.80}, but must be a JSON object.")
    return without_nulls(given) if isinstance(given, dict) else {}


def _rope(settings: dict[str, Any], given: dict[str, Any]) -> tuple[float, RopeScaling | None]:
    """The base and the scaling. transformers 5 keeps both in rope_parameters."""
    rope = {_ORIGINAL: settings["max_position_embeddings"]} | settings | given
    rope |= {key: settings[key] for key in [_ORIGINAL] if key in settings}  # as in transformers
    if rope.get("partial_rotary_factor", 1) != 1:
        raise CheckpointError(f"a partial_rotary_factor cannot be run. {OTHER_RUNNER}")

    def number(key: str) -> float:
        return float(positive(rope, key))

    match given.get("rope_type") or given.get("type") or "default":
        case "default":
            return number("rope_theta"), None
        case "linear":
            return number("rope_theta"), LinearScaling(number("factor"))
        case "llama3":
            low, high = number("low_freq_factor"), number("high_freq_factor")
            if low > high:
                raise CheckpointError("low_freq_factor must not exceed high_freq_factor.")
            context = int(number(_ORIGINAL))
            return number("rope_theta"), Llama3Scaling(number("factor"), low, high, context)
        case other:
            raise CheckpointError(
                f"the RoPE type is {other}, and only default, linear and llama3 can be run. "
                + OTHER_RUNNER
            )


def _scaling(scaling: RopeScaling | None) -> Any:
    match scaling:
        case None:
            return None
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3Scaling(factor, low, high, context):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                _ORIGINAL: context,
            }
    raise CheckpointError(
        "config.json holds only linear and llama3 RoPE scaling. Keep this model in its own format."
    )
