"""base_model.json: a fingerprint of an adapter's base model, so that any other is refused."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from harness import rope
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import write_file
from harness.files.paths import within_project
from harness.files.reading import read_json
from harness.formats.gguf import unscaled_frequencies
from harness.formats.huggingface import BASE_RECORD

Settings = dict[str, list[float]]

CONTEXT, WINDOW = "max_position_embeddings", "sliding_window"
SAMPLE_SIZE = 16  # values of each matrix
# The relative error that storing a matrix in each type may cause.
TOLERANCE = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 5e-3, "int8": 0.03, "packed": 0.3}


class BaseRecord(msgspec.Struct, kw_only=True):
    """Models stored in the same types are compared by hash, and others by a sample of weights."""

    version: Literal[1] = 1
    name: str
    sha256: str
    storage: list[str]  # the type of each tensor
    sample: list[float]
    gains: list[float]  # a sample of the norm weights and biases, which are never quantised
    # Early records lack these two.
    settings: Settings = msgspec.field(default_factory=dict)
    untied_sha256: str | None = None  # of a tied base, if its classifier were stored as well

    @classmethod
    def of(cls, base: Checkpoint, name: str, hashes: bool = True) -> BaseRecord:
        """Fingerprint a model. Without ``hashes``, only the sample is read."""
        digest = hashlib.sha256()

        def hashed(tensors: list[Tensor]) -> str:
            for tensor in tensors if hashes else ():
                read = tensor.packed.read_rows if tensor.packed else tensor.stored
                for rows in tensor.blocks():
                    digest.update(np.ascontiguousarray(read(*rows)).data)
            return digest.hexdigest()

        tensors = [base.tensors[each] for each in base.config.tensor_specs()]
        sample = [it.float32(0, 1)[0, :SAMPLE_SIZE] for it in tensors if len(it.shape) == 2]
        gains = [it.float32()[:SAMPLE_SIZE] for it in tensors if len(it.shape) == 1]
        return cls(
            name=name,
            sha256=hashed(tensors),
            untied_sha256=hashed([base.classifier]) if base.config.tied else None,  # It comes last.
            storage=list(map(_storage, tensors)),
            sample=np.concatenate(sample).tolist(),
            gains=np.concatenate(gains).tolist(),
            settings=settings_of(base.config),
        )

    @classmethod
    def read(cls, folder: Path) -> BaseRecord | None:
        """Return None if there is no record, as for an adapter that another program made."""
        if not (folder / BASE_RECORD).exists():
            return None
        try:
            return msgspec.convert(read_json(folder / BASE_RECORD, CheckpointError), cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(
                f"{folder / BASE_RECORD} is damaged or of a later version ({error}). Upgrade "
                "llama-harness, or delete the file to use the adapter unchecked."
            ) from None

    def write(self, folder: Path) -> None:
        shared = msgspec.structs.replace(self, name=within_project(self.name, folder))
        write_file(folder / BASE_RECORD, msgspec.json.encode(shared))

    def require_match(self, other: BaseRecord, adapter: Path, exactly: bool = False) -> None:
        if not self.has_weights_of(other, exactly):
            raise CheckpointError(
                f"{adapter} is an adapter for another base: it was trained on {self.name:.200} as "
                f"that was then, and {other.name} has other weights. Use it with its own base."
            )
        require_same_settings(self.settings, other.settings, adapter, other.name)

    def has_weights_of(self, other: BaseRecord, exactly: bool = False) -> bool:
        """A tied model equals an untied one whose classifier is a copy of its embedding."""
        ours, theirs = self._untied_like(other), other._untied_like(self)
        if exactly or ours.storage == theirs.storage:
            return (ours.sha256, ours.sample) == (theirs.sha256, theirs.sample)
        kinds = {*ours.storage, *theirs.storage}
        gain_tolerance = TOLERANCE["bfloat16" if kinds & {"float16", "bfloat16"} else "float32"]
        return _is_close(ours.gains, theirs.gains, gain_tolerance) and _is_close(
            ours.sample, theirs.sample, max(TOLERANCE.get(kind, 0) for kind in kinds)
        )

    def _untied_like(self, other: BaseRecord) -> BaseRecord:
        if not self.untied_sha256 or len(other.storage) != len(self.storage) + 1:
            return self
        return msgspec.structs.replace(
            self,
            sha256=self.untied_sha256,
            storage=self.storage + self.storage[:1],
            sample=self.sample + self.sample[: len(other.sample) - len(self.sample)],
        )


def settings_of(config: Config) -> Settings:
    """Return the settings that affect the logits, named much as config.json names them."""
    frequencies = unscaled_frequencies(config)
    scaling = config.rope_scaling or rope.LinearScaling(1)
    layers = [config.layer_spec(index) for index in range(config.n_layers)]
    return {
        "num_attention_heads": [config.n_heads],
        "num_key_value_heads": [config.n_kv_heads],
        "rms_norm_eps": [config.norm_eps],
        "rope_theta": config.rope_bases,
        "rope_scaling": np.minimum(scaling.divisors(frequencies), 1e30).tolist(),
        "no_rope_layers": [int(layer.rope is not None) for layer in layers],
        CONTEXT: [config.seq_len],
        WINDOW: [config.window(index) for index in range(config.n_layers)],
        "embedding_multiplier": [config.embedding_scale],
        "attention_multiplier": [config.score_scale],
        "residual_multiplier": [config.residual_scale],
        "logits_scaling": [config.logit_divisor],
    }


def require_same_settings(trained: Settings, found: Settings, adapter: Path, name: str) -> None:
    """Raise if the settings differ. Contexts may, so windows are compared within the shorter."""
    context = min([*trained.get(CONTEXT, []), *found[CONTEXT]])
    for key in (key for key in found if key in trained and key != CONTEXT):
        limit = context if key == WINDOW else np.inf
        old, new = (np.minimum(it[key], limit) for it in (trained, found))
        if old.shape != new.shape or not np.allclose(old, new, rtol=1e-4, atol=0):
            values = f": it was {old[0]:g}, and is {new[0]:g}" if old.size == new.size == 1 else ""
            raise CheckpointError(
                f"{adapter} is an adapter for another base: {name} has another {key} than the one "
                f"that it was trained on{values}. Restore that setting, or use its own base."
            )


def _is_close(ours: list[float], theirs: list[float], tolerance: float) -> bool:
    norm = np.linalg.norm
    return len(ours) == len(theirs) and bool(
        norm(np.subtract(ours, theirs)) <= tolerance * norm(ours)
    )


def _storage(tensor: Tensor) -> str:
    return "packed" if tensor.packed else tensor.dtype
