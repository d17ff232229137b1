"""Reading GGUF files, and translating between their metadata and a Config.

Metadata keys here lack the architecture's prefix, such as ``llama.``. gguf_writer.py is apart
because it needs the gguf library, which is slow to import.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.checkpoint import (
    Checkpoint,
    Config,
    DType,
    FileRows,
    Packed,
    RowReader,
    Tensor,
    not_finite,
)
from harness.errors import CheckpointError
from harness.files.gguf_header import Header, TensorInfo, read_header
from harness.formats import bert
from harness.formats.architectures import (
    ARCHITECTURES,
    BY_GGUF_NAME,
    BY_MODEL_TYPE,
    ROPE_FREQS,
    Architecture,
    architecture_for,
    is_same_model,
    naming_family,
)
from harness.formats.layouts import GgufLayout, as_matrix
from harness.formats.settings import (
    OTHER_RUNNER,
    Settings,
    get_int,
    get_per_layer,
    get_positive,
    refusal,
)
from harness.formats.weights_file import FETCH_AGAIN, STORED_TYPES, WeightsFile

EMBEDDING, CLASSIFIER = "token_embd.weight", "output.weight"
# Some converters fuse these tensors, whose rows then lie one after another.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
NO_ROTATION = np.float32(1e30)  # in ROPE_FREQS, the divisor of a pair that does not rotate

_FLOATS: dict[int, DType] = {0: "float32", 1: "float16", 30: "bfloat16"}  # by ggml's type number

KEYS = {  # to Config's fields
    "embedding_length": "dim",
    "feed_forward_length": "hidden_dim",
    "block_count": "n_layers",
    "attention.head_count": "n_heads",
    "attention.head_count_kv": "n_kv_heads",
    "vocab_size": "vocab_size",
    "context_length": "seq_len",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "rope.freq_base": "rope_base",
}
# Optional keys, which llama.cpp reads only in some families.
SCALE_KEYS = {
    "embedding_scale": "embedding_scale",
    "attention.scale": "attention_scale",
    "residual_scale": "residual_scale",
    "logit_scale": "logit_divisor",
}
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
ROPE_PATTERN, LOCAL_BASE = "attention.rope_pattern", "rope.freq_base_swa"

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # each with the values that have no effect
    "expert_count": (0,),
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.attn_factor": (1,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "deepstack_mapping": (),
}
_REASONS = {
    "expert_count": "it is a mixture of experts",
    "rope.scaling.type": "its RoPE scaling is not linear",
    "rope.scaling.attn_factor": "RoPE has an attention factor",
}


class BlockType(NamedTuple):
    """A quantised ggml type, which stores a fixed number of weights in each block."""

    name: str
    weights: int
    size: int  # bytes
    scales: slice  # where its scales are, when the block is viewed as float16


BLOCK_TYPES = {  # by ggml's numbers
    2: BlockType("Q4_0", 32, 18, slice(1)),
    3: BlockType("Q4_1", 32, 20, slice(2)),
    6: BlockType("Q5_0", 32, 22, slice(1)),
    7: BlockType("Q5_1", 32, 24, slice(2)),
    12: BlockType("Q4_K", 256, 144, slice(2)),
    13: BlockType("Q5_K", 256, 176, slice(2)),
    14: BlockType("Q6_K", 256, 210, slice(-1, None)),
    20: BlockType("IQ4_NL", 32, 18, slice(1)),
    23: BlockType("IQ4_XS", 256, 136, slice(1)),
}
Q8_0 = BlockType("Q8_0", 32, 34, slice(1))  # it is read as int8
GGML_TYPES = {kind.name: number for number, kind in {**BLOCK_TYPES, 8: Q8_0}.items()}


def read(file: WeightsFile) -> Checkpoint:
    header = read_header(file.path)
    try:
        family = _architecture(header.metadata)
        config = _config(header, family)
        layout = GgufLayout(config, family or naming_family(config))
        entries = _tensor_infos(header, layout)
        row_bytes = {name: _row_bytes(name, entry) for name, entry in entries.items()}
    except CheckpointError as error:
        raise CheckpointError(f"{file.path}: {error}") from error
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset < end:  # With overlaps, a small file could claim any amount of memory.
            raise CheckpointError(f"In {file.path}, {name} overlaps another tensor; {FETCH_AGAIN}.")
        end = entry.offset + math.prod(entry.shape[:-1]) * row_bytes[name]
    if file.size < end:
        raise file.wrong_size(end, "its header")

    tensors: dict[str, Tensor] = {}
    for key, stored in layout.stored.items():
        name = key if len(stored.parts) > 1 else next(iter(stored.parts))
        tensors |= layout.read(key, _tensor(file, name, entries[key], row_bytes[key]))
    if ROPE_FREQS in entries:
        divisors = _tensor(file, ROPE_FREQS, entries[ROPE_FREQS], row_bytes[ROPE_FREQS])
        config = replace(config, rope_scaling=_rope_scaling(file, divisors.float32(), config))
    return Checkpoint(config, {n: tensors[n] for n in config.tensor_specs()}, header.metadata)


def _rope_scaling(
    file: WeightsFile, divisors: NDArray[np.float32], config: Config
) -> rope.RopeScaling | None:
    """Return the scaling that ROPE_FREQS gives, together with any linear one."""
    n_rotated = int((divisors == 1).sum())
    if n_rotated and (divisors[n_rotated:] == NO_ROTATION).all():
        if n_rotated == len(divisors):
            return config.rope_scaling
        if config.rope_scaling is None:
            fraction = n_rotated / len(divisors)
            is_rounded_down = fraction * len(divisors) < n_rotated
            return rope.ProportionalScaling(fraction + 1e-9 if is_rounded_down else fraction)
    frequencies, values = unscaled_frequencies(config), divisors.astype(np.float64)
    if config.rope_scaling is not None:
        values *= config.rope_scaling.divisors(frequencies)
    if not 1e-30 < values.min() <= values.max() < 1e30:
        raise CheckpointError(
            f"In {file.path}, {ROPE_FREQS} is not positive, or is out of range; {FETCH_AGAIN}."
        )
    return rope.scaling_of(values.astype(np.float32), frequencies)


def unscaled_frequencies(config: Config) -> NDArray[np.float32]:
    """Return the RoPE frequencies that ROPE_FREQS divides."""
    return rope.frequencies(config.rope_dim or config.rope_head_dim(0), config.rope_base)


def block_tensor(name: str, shape: tuple[int, ...], number: int, read_bytes: RowReader) -> Tensor:
    """Return a lazy matrix of a quantised type. ``number`` is ggml's number for the type."""
    if number == GGML_TYPES[Q8_0.name]:
        return _int8_tensor(name, shape, read_bytes)

    def dequantise(start: int, stop: int) -> NDArray[Any]:
        import gguf

        with np.errstate(all="ignore"):  # Tensor reports what is not finite
            return gguf.dequantize(read_bytes(start, stop), gguf.GGMLQuantizationType(number))

    def read_blocks(start: int, stop: int) -> NDArray[Any]:
        rows, kind = read_bytes(start, stop), BLOCK_TYPES[number]
        scales = rows.view("<u2").reshape(-1, kind.size // 2)[:, kind.scales]
        if (scales & 0x7FFF).max() >= 0x7C00:  # float16's infinity, or a NaN
            raise not_finite(name)
        return rows

    checked = _in_place_of(read_bytes, read_blocks)
    packed = Packed(BLOCK_TYPES[number].name, checked) if number in BLOCK_TYPES else None
    return Tensor(name, shape, "float32", dequantise, packed=packed, is_dequantised=True)


def read_config(
    given: Settings, family: Architecture, vocab_size: int, tensors: Iterable[str]
) -> Config:
    """Build a Config from metadata, and from the names of the file's tensors."""
    names, settings = {*tensors}, {**given, **family.dialect.normalise_gguf(given)}
    for key in KEYS.keys() & settings.keys():
        if isinstance(values := settings[key], list):  # It has a value for each layer.
            if len(values) != settings.get("block_count") or values[1:] != values[:-1]:
                raise refusal(f"{key} is {values!s:.40} and not one number for all layers")
            settings[key] = next(iter(values), None)
    unsupported = _UNSUPPORTED | ({"rope.scaling.finetuned": (True,)} if family.scale_keys else {})
    for key in unsupported.keys() & settings.keys():
        if settings[key] not in unsupported[key]:
            what = _REASONS.get(key, "it has a setting that is not implemented")
            raise CheckpointError(f"{what} ({key} is {settings[key]!s:.40}). {OTHER_RUNNER}")
    fields: dict[str, Any] = {}
    for key, field in KEYS.items():
        if key in settings:
            fields.setdefault(field, get_positive(settings, key))
    # These defaults are llama.cpp's.
    fields |= {"vocab_size": vocab_size, "head_dim": settings.get("attention.key_length", 0)}
    fields.setdefault("n_kv_heads", fields.get("n_heads"))
    fields.setdefault("rope_base", Config.rope_base)
    if missing := [key for key, field in KEYS.items() if field not in fields]:
        raise CheckpointError(
            f"it lacks the setting {family.gguf_name}.{missing[0]}; {FETCH_AGAIN}."
        )
    config = Config(**fields, tied=CLASSIFIER not in names, rope_scaling=_linear_scaling(settings))
    for key, field in KEYS.items():
        if field == "head_dim" and settings.get(key, config.head_dim) != config.head_dim:
            raise CheckpointError(
                f"{family.gguf_name}.{key} is {settings[key]}, but must be the head size, "
                f"{config.head_dim}. {OTHER_RUNNER}"
            )
    extras: dict[str, Any] = family.switches | _layers(settings, family, config.n_layers)
    if family.scales_embedding:
        extras["embedding_scale"] = math.sqrt(config.dim)
    for key, field in SCALE_KEYS.items():
        if field in family.scale_keys and settings.get(key):
            extras[field] = float(get_positive(settings, key))
    if family.gguf_name == "gemma3" and config.n_layers == 62:  # llama.cpp takes it for the 27B.
        extras.setdefault("attention_scale", max(1, config.dim // config.n_heads) ** -0.5)
    if sum(it.gguf_name == family.gguf_name for it in ARCHITECTURES) == 1:
        extras["family"] = family.model_type
    config = replace(config, **extras)
    kinds = {word for name in names for word in name.split(".")}
    return replace(config, **family.dialect.read_gguf(given, config, kinds))


def metadata_for(config: Config) -> tuple[Architecture, dict[str, Any]]:
    """Return the family to write a model as, and its metadata except for RoPE scaling."""
    config = replace(config, rope_scaling=None)
    layers = [config.layer_spec(index) for index in range(config.n_layers)]
    required = {key: getattr(config, field) for key, field in KEYS.items()}
    required["rope.freq_base"] = float(config.rope_base)
    extras = {key: float(getattr(config, field) or 0) for key, field in SCALE_KEYS.items()} | {
        WINDOW: min(max(layer.window or 0 for layer in layers), 2**31),
        WINDOW_PATTERN: [layer.window is not None for layer in layers],
        ROPE_PATTERN: [layer.rope is not None for layer in layers],
        LOCAL_BASE: float(config.local_rope_base or 10000),
    }
    extras["attention.scale"] = config.score_scale

    @cache
    def own_settings_and_tensors(model_type: str) -> tuple[dict[str, Any], list[str]]:
        family = BY_MODEL_TYPE[model_type]
        return family.dialect.write_gguf(config), [*GgufLayout(config, family).stored]

    def read_back(family: Architecture, without: str | None = None) -> Config:
        own, tensors = own_settings_and_tensors(family.model_type)
        settings = {key: value for key, value in (required | extras).items() if key != without}
        return read_config(settings | own, family, config.vocab_size, tensors)

    def is_needed(key: str) -> bool:
        return key in family.llama_cpp_keys or not is_same_model(read_back(family, key), config)

    family = architecture_for(config, read_back)
    # Write an optional key only if llama.cpp reads it, or if the model would change without it.
    kept = {key: value for key, value in extras.items() if is_needed(key)}
    return family, required | kept | family.dialect.write_gguf(config)


def for_llama_cpp(config: Config) -> Config:
    """Return the config that llama.cpp would compute correctly, or raise if there is none.

    If llama.cpp ignores the sliding window, the context is cut to it, since it then has no effect.
    """
    family, settings = metadata_for(config)
    unread = settings.keys() - KEYS.keys() - {*family.llama_cpp_keys}
    unread -= family.dialect.write_gguf(config).keys()
    ignored = [*sorted(unread - {WINDOW, WINDOW_PATTERN}), *family.dialect.llama_cpp_lacks(config)]
    needs_rope_freqs = not isinstance(config.rope_scaling, rope.LinearScaling | None)
    if needs_rope_freqs and ROPE_FREQS not in family.llama_cpp_keys:
        ignored.append("RoPE scaling that is not linear")
    if family.gguf_name == "qwen2" and config.q_dim != config.dim:
        ignored.append("a head size other than dim / heads")
    if ignored:
        raise CheckpointError(
            f"llama.cpp does not support {' and '.join(ignored)} in a {family.gguf_name} file, so "
            "it would not compute this model. Convert to Hugging Face's format instead."
        )
    if WINDOW in unread:
        return replace(config, seq_len=min(map(config.window, range(config.n_layers))))
    return config


def _architecture(settings: dict[str, Any]) -> Architecture | None:
    """Return the family of a decoder, or None for BERT."""
    if settings.get("split.count", 1) not in (0, 1):
        raise CheckpointError(
            f"it is one of {settings['split.count']!r:.20} parts of a split model. Join them with "
            "llama.cpp's `llama-gguf-split --merge FIRST_PART WHOLE.gguf`."
        )
    name = settings.get("general.architecture", "not named")
    if name == bert.NAME:
        return None
    if str(name) not in BY_GGUF_NAME:
        known = ", ".join([*BY_GGUF_NAME, bert.NAME])
        raise CheckpointError(
            f"its GGUF architecture is {name!s:.40}, and only {known} can be run. {OTHER_RUNNER}"
        )
    return BY_GGUF_NAME[name]


def _config(header: Header, family: Architecture | None) -> Config:
    embedding = header.tensors.get(EMBEDDING)
    if embedding is None:
        raise CheckpointError("it holds no embedding, so it is not a whole model. Get the model.")
    prefix = f"{family.gguf_name if family else bert.NAME}."
    settings = {
        k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)
    }
    if family is None:
        return bert.parse_gguf(settings, {name: it.shape for name, it in header.tensors.items()})
    return read_config(settings, family, embedding.shape[0], header.tensors)


def _layers(settings: Settings, family: Architecture, count: int) -> dict[str, Any]:
    def pattern(key: str, interval: int) -> list[bool]:
        """Return a flag for each layer: as listed, or else False for every nth layer."""
        if isinstance(settings.get(key), list):
            return get_per_layer(settings, key, count, (False, True))
        interval = get_int({key: interval, **settings}, key, lowest=0)
        return [not interval or (layer + 1) % interval > 0 for layer in range(count)]

    # In a family where llama.cpp ignores the window, it applies only if the file has a pattern.
    has_windows = "window" in family.features and (
        family.window_interval or WINDOW_PATTERN in settings
    )
    window = get_int(settings, WINDOW) if has_windows and settings.get(WINDOW) else None
    windowed = pattern(WINDOW_PATTERN, family.window_interval) if window else [False] * count
    has_rope = (
        pattern(ROPE_PATTERN, family.rope_interval) if family.rope_interval else [True] * count
    )
    local = family.local_rope and any(windowed)
    base = float(get_positive({LOCAL_BASE: 10000.0, **settings}, LOCAL_BASE)) if local else None
    return {
        "layer_pattern": family.layer_pattern(window, windowed, has_rope),
        "local_rope_base": base,
    }


def _linear_scaling(settings: Settings) -> rope.LinearScaling | None:
    if settings.get("rope.scaling.type") != "none":
        for key in ("rope.scaling.factor", "rope.scale_linear"):  # newer first
            if settings.get(key, 0) not in (0, 1):
                return rope.LinearScaling(get_positive(settings, key))
    return None


def _tensor_infos(header: Header, layout: GgufLayout) -> dict[str, TensorInfo]:
    """Return the tensors that the model uses, each checked against the config, as matrices."""
    config, family = layout.config, layout.family
    shapes = {key: it.shape for key, it in layout.stored.items()}
    stored, entries = _unfused(header.tensors, shapes), {}
    if ROPE_FREQS in stored and not config.encoder:
        shapes[ROPE_FREQS] = unscaled_frequencies(config).shape
    for key, shape in shapes.items():
        entry = stored.pop(key, None)
        if entry is None or shape not in (entry.shape, (1, *entry.shape)):
            raise CheckpointError(
                f"{key} is {entry.shape if entry else 'missing'}, but the file's settings "
                f"need it to be {shape}; {FETCH_AGAIN}."
            )
        entries[key] = entry._replace(shape=as_matrix(shape))
    # Blocks past the last layer are a draft head.
    n_blocks = 0 if config.encoder else header.metadata[f"{family.gguf_name}.block_count"]
    draft_head = tuple(f"blk.{index}." for index in range(config.n_layers, n_blocks))
    for key in stored:
        if not (family.is_unused(key) or key.startswith(draft_head)):
            raise CheckpointError(
                f"it holds {key:.80}, which is no part of the model that its settings "
                f"describe. {OTHER_RUNNER}"
            )
    return entries


def _unfused(
    tensors: dict[str, TensorInfo], shapes: dict[str, tuple[int, ...]]
) -> dict[str, TensorInfo]:
    """List each tensor of _FUSED as its parts, if those are among the ``shapes`` wanted."""
    split = {}
    for key, entry in tensors.items():
        kind = key.rpartition(".")[0].rpartition(".")[2]
        parts = [key.replace(kind, part) for part in _FUSED.get(kind, ())]
        rows = [shapes[part][0] for part in parts if part in shapes]
        if not parts or len(rows) < len(parts) or entry.shape[:1] != (sum(rows),):
            split[key] = entry
            continue
        for part, count in zip(parts, rows, strict=True):
            split[part] = entry = entry._replace(shape=(count, *entry.shape[1:]))
            size = math.prod(entry.shape[:-1]) * _row_bytes(key, entry)
            entry = entry._replace(offset=entry.offset + size)
    return split


def _row_bytes(name: str, entry: TensorInfo) -> int:
    if entry.kind in _FLOATS:
        return entry.shape[-1] * np.dtype(STORED_TYPES[_FLOATS[entry.kind]]).itemsize
    group, size = _block_sizes(entry.kind)
    if len(entry.shape) != 2 or entry.shape[1] % group:
        raise CheckpointError(
            f"{name} is {entry.shape}, which is not rows of whole groups of {group}; {FETCH_AGAIN}."
        )
    return entry.shape[1] // group * size


def _block_sizes(number: int) -> tuple[int, int]:
    """Return the weights and the bytes in one block of a type, if it can be dequantised."""
    if known := {**BLOCK_TYPES, GGML_TYPES[Q8_0.name]: Q8_0}.get(number):
        return known.weights, known.size
    import gguf

    label = f"number {number}"
    try:
        kind = gguf.GGMLQuantizationType(number)
        label, (group, size) = kind.name, gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise CheckpointError(
            f"it has tensors of type {label}, which the gguf library cannot read. "
            "Upgrade that library, or use the model's Q8_0, Q4_K_M or F16 file."
        ) from None
    return group, size


def _tensor(file: WeightsFile, name: str, entry: TensorInfo, row_bytes: int) -> Tensor:
    if entry.kind in _FLOATS:
        return file.tensor(name, entry.shape, _FLOATS[entry.kind], entry.offset)
    read_bytes = file.rows(entry.offset, (entry.shape[0], row_bytes), "u1")
    return block_tensor(name, entry.shape, entry.kind, read_bytes)


def _int8_tensor(name: str, shape: tuple[int, ...], read_bytes: RowReader) -> Tensor:
    def blocks(start: int, stop: int) -> NDArray[Any]:
        return read_bytes(start, stop).view("i1").reshape(-1, shape[1] // Q8_0.weights, Q8_0.size)

    def read_values(start: int, stop: int) -> NDArray[Any]:
        return blocks(start, stop)[..., 2:].reshape(-1, shape[1])

    def read_scales(start: int, stop: int) -> NDArray[Any]:
        return blocks(start, stop).view("<f2")[..., 0]

    values, scales = (_in_place_of(read_bytes, it, True) for it in (read_values, read_scales))
    return Tensor(name, shape, "int8", values, Q8_0.weights, scales)


def _in_place_of(source: RowReader, read: RowReader, is_q8_0: bool = False) -> RowReader:
    """Return ``read``, with the position in a file of the blocks that it gets from ``source``."""
    return replace(source, read=read, is_q8_0=is_q8_0) if isinstance(source, FileRows) else read
