"""Writing a model and its tokenizer in another format."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, DType, RowReader, Tensor
from harness.conversion.calibration import texts_for
from harness.conversion.quantize import Mix, divergence, quantise
from harness.errors import TokenizerError, UsageError
from harness.files.atomic import atomic_folder, atomic_write, make_durable, require_writable
from harness.files.paths import expand_user
from harness.formats import huggingface, llama2c, tokenizer_export
from harness.formats.gguf import for_llama_cpp
from harness.formats.huggingface import family_of
from harness.formats.labels import GGUF_KEY, LABELS_FILE, LabelRecord
from harness.formats.transforms import with_dtype
from harness.perplexity import Score
from harness.sources import runs
from harness.sources.catalogue import FILE_SUFFIXES
from harness.sources.model_files import ModelFiles, PathLike
from harness.sources.resolve import locate_tokenizer, own_tokenizer_path
from harness.tokenizer.base import PASS_TOKENIZER, Tokenizer
from harness.tokenizer.config import TEMPLATES_FOLDER

LLAMA2C_VERSIONS = {"llama2c": 0, "llama2c-v1": 1, "llama2c-int8": 2}
FLOAT_TYPES: dict[str, DType] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
QUANTISED: dict[str, Mix] = {"gguf-q4_0": "q4_0", "gguf-q4_k_m": "q4_k_m"}
FORMATS = (
    *LLAMA2C_VERSIONS,
    *(f"{kind}{ending}" for kind in ("hf", "gguf") for ending in ("", "-f32", "-f16", "-bf16")),
    "gguf-q8_0",
    *QUANTISED,
)

_QUANTISATION = re.compile(r"(?<![a-z0-9])i?q[1-8]_(?:[01]|k(?:_[sml])?|x*s|m|nl)(?![a-z0-9])")
_FLOAT_TYPE = re.compile(r"(?<![a-z0-9])(b?f)p?(16|32)(?![a-z0-9])")

# What a Hugging Face folder may hold and still be replaced.
_MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model|bin)|(special_tokens_map|added_tokens)\.json|chat_template\.j\w+"
    f"|{TEMPLATES_FOLDER}|{re.escape(LABELS_FILE)}"
)

WRITING = "Writing the weights"


@dataclass(frozen=True)
class ConversionResult(os.PathLike[str]):
    """The result of ``convert``. It can be used as the path of the model that was written.

    Attributes:
        paths: What was written, starting with the model.
        warnings: Messages about anything that the format could not keep.
        divergence: For a 4-bit format, a comparison with the original on held-out text. Divide its
            ``kl`` by its ``tokens`` for the mean KL divergence. For other formats it is None.
    """

    paths: list[Path]
    warnings: list[str]
    divergence: Score | None

    def __fspath__(self) -> str:
        return str(self.paths[0])


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    format: str | None = None,
    adapter: PathLike | Iterable[PathLike] | None = None,
    calibration: PathLike | None = None,
    seed: int | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
    progress: Callable[[int, int, str], None] = lambda done, total, activity: None,
) -> ConversionResult:
    """Write a model and its tokenizer in another format.

    Args:
        source: The name or path of a model, as for ``load``.
        destination: The file or folder to write.
        format: One of the formats of ``harness convert --format``. By default the destination's
            name decides, as in ``model-q8_0.gguf``.
        adapter: A LoRA adapter to merge into the weights, or a list of them.
        calibration: For a 4-bit format, a file of text like that which the model will see. By
            default the model generates some.
        seed: The seed for that calibration text.
        tokenizer: A tokenizer to write in place of the model's own.
        force: Replace the destination if it exists.
        progress: It is called with the work done, the total, and the name of the current stage.
    """
    path = expand_user(destination)
    format = format or format_for(path)
    if format not in FORMATS:
        raise UsageError(f"There is no format {format!r}. Choose from {', '.join(FORMATS)}.")
    if format not in QUANTISED and (calibration or seed is not None):
        raise UsageError(f"--calibration and --seed are for {' and '.join(QUANTISED)}.")
    files, warnings = ModelFiles(source, tokenizer, adapter), []
    try:
        own = files.own_tokenizer
        found = [own.located or locate_tokenizer(own.source, files.config.vocab_size)]
    except TokenizerError as error:  # A missing tokenizer is allowed, but a damaged one is not.
        found = []
        warnings.append(f"Only the weights were written. {error}")
    title = Path(files.source.name).name
    conversion = Conversion(
        files.checkpoint,
        files.tokenizer if found else None,
        path,
        format,
        title,
        files.label_record,
    )
    conversion.check_destination(files.paths + found, force)
    score = None
    if format in QUANTISED:
        score = conversion.quantise(
            expand_user(calibration) if calibration else None, seed or 0, progress
        )
    conversion.write(lambda done, total: progress(done // 10**6, max(1, total // 10**6), WRITING))
    return ConversionResult(conversion.paths, warnings + conversion.warnings, score)


def format_for(destination: Path) -> str:
    """Return the format that a file's name suggests."""
    name = destination.name.lower()
    float_types = ["".join(parts) for parts in _FLOAT_TYPE.findall(name)]
    ending = f"-{float_types[-1]}" if float_types and float_types[-1] in FLOAT_TYPES else ""
    if name.endswith(".gguf"):
        found = "q8_0" if "q8_0" in name else next(iter(_QUANTISATION.findall(name)), None)
        if found and f"gguf-{found}" not in FORMATS:
            raise UsageError(
                f"The name says {found.upper()}, but the quantised GGUF written here is Q8_0, Q4_0 "
                "or Q4_K_M. Name it so, or write a plain .gguf and give that to llama-quantize."
            )
        return f"gguf-{found}" if found else "gguf" + ending
    if name.endswith(".bin"):
        return "llama2c"
    if name.endswith(FILE_SUFFIXES):
        raise UsageError(
            f"No format is written as {destination.name}. Name a .gguf or .bin file, or a folder "
            "for Hugging Face's format."
        )
    return "hf" + ending


class Conversion:
    """One conversion. It is checked on construction, so that a refusal leaves no file behind."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        destination: Path,
        format: str,
        title: str | None = None,
        label_record: LabelRecord | None = None,
    ) -> None:
        kind, _, ending = format.partition("-")
        self._float_type = FLOAT_TYPES.get(ending)
        if self._float_type:
            checkpoint, format = with_dtype(checkpoint, self._float_type), kind
        self._title, self._label_record = title, label_record
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._destination, self._format = destination, format
        self._gguf_settings: dict[str, Any] | None = None
        self._sidecars: dict[Path, bytes] = {}  # files to write beside the destination
        self.warnings: list[str] = []
        config = checkpoint.config
        if format == "hf":
            family_of(config)  # This raises if config.json cannot describe the model.
        elif format in LLAMA2C_VERSIONS:
            if not destination.name:
                raise UsageError(f"{destination} is a folder. Give the name of a file to write.")
            llama2c.require_storable(config)
            if tokenizer is not None:
                contents = tokenizer_export.llama2c_file(tokenizer, config.vocab_size)
                self._sidecars[own_tokenizer_path(destination)] = contents
                self.warnings += tokenizer_export.llama2c_differences(tokenizer)
            if label_record:
                self.warnings.append(
                    "llama2.c's format cannot hold the model's labels. GGUF and folders keep them."
                )
        else:
            fitted = for_llama_cpp(config)
            self._checkpoint = Checkpoint(fitted, checkpoint.tensors)
            if fitted != config:
                self.warnings.append(
                    f"The context is cut from {config.seq_len:,} tokens to the sliding window of "
                    f"{fitted.seq_len:,}, since llama.cpp has no window for this family."
                )
            if tokenizer is not None:
                self._gguf_settings = tokenizer_export.gguf_metadata(tokenizer, config.vocab_size)
                self.warnings += tokenizer_export.gguf_differences(tokenizer, self._gguf_settings)

    @property
    def paths(self) -> list[Path]:
        return [self._destination, *self._sidecars]

    def check_destination(self, sources: list[Path], force: bool) -> None:
        """Refuse to replace the files being read, and anything else unless ``force`` is set."""
        inputs = [file for source in sources for file in _model_files(source)]
        if run := runs.enclosing_run(self._destination):
            raise UsageError(f"{self._destination} is where the run {run} saves. Write elsewhere.")
        for path in filter(Path.exists, self.paths):
            sidecar = self._sidecars.get(path)
            if sidecar and path.is_file() and path.read_bytes() == sidecar:
                continue
            if path.is_dir() != (self._format == "hf"):
                found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
                raise UsageError(f"{path} is a {found}, but {self._format} is a {wanted}. Rename.")
            replaced = sorted(path.iterdir()) if path.is_dir() else [path]
            if any(old.exists() and old.samefile(file) for old in replaced for file in inputs):
                raise UsageError(f"Writing {path} would replace the source. Choose another name.")
            others = set(replaced) - set(_model_files(path))
            if path.is_dir() and others:
                raise UsageError(
                    f"{path} holds {min(others).name}, which is no part of a model and would be "
                    "lost. Name a new or empty folder."
                )
            if replaced and not force:
                raise UsageError(f"{path} exists. Choose another name, or replace it with --force.")

    def quantise(
        self, calibration: Path | None, seed: int, progress: Callable[[int, int, str], None]
    ) -> Score:
        """Quantise to 4 bits, before ``write``. Return the divergence from the original."""
        if self._tokenizer is None:
            raise UsageError(f"Calibrating needs the model's tokenizer. {PASS_TOKENIZER}")
        original = self._checkpoint
        require_writable(self._destination)  # Fail now, and not after minutes of work.
        texts = texts_for(original, self._tokenizer, calibration, seed, progress)
        self._checkpoint = quantise(original, QUANTISED[self._format], texts.calibration, progress)
        return divergence(original, self._checkpoint, texts.held_out)

    def write(self, progress: Callable[[int, int], None]) -> None:
        """Write the files. ``progress`` gets the number of weights done, and the total."""
        with ExitStack() as stack:  # The sidecars are renamed into place after the weights.
            for path, contents in self._sidecars.items():
                file = stack.enter_context(atomic_write(path))
                file.write(contents)
                make_durable(file)
            self._write_weights(_with_progress(self._checkpoint, progress), self._destination)

    def _write_weights(self, checkpoint: Checkpoint, path: Path) -> None:
        if self._format == "hf":
            with atomic_folder(path) as folder:
                huggingface.write_model(folder, checkpoint, self._tokenizer, self._float_type)
                if self._label_record:
                    self._label_record.write(folder)
        elif self._format in LLAMA2C_VERSIONS:
            llama2c.write_checkpoint(path, checkpoint, LLAMA2C_VERSIONS[self._format])
        else:
            from harness.formats.gguf_writer import write_gguf

            precision: Any = self._format.partition("-")[2] or "stored"
            extra = {GGUF_KEY: self._label_record.as_json()} if self._label_record else None
            write_gguf(path, checkpoint, precision, self._gguf_settings, self._title, extra)


def _model_files(path: Path) -> list[Path]:
    """List the files of the model at this path, leaving out any others in its folder."""
    files = [path]
    if folder := huggingface.folder_of(path):
        files += [file for file in folder.iterdir() if _MODEL_FILE.fullmatch(file.name)]
    return [file for file in files if file.is_file() or file.name == TEMPLATES_FOLDER]


def _with_progress(checkpoint: Checkpoint, progress: Callable[[int, int], None]) -> Checkpoint:
    """Return the same checkpoint, calling ``progress`` as its weights are read."""
    done, total = 0, checkpoint.config.n_parameters

    def watch(tensor: Tensor) -> Tensor:
        def watched(read: RowReader) -> RowReader:
            def read_rows(start: int, stop: int) -> NDArray[Any]:
                nonlocal done
                rows = read(start, stop)
                done += len(rows) * math.prod(tensor.shape[1:])
                progress(min(done, total), total)
                return rows

            return read_rows

        packed = tensor.packed and tensor.packed._replace(
            read_rows=watched(tensor.packed.read_rows)
        )
        return replace(tensor, read_rows=watched(tensor.read_rows), packed=packed)

    return Checkpoint(checkpoint.config, {n: watch(t) for n, t in checkpoint.tensors.items()})
