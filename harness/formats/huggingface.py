"""Reading and writing Hugging Face folders: config.json and safetensors weights.

A setting that config.json leaves out has transformers' default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.checkpoint import LIMITS, Checkpoint, Config, DType, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import write_file
from harness.files.reading import read_json
from harness.formats import bert
from harness.formats.architectures import (
    BY_MODEL_TYPE,
    BY_MULTIMODAL_TYPE,
    Architecture,
    architecture_for,
    naming_family,
)
from harness.formats.embedding_spec import has_pooling
from harness.formats.layouts import HuggingFaceLayout, as_matrix
from harness.formats.safetensors import read_tensors, write_tensors
from harness.formats.settings import (
    FULL,
    OTHER_RUNNER,
    SLIDING,
    drop_nulls,
    get_int,
    get_per_layer,
    get_positive,
    layer_types_of,
)
from harness.formats.tokenizer_export import require_rows
from harness.formats.transforms import cast, same_values
from harness.formats.weights_file import PICKLE_REMEDY, is_pickle_name
from harness.rope import LinearScaling, Llama3Scaling, ProportionalScaling, RopeScaling
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.config import GENERATION_CONFIG, as_json
from harness.tokenizer.saving import save_tokenizer, special_ids

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
BASE_RECORD = "base_model.json"  # beside an adapter that we trained

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"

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
# These settings are not implemented, so they must be null, false or zero.
UNIMPLEMENTED = (
    *("attention_bias", "mlp_bias", "attn_logit_softcapping", "final_logit_softcapping"),
    *("use_bidirectional_attention", "dual_chunk_attention_config", "use_mrope"),
)
SILU, GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")
INVERSE_SQUARE = "query_pre_attn_scalar"  # It holds the attention scale to the power of -2.
VERSION_KEY, VERSION = "llama_harness_format", 1  # in the folders that we write


def read(folder: Path, chosen: Path | None = None) -> Checkpoint:
    """Read a folder. ``chosen`` is the safetensors file in it that the user named, if any."""
    names = {path.name for path in folder.iterdir()}
    if ADAPTER_CONFIG in names and not holds_model(names) and chosen is None:
        raise CheckpointError(f"{folder} holds only an adapter. Merge it with `harness convert`.")
    if CONFIG not in names:
        raise CheckpointError(
            f"{folder} has no {CONFIG}, so it is not a Hugging Face model. Put the model's "
            f"{CONFIG} there or, for a llama2.c checkpoint, name the file itself."
        )
    config = read_config(folder / CONFIG)
    stored: dict[str, Tensor] = {}
    for path in _weight_files(folder, names, chosen):
        stored |= read_tensors(path, bert.BUFFERS, as_matrix)
    if config.encoder:
        stored = {bert.current_name(name): tensor for name, tensor in stored.items()}
        return _checkpoint(folder, config, stored, lambda name: name.startswith(bert.HEADS))

    if not any(name.startswith("model.") for name in stored):  # It was saved from the bare model.
        stored = {n if n.startswith("lm_head") else f"model.{n}": it for n, it in stored.items()}
    family = naming_family(config)
    stored = {family.current_name(name): tensor for name, tensor in stored.items()}
    embedding, classifier = stored_name("embedding", config), stored_name("classifier", config)
    if config.tied and classifier in stored:
        if embedding not in stored:  # Of two tied tensors, either may be the one that was saved.
            stored[embedding] = stored.pop(classifier)
        elif same_values(stored[embedding], stored[classifier]):
            del stored[classifier]
        else:  # As in transformers, a classifier that differs outranks the flag.
            config = replace(config, tied=False)

    def is_ignored(name: str) -> bool:
        # Older checkpoints also hold RoPE's frequencies, which follow from the configuration.
        return name.endswith("rotary_emb.inv_freq") or family.is_unused(name)

    return _checkpoint(folder, config, stored, is_ignored)


def _checkpoint(
    folder: Path, config: Config, stored: dict[str, Tensor], is_ignored: Callable[[str], bool]
) -> Checkpoint:
    """Take the model's tensors from those stored, and refuse any other that is not ignored."""
    layout, tensors = HuggingFaceLayout(config, naming_family(config)), dict[str, Tensor]()
    for key, entry in layout.stored.items():
        tensor, shape = stored.pop(key, None), as_matrix(entry.shape)
        if tensor is None or tensor.shape != shape:
            raise CheckpointError(
                f"In {folder}, {key} is {tensor.shape if tensor else 'missing'}, "
                f"but {CONFIG} needs it to be {shape}. Check that the files belong together."
            )
        tensors |= layout.read(key, tensor)
    if unused := [name for name in stored if not is_ignored(name)]:
        raise CheckpointError(
            f"{folder} holds {unused[0]}, which is no part of the model that its {CONFIG} "
            f"describes. {OTHER_RUNNER}"
        )
    return Checkpoint(config, {name: tensors[name] for name in config.tensor_specs()})


def write_model(
    folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None, vectors: DType | None = None
) -> None:
    """Write into an existing empty folder. 16-bit weights stay so, and the rest are float32.

    Norm weights and biases are rounded to the type ``vectors``, if it is given.
    """
    config = checkpoint.config
    layout = HuggingFaceLayout(config, family_of(config))  # This may raise, so it comes first.
    if tokenizer is not None:
        require_rows(tokenizer, config.vocab_size)
    tensors, dtypes = {}, set[DType]()
    for key, entry in layout.stored.items():
        tensor, [spec, *_] = layout.write(key, checkpoint.tensors), entry.parts.values()
        if tensor.dtype == "int8":
            tensor = cast(tensor, "float32")
        if spec.is_vector and vectors:
            tensor = cast(tensor, vectors)
        if spec.is_quantisable:
            dtypes.add(tensor.dtype)
        tensors[key] = tensor
    write_tensors(folder / WEIGHTS, tensors, {key: it.shape for key, it in layout.stored.items()})

    if tokenizer is None:
        write_file(folder / GENERATION_CONFIG, as_json({}))
    else:
        save_tokenizer(folder, tokenizer)
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    write_file(folder / CONFIG, as_json(config_settings(config, dtype) | special_ids(tokenizer)))


def folder_of(path: Path) -> Path | None:
    """Return the Hugging Face folder that a path names, or that holds the model file it names."""
    if path.is_dir():
        return path
    if path.name in (CONFIG, INDEX) or path.suffix == ".safetensors":
        return path.parent
    return None


def holds_model(names: Collection[str]) -> bool:
    """True if a folder with these files holds a whole model, and not only an adapter."""
    return CONFIG in names and (WEIGHTS in names or INDEX in names)


def is_model(folder: Path) -> bool:
    return holds_model([name for name in (CONFIG, WEIGHTS, INDEX) if (folder / name).exists()])


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def weights_entry(names: Collection[str], where: object) -> str:
    """Return the name of the file that holds the weights, or of the index of their shards."""
    for name in (WEIGHTS, INDEX):
        if name in names:
            return name
    if pickles := sorted(filter(is_pickle_name, names)):
        raise CheckpointError(f"{where} has only pickled weights ({pickles[0]}). {PICKLE_REMEDY}")
    raise CheckpointError(
        f"{where} has neither {WEIGHTS} nor {INDEX}. Get the model's safetensors weights."
    )


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index, CheckpointError).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map; download it again.")
    for name in weight_map.values():
        plain = isinstance(name, str) and name.isprintable() and not {"/", "\\"} & set(name)
        if not plain or not name.endswith(".safetensors"):
            raise CheckpointError(
                f"{index} names the shard {name!r:.80}, but shards must be .safetensors files in "
                "the same folder. Correct the index, or download it again."
            )
    return sorted(set(weight_map.values()))


def stored_name(name: str, config: Config) -> str:
    """Return transformers' name for one of our tensors."""
    return HuggingFaceLayout(config, naming_family(config)).key(name)


def _weight_files(folder: Path, names: set[str], chosen: Path | None) -> list[Path]:
    if chosen is None and weights_entry(names, folder) == WEIGHTS:
        return [folder / WEIGHTS]
    shards = [folder / name for name in shard_names(folder / INDEX)] if INDEX in names else []
    if chosen is not None and chosen not in shards:
        return [chosen]
    for shard in shards:
        if shard.name not in names:
            raise CheckpointError(f"{shard} is missing, though {INDEX} lists it. Download it.")
    return shards


def read_config(path: Path) -> Config:
    given = read_json(path, CheckpointError)
    if has_pooling(path.parent):  # Only the last layer is used, so the model may have no head.
        given |= {"architectures": None, "tie_word_embeddings": True}
    try:
        return parse_config(given)
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error}. Add it, or download it again.") from error
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from error


def parse_config(given: dict[str, Any]) -> Config:
    if given.get(VERSION_KEY) not in (None, VERSION):
        raise CheckpointError(
            f"its format is version {given[VERSION_KEY]}, and only {VERSION} can be read. "
            "Upgrade llama-harness."
        )
    if given.get("model_type") == bert.NAME:
        return bert.parse_config(given)
    given = _text_config(given)
    family = _family(drop_nulls(given))
    settings = DEFAULTS | drop_nulls({**family.defaults, **given})  # Null unsets a default.
    settings |= family.dialect.normalise_hf(settings)
    settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    if not isinstance(settings["tie_word_embeddings"], bool):
        raise CheckpointError("tie_word_embeddings must be true or false.")
    for key in (KEYS[field] for field in LIMITS):
        if type(settings[key]) is not int:
            raise CheckpointError(
                f"{key} is {settings[key]!r:.40}, but must be a whole number, with no quotes "
                "or decimal point."
            )
    get_positive(settings, "rms_norm_eps")
    fields: dict[str, Any] = {field: settings[key] for field, key in KEYS.items()}
    Config(**fields)  # This checks the number of layers before a list of that length is made.
    if family.scales_embedding:
        fields["embedding_scale"] = math.sqrt(fields["dim"])
    for field, key in family.scale_keys.items():
        if key in settings:
            value = float(get_positive(settings, key))
            fields[field] = value**-0.5 if key == INVERSE_SQUARE else value
    fields |= family.switches | _read_layers(settings, family) | family.dialect.read_hf(settings)
    return Config(**fields, family=family.model_type)


def _text_config(given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a multimodal model's text decoder, or else those given."""
    family = BY_MULTIMODAL_TYPE.get(str(given.get("model_type")))
    if family is None:
        return given
    text = given["text_config"]
    if not isinstance(text, dict):
        raise CheckpointError(f"text_config is {text!r:.40}, but must be a JSON object.")
    outer = {
        key: given.get(key) for key in ("architectures", "quantization_config", "quantization")
    }
    if given.get(KEYS["tied"]):  # A stored classifier that differs still outranks this.
        outer[KEYS["tied"]] = True
    return {"model_type": family.model_type} | text | outer


def _family(settings: dict[str, Any]) -> Architecture:
    family, classes = BY_MODEL_TYPE.get(str(settings["model_type"])), settings.get("architectures")
    if family is None:
        known = ", ".join([*BY_MODEL_TYPE, bert.NAME])
        raise CheckpointError(
            f"the architecture is {settings['model_type']}, and only {known} can be run. "
            + OTHER_RUNNER
        )
    activations = GELU if "gelu" in family.features else SILU
    unread = ["attention_bias"] if "qkv_bias" in family.features else []  # it has them anyway
    refused = [*family.dialect.refused_keys]
    refused += [key for key in UNIMPLEMENTED if key not in (*unread, *family.dialect.own_keys)]
    known_classes = [*family.classes, *(family.multimodal or ())[1:]]
    activation = settings.get(family.activation_key, activations[0])
    if classes and classes not in [[name] for name in known_classes]:
        found = f"the architecture is {classes}, and only {family.classes[0]} can be run"
    elif activation not in activations:
        found = f"the activation is {activation}, and only {activations[0]} can be run"
    elif keys := [key for key in refused if settings.get(key)]:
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


def _read_layers(settings: dict[str, Any], family: Architecture) -> dict[str, Any]:
    """Return Config's RoPE fields and its layer_pattern."""
    count, has_rope = settings["num_hidden_layers"], [1] * settings["num_hidden_layers"]
    if family.rope_interval:
        interval = get_int({"no_rope_layer_interval": 4} | settings, "no_rope_layer_interval")
        settings.setdefault("no_rope_layers", [int((n + 1) % interval > 0) for n in range(count)])
        has_rope = get_per_layer(settings, "no_rope_layers", count, (0, 1))
    for key in family.defaults.keys() & {"max_window_layers", "sliding_window_pattern"}:
        get_int(settings, key, lowest=int(key == "sliding_window_pattern"))
    if "layer_types" in settings and "window" in family.features:
        types = (FULL, SLIDING, "conv") if "conv" in family.features else (FULL, SLIDING)
        windowed = [it == SLIDING for it in get_per_layer(settings, "layer_types", count, types)]
    else:
        windowed = [
            "sliding_window" in settings and family.is_windowed(settings, n) for n in range(count)
        ]
    window = get_int(settings, "sliding_window") if any(windowed) else None

    given = settings.get("rope_scaling") or settings.get("rope_parameters")
    fields: dict[str, Any] = {"layer_pattern": family.layer_pattern(window, windowed, has_rope)}
    if family.local_rope:  # transformers 5 has parameters for each kind of layer
        kinds = _object(settings.get("rope_parameters", family.defaults.get("rope_parameters")))
        if family.has_rope_by_type and not kinds.keys() >= {
            SLIDING if it else FULL for it in windowed
        }:
            raise CheckpointError("rope_parameters must have an entry for each of the layer_types.")
        given = _object(kinds.get(FULL)) | _object(settings.get("rope_scaling"))
        local = settings | {"rope_theta": settings.get("rope_local_base_freq", 10000.0)}
        given_local = _object(kinds.get(SLIDING))
        if family.has_rope_by_type:
            given, given_local = _whole_head_if_default(given), _whole_head_if_default(given_local)
        base, scaling = _rope(local, given_local)
        if scaling:
            raise CheckpointError(f"RoPE scaling in windowed layers cannot be run. {OTHER_RUNNER}")
        fields["local_rope_base"] = base if any(windowed) else None
    given = _object(given)
    if _PARTIAL in family.defaults:  # RoPE covers only the start of each head.
        fraction = get_positive({_PARTIAL: 1, **settings, **given}, _PARTIAL)
        fields["rope_dim"] = int(get_int(settings, "head_dim") * fraction)
        given |= {_PARTIAL: 1}
    fields["rope_base"], fields["rope_scaling"] = _rope(settings, given)
    if "rope_dim" in fields and isinstance(fields["rope_scaling"], ProportionalScaling):
        raise CheckpointError(f"proportional RoPE cannot be run in this family. {OTHER_RUNNER}")
    return fields


def _rope_type(given: dict[str, Any]) -> Any:
    return given.get("rope_type") or given.get("type") or "default"


def _whole_head_if_default(given: dict[str, Any]) -> dict[str, Any]:
    """In transformers' Gemma 4 and LFM3, the default RoPE ignores any partial_rotary_factor."""
    return given | {_PARTIAL: 1} if _rope_type(given) == "default" else given


def _rope(settings: dict[str, Any], given: dict[str, Any]) -> tuple[float, RopeScaling | None]:
    """Return RoPE's base and scaling. transformers 5 keeps both in rope_parameters."""
    values = {_ORIGINAL: settings["max_position_embeddings"]} | settings | given
    values |= {key: settings[key] for key in [_ORIGINAL] if key in settings}  # as in transformers
    kind = _rope_type(given)
    if values.setdefault(_PARTIAL, 1) != 1 and kind != "proportional":
        raise CheckpointError(f"a partial_rotary_factor cannot be run. {OTHER_RUNNER}")

    def number(key: str) -> float:
        return float(get_positive(values, key))

    match kind:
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
        case "proportional":
            if given.get("factor", 1) != 1 or number(_PARTIAL) > 1:
                raise CheckpointError(
                    f"proportional RoPE with a factor, or a {_PARTIAL} over 1, cannot be run. "
                    + OTHER_RUNNER
                )
            return number("rope_theta"), ProportionalScaling(number(_PARTIAL))
        case other:
            raise CheckpointError(
                f"the RoPE type is {other}, and only default, linear, llama3 and proportional can "
                f"be run. {OTHER_RUNNER}"
            )


def _object(given: object) -> dict[str, Any]:
    if given and not isinstance(given, dict):
        raise CheckpointError(f"the RoPE parameters are {given!r:.80}, but must be a JSON object.")
    return drop_nulls(given) if isinstance(given, dict) else {}


def config_settings(config: Config, dtype: str) -> dict[str, Any]:
    """Return the contents of config.json, in transformers 4's form, which 5 also reads."""
    return _settings(config, family_of(config)) | {"torch_dtype": dtype}


def family_of(config: Config) -> Architecture:
    """Return the family to write a model as, or raise if config.json cannot describe it."""
    _scaling(config.rope_scaling)  # If no family can hold the RoPE scaling, this says so.
    return architecture_for(config, lambda family: parse_config(_settings(config, family)))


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
        **_layer_settings(config, family),
        **scales,
        **family.dialect.write_hf(config),
        "pad_token_id": None,  # a family's default may lie outside a small vocabulary
    }


def _layer_settings(config: Config, family: Architecture) -> dict[str, Any]:
    layers = [config.layer_spec(index) for index in range(config.n_layers)]
    settings = {"rope_theta": config.rope_base, "rope_scaling": _scaling(config.rope_scaling)}
    if family.rope_interval:
        settings["no_rope_layers"] = [int(layer.rope is not None) for layer in layers]
    if family.has_rope_by_type:
        full = {"rope_type": "default", **(_scaling(config.rope_scaling) or {})}
        local = {"rope_type": "default", "rope_theta": config.local_rope_base or 10000.0}
        by_type = {FULL: full | {"rope_theta": config.rope_base}, SLIDING: local}
        settings = {"rope_parameters": by_type}
    elif family.local_rope:
        settings["rope_local_base_freq"] = config.local_rope_base or 10000.0
        settings["sliding_window_pattern"] = len(config.layer_pattern)
    if "window" in family.features:
        window = max(layer.window or 0 for layer in layers)
        settings["sliding_window"] = window or (config.seq_len if family.local_rope else None)
        if family.lists_layers:
            settings["use_sliding_window"] = bool(window)
            settings["layer_types"] = layer_types_of(config)
    return settings


def _scaling(scaling: RopeScaling | None) -> Any:
    match scaling:
        case None:
            return None
        case LinearScaling(factor):
            return {"rope_type": "linear", "factor": factor}
        case ProportionalScaling(fraction):
            return {"rope_type": "proportional", _PARTIAL: fraction}
        case Llama3Scaling(factor, low, high, context):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                _ORIGINAL: context,
            }
    raise CheckpointError(
        "config.json holds only linear and llama3 RoPE scaling, and proportional RoPE. "
        "Keep this model in its own format."
    )
