"""Reading GGUF files, and translating between their metadata and a Config.

Metadata keys here lack the architecture's prefix, such as ``llama.``. gguf_writer.py is apart
because it needs the gguf library, which is slow to import.
"""

from __future__ import annotations

import math
from dataclasses import replace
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
from harness.formats.architectures import (
    BY_GGUF_NAME,
    OTHER_RUNNER,
    ROPE_FREQS,
    Architecture,
    Settings,
    architecture_for,
    get_int,
    get_per_layer,
    get_positive,
    is_same_model,
)
from harness.formats.transforms import with_adjacent_pairs
from harness.formats.weights_file import FETCH_AGAIN, STORED_TYPES, WeightsFile

_TENSOR_NAMES = {
    "embedding": "token_embd",
    "attention_norm": "attn_norm",
    "wq": "attn_q",
    "wk": "attn_k",
    "wv": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attention_post_norm": "post_attention_norm",
    "ffn_post_norm": "post_ffw_norm",
    "wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "final_norm": "output_norm",
    "classifier": "output",
}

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
        entries = _tensor_infos(header, config)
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

    tensors = {name: _tensor(file, name, entry, row_bytes[name]) for name, entry in entries.items()}
    for name, spec in config.tensor_specs().items():
        if spec.rotated and not family.gguf_pairs_adjacent:
            tensors[name] = with_adjacent_pairs(tensors[name], config.head_dim)
    if divisors := tensors.pop(ROPE_FREQS, None):
        frequencies = rope.frequencies(config.head_dim, config.rope_base)
        values = divisors.float32().astype(np.float64)
        if config.rope_scaling is not None:
            values *= config.rope_scaling.divisors(frequencies)
        if not 1e-30 < values.min() <= values.max() < 1e30:
            raise CheckpointError(
                f"In {file.path}, {divisors.name} is not positive, or is out of range; "
                f"{FETCH_AGAIN}."
            )
        scaling = rope.scaling_of(values.astype(np.float32), frequencies)
        config = replace(config, rope_scaling=scaling)
    return Checkpoint(config, tensors, header.metadata)


def tensor_name(name: str) -> str:
    """Return GGUF's name for a tensor: ``layers.3.wq`` is ``blk.3.attn_q.weight``."""
    layer, dot, kind = name.removesuffix("_bias").rpartition(".")
    ending = "bias" if name.endswith("_bias") else "weight"
    return f"{layer.replace('layers', 'blk')}{dot}{_TENSOR_NAMES[kind]}.{ending}"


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


def read_config(settings: Settings, family: Architecture, vocab_size: int, tied: bool) -> Config:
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
    config = Config(**fields, tied=tied, rope_scaling=_linear_scaling(settings))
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
    return replace(config, **extras)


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

    def read_back(family: Architecture, without: str | None = None) -> Config:
        settings = {key: value for key, value in (required | extras).items() if key != without}
        return read_config(settings, family, config.vocab_size, config.tied)

    family = architecture_for(config, read_back)
    # Write an optional key only if llama.cpp reads it, or if the model would change without it.
    needed = [key for key in extras if not is_same_model(read_back(family, key), config)]
    kept = {key: extras[key] for key in extras if key in needed or key in family.llama_cpp_keys}
    return family, required | kept


def for_llama_cpp(config: Config) -> Config:
    """Return the config that llama.cpp would compute correctly, or raise if there is none.

    If llama.cpp ignores the sliding window, the context is cut to it, since it then has no effect.
    """
    family, settings = metadata_for(config)
    unread = settings.keys() - KEYS.keys() - {*family.llama_cpp_keys}
    ignored = sorted(unread - {WINDOW, WINDOW_PATTERN})
    needs_rope_freqs = not isinstance(config.rope_scaling, rope.LinearScaling | None)
    if needs_rope_freqs and ROPE_FREQS not in family.llama_cpp_keys:
        ignored.append("RoPE scaling that is not linear")
    if family.gguf_name == "qwen2" and config.q_dim != config.dim:
        ignored.append("a head size other than dim / heads")
    if ignored:
        raise CheckpointError(
            f"llama.cpp ignores {' and '.join(ignored)} in a {family.gguf_name} file, so it would "
            "not compute this model. Convert to Hugging Face's format instead."
        )
    if WINDOW in unread:
        return replace(config, seq_len=min(map(config.window, range(config.n_layers))))
    return config


def _architecture(settings: dict[str, Any]) -> Architecture:
    if settings.get("split.count", 1) not in (0, 1):
        raise CheckpointError(
            f"it is one of {settings['split.count']!r:.20} parts of a split model. Join them with "
            "llama.cpp's `llama-gguf-split --merge FIRST_PART WHOLE.gguf`."
        )
    name = settings.get("general.architecture", "not named")
    if str(name) not in BY_GGUF_NAME:
        known = ", ".join(BY_GGUF_NAME)
        raise CheckpointError(
            f"its GGUF architecture is {name!s:.40}, and only {known} can be run. {OTHER_RUNNER}"
        )
    return BY_GGUF_NAME[name]


def _config(header: Header, family: Architecture) -> Config:
    embedding = header.tensors.get(tensor_name("embedding"))
    if embedding is None:
        raise CheckpointError("it holds no embedding, so it is not a whole model. Get the model.")
    prefix = f"{family.gguf_name}."
    settings = {
        k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)
    }
    tied = tensor_name("classifier") not in header.tensors
    return read_config(settings, family, embedding.shape[0], tied)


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


def _tensor_infos(header: Header, config: Config) -> dict[str, TensorInfo]:
    """Return the tensors by our names, each checked against the config."""
    stored, entries = dict(header.tensors), {}
    wanted = {n: (tensor_name(n), shape) for n, shape in config.tensor_shapes().items()}
    if ROPE_FREQS in stored:
        wanted[ROPE_FREQS] = (ROPE_FREQS, (config.head_dim // 2,))
    for name, (stored_name, shape) in wanted.items():
        entry = stored.pop(stored_name, None)
        if entry is None or entry.shape != shape:
            raise CheckpointError(
                f"{stored_name} is {entry.shape if entry else 'missing'}, but the file's settings "
                f"need it to be {shape}; {FETCH_AGAIN}."
            )
        entries[name] = entry
    if stored:
        raise CheckpointError(
            f"it holds {next(iter(stored)):.80}, which is no part of the model that its settings "
            f"describe. {OTHER_RUNNER}"
        )
    return entries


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
