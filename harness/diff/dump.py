"""A tensor dump: a folder with ``tokens.i32``, and ``NAME.f32`` for any of the reference's steps.

Each file is bare little-endian numbers, with a row for each position.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.checkpoint import Checkpoint, Config
from harness.errors import UsageError
from harness.files.atomic import atomic_folder
from harness.numpy_pass import trace
from harness.numpy_pass.operations import Array, Attention
from harness.numpy_pass.steps import Step

TOKENS_FILE, SUFFIX = "tokens.i32", ".f32"
MAX_TOKENS = 2048  # Attention's scores grow with its square.


class Dump(NamedTuple):
    tokens: Array  # (positions,)
    paths: Mapping[str, Path]  # by the name of a step

    def read(self, step: Step) -> Array:
        return np.fromfile(self.paths[step.name], "<f4").reshape(len(self.tokens), step.width)


def write_trace(checkpoint: Checkpoint, tokens: Sequence[int], folder: Path, force: bool) -> int:
    """Dump every step of the reference pass, and return how many there are."""
    _check_length(len(tokens), checkpoint.config, "The prompt")
    if folder.exists():
        if not (folder.is_dir() and all(map(_is_dump_file, folder.iterdir()))):
            raise UsageError(f"{folder} exists, and is not a tensor dump. Choose another --out.")
        if not force and any(folder.iterdir()):
            raise UsageError(f"{folder} already holds a dump. Replace it with --force.")
    with atomic_folder(folder) as partial:
        (partial / TOKENS_FILE).write_bytes(np.array(tokens, "<i4").tobytes())
        for step, values in trace(checkpoint, np.array(tokens)):
            (partial / (step.name + SUFFIX)).write_bytes(values.astype("<f4").tobytes())
        return len(list(partial.glob("*" + SUFFIX)))


def open_dump(folder: Path, config: Config, steps: Sequence[Step]) -> Dump:
    """Check the tokens, and the name and size of every tensor."""
    tokens = _read_tokens(folder / TOKENS_FILE, config)
    paths = {path.stem: path for path in sorted(folder.glob("*" + SUFFIX)) if path.name[0] != "."}
    if not paths:
        raise UsageError(f"{folder} holds no tensors. Write at least one, such as logits{SUFFIX}.")
    names = [step.name for step in steps]
    for name in paths.keys() - set(names):
        close = "".join(f" Is it {it}?" for it in difflib.get_close_matches(name, names, 1))
        raise UsageError(
            f"{paths[name]} is not a step of this model, which has {config.n_layers} layers.{close}"
            " `harness trace` writes every name."
        )
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    for step in steps:
        if step.name in paths and sizes[step.name] != 4 * len(tokens) * step.width:
            raise UsageError(
                f"{paths[step.name]} has {sizes[step.name]:,} bytes, but {len(tokens):,} positions "
                f"of {step.width:,} float32 values take {4 * len(tokens) * step.width:,}. "
                + _remedy(step, steps, sizes, len(tokens))
            )
    return Dump(tokens, paths)


def describe(step: Step, steps: Sequence[Step]) -> str:
    """The step's name, and what may be new to a port that crashes in it."""
    if isinstance(step.operation, Attention):
        keys = next(other for other in steps if other.name == step.inputs[1])
        heads, kv_heads = (it.width // step.operation.head_dim for it in (step, keys))
        if heads > kv_heads:
            return (
                f"{step.name}, where {heads} query heads share {kv_heads} KV heads, so that head h "
                f"reads KV head h / {heads // kv_heads}"
            )
    return step.name


def _remedy(step: Step, steps: Sequence[Step], sizes: Mapping[str, int], positions: int) -> str:
    rows = {it.name: sizes[it.name] / (4 * it.width) for it in steps if it.name in sizes}
    if rows[step.name] == positions / 2 and len(set(rows.values())) == 1:
        return "Write float32, not 16-bit numbers, and a row for every token."
    if rows[step.name] > positions:
        return "Write float32, and remove the folder before a port appends to it again."
    if step is steps[-1] and rows[step.name] == 1:
        return "Write the logits of every position, not only the last, or remove that file."
    most = max(rows.values())
    last = [it for it in steps if rows.get(it.name) == most][-1]
    is_in_order = list(rows.values()) == sorted(rows.values(), reverse=True)
    if is_in_order and most.is_integer() and most and last is not steps[-1]:
        return (
            f"The dump ends with {last.name} at position {most - 1:.0f}. If the port crashed, look "
            f"at the next step: {describe(steps[steps.index(last) + 1], steps)}."
        )
    return (
        "Write a whole row for every token, flush the file, and check that the model is the same."
    )


def _read_tokens(path: Path, config: Config) -> Array:
    if not path.is_file():
        raise UsageError(
            f"{path} is missing. Write the ids of the tokens to it, as 32-bit integers."
        )
    size = path.stat().st_size
    if size % 4 or not size:
        raise UsageError(f"{path} has {size:,} bytes. Write a 32-bit integer for each token.")
    _check_length(size // 4, config, str(path))
    tokens = np.fromfile(path, "<i4")
    for token in tokens[(tokens < 0) | (tokens >= config.vocab_size)]:
        raise UsageError(
            f"{path} holds {token}, but the vocabulary has {config.vocab_size:,} tokens. "
            "Write little-endian 32-bit integers, and check that the model is the same."
        )
    if len(tokens) > 2 and tokens[::2].any() and not tokens[1::2].any():
        raise UsageError(f"Every second token in {path} is 0. Write 32-bit integers, not 64-bit.")
    return tokens


def _check_length(count: int, config: Config, subject: str) -> None:
    if count > (most := min(MAX_TOKENS, config.seq_len)):
        raise UsageError(f"{subject} has {count:,} tokens, and the limit is {most:,}. Use fewer.")


def _is_dump_file(path: Path) -> bool:
    return path.is_file() and (path.name == TOKENS_FILE or path.suffix == SUFFIX)
