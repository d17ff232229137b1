"""A training run's folder: creating and locking it, and saving to it atomically.

    run.json                      settings and progress; replacing it is what commits a save
    checkpoints/step-000100/      the latest model and the best, as Hugging Face or PEFT folders
    best, latest                  links to those
    state/step-000100.safetensors the optimizer's moments at the latest
    data/                         the tokenizer, cached tokens, and a base that another run had
    metrics.jsonl

A save writes new files beside the old, commits, and only then removes what run.json no longer
names. So a kill or a full disk at any moment leaves the previous save whole.
"""

from __future__ import annotations

import filecmp
import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import safetensors.numpy

from harness.errors import CheckpointError, HarnessError, UsageError
from harness.files.atomic import atomic_write
from harness.files.paths import relative
from harness.files.reading import starts_with
from harness.formats.base_record import BaseRecord
from harness.formats.huggingface import family_of, write_model
from harness.formats.peft import write_adapter
from harness.sources import runs
from harness.system.files import is_link, locked, relink, remove, sync
from harness.tokenizer.saving import save_tokenizer
from harness.trainer import Buffer, Trainer
from harness.training.data.batches import Data
from harness.training.settings import TrainingSettings, Whole

# Saves write these, and may delete them. Anything else in the folder may be the user's.
_SAVED_FILES = re.compile(
    r"checkpoints/step-\d+|state/(step-\d+\.safetensors|\.tmp\w+)|\.\w+\.partial"
)
LOCK = ".lock"
_INITIAL_FILES = ("data", "checkpoints", "state", "metrics.jsonl", runs.RECORD)
# An older run.json lacks some settings, and means these by them. They must never change.
ABSENT_SETTINGS = {
    **dict.fromkeys(("template", "init_from", "lora", "lora_alpha", "epochs")),
    **dict.fromkeys(("input_column", "output_column", "system")),
    **{"data_rules": 1, "order": "random", "no_holdout": False, "most_steps": 12_000},
    **{"schedule": "cosine", "init": "xavier", "precision": "float32"},
}


@dataclass
class Progress:
    """How far a run has got. run.json holds it beside the settings."""

    step: Whole = 0  # steps completed
    total_steps: Whole | None = None  # the length of the schedule
    saved_step: Whole | None = None
    best_step: Whole | None = None
    best_val_loss: float | None = None
    start_val_loss: float | None = None  # before the first step
    stale_evaluations: Whole = 0  # since the best
    data_fingerprint: str | None = None
    documents: str | None = None  # what the text was divided into, for `harness eval`
    conversations: bool = False  # If so, prompts need the chat template.
    default_checkpoint: Literal["best", "latest"] = "best"  # what the run's folder means
    min_steps: Whole = (
        0  # A checkpoint before this step is the best only until the next validation.
    )
    optimizer: dict[str, Any] | None = None


class RunFolder:
    """The folder is locked while it is open, so that two processes cannot train in it."""

    def __init__(self, path: Path, made: bool = False) -> None:
        self._made = made
        self.path, self.data, self.metrics = path, path / "data", path / "metrics.jsonl"
        self.own_base = self.data / "base-checkpoint"
        self._lock = ExitStack()
        if self._lock.enter_context(locked(path, path / LOCK)) is False:
            self._lock.close()
            raise UsageError(f"Another process is training in {path}. Stop it first.")

    @classmethod
    def create(cls, path: Path | None) -> RunFolder:
        path = path or _new_folder()
        try:
            path.mkdir(parents=True)
            made = True
        except FileExistsError:
            made = False
        except OSError as error:
            raise UsageError(f"Cannot make {path}: {error.strerror}. Change --out.") from None
        # Only now is it certain which folder the path means: it may go through "new/..".
        if (path / runs.RECORD).exists():
            with closing(cls(path)) as earlier:
                if earlier._has_begun():
                    raise UsageError(
                        f"{path} holds a run. Go on with --resume {path}, or change --out."
                    )
                earlier.discard()
        if not path.is_dir() or _other_files(path):
            raise UsageError(f"{path} exists already. Give --out a new or empty folder.")
        return cls(path, made)

    @classmethod
    def open(cls, path: Path) -> RunFolder:
        if not (path / runs.RECORD).is_file():
            advice = f"Name the folder that holds {runs.RECORD}."
            if path.is_file() or (path / "config.json").is_file():
                advice += " To start a new run from a model, use --init-from."
            raise UsageError(f"There is no run to resume in {path}. {advice}")
        folder = cls(path)
        for copy in map(path.joinpath, runs.LINKS):
            if not copy.exists() or is_link(copy):
                continue
            if not _is_copy_of_link(copy):
                folder.close()
                raise UsageError(f"{copy} is none of the run's checkpoints. Move or delete it.")
            remove(copy)  # It would go stale. The next commit makes the link again.
        return folder

    def close(self) -> None:
        self._lock.close()
        if self._made:
            with suppress(OSError):
                self.path.rmdir()  # This works only if it was discarded, and so is empty.

    def discard(self) -> None:
        """Undo ``create``, after a start that failed."""
        for name in _INITIAL_FILES:
            remove(self.path / name)

    def _has_begun(self) -> bool:
        """False only if the run was killed while reading its data, and holds nothing else."""
        with suppress(HarnessError):
            progress = replace(read_run(self.path)[1], default_checkpoint="best")
            if progress == Progress() and _other_files(self.path) <= set(_INITIAL_FILES):
                return any(self.path.glob("checkpoints/*"))
        return True

    def commit(self, settings: TrainingSettings, progress: Progress) -> None:
        """Replace run.json, which makes the steps that it names the run's saves."""
        record = {"format": runs.FORMAT, "version": runs.VERSION}
        stored = runs.with_paths(asdict(settings), lambda name: relative(name, self.path))
        record |= {"folder": str(self.path.resolve())}
        record |= {"settings": stored, "progress": asdict(progress)}
        for name in ("checkpoints", "state"):
            (self.path / name).mkdir(exist_ok=True)
        with atomic_write(self.path / runs.RECORD) as file:
            file.write(json.dumps(record, indent=1).encode())
        sync(self.path)
        self._prune(progress)

    def model(self, step: int) -> Path:
        return runs.checkpoint_folder(self.path, step)

    def write_step(self, step: int, trainer: Trainer, data: Data, base: BaseRecord | None) -> None:
        """Write the files of a save. It counts only after ``commit``."""
        model, moments = self.model(step), self._moments_file(step)
        try:
            model.mkdir()
            if trainer.adapters and base:
                values = trainer.named(trainer.parameters)
                write_adapter(model, trainer.config, base.name, trainer.adapters, values)
                base.write(model)
                save_tokenizer(model, data.tokenizer)
            else:
                write_model(model, trainer.checkpoint(), data.tokenizer)
            if data.label_record:
                data.label_record.write(model)
            safetensors.numpy.save_file(_moments(trainer), moments)
            for path in (moments, moments.parent, model, model.parent):
                sync(path)
        except BaseException as error:
            remove(model)
            remove(moments)
            if isinstance(error, OSError | safetensors.SafetensorError):
                raise UsageError(
                    f"Cannot save in {self.path}: {error}. The previous save is intact: "
                    f"make room, then use --resume {self.path}."
                ) from error
            raise

    def read_moments(self, step: int, trainer: Trainer) -> None:
        path = self._moments_file(step)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name, view in _moments(trainer).items():
                    view[...] = file.get_tensor(name)
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"The optimizer's state, {path}, is missing or damaged ({error}). "
                "Restore it, or start a new run."
            ) from None

    def _moments_file(self, step: int) -> Path:
        return self.path / "state" / f"{self.model(step).name}.safetensors"

    def _prune(self, progress: Progress) -> None:
        """Point the links at their checkpoints, and delete the saves that nothing names."""
        named = {name: getattr(progress, field) for name, field in runs.LINKS.items()}
        kept = {name: self.model(step) for name, step in named.items() if step is not None}
        for name, model in kept.items():
            with suppress(OSError):  # Some file systems have no links, and none is needed.
                relink(self.path / name, model)
        if progress.saved_step is not None:
            kept["moments"] = self._moments_file(progress.saved_step)
        for folder in (self.path, self.path / "checkpoints", self.path / "state"):
            for path in set(folder.iterdir()) - set(kept.values()):
                if _SAVED_FILES.fullmatch(path.relative_to(self.path).as_posix()):
                    remove(path)


def read_run(path: Path) -> tuple[TrainingSettings, Progress]:
    record = runs.read_record(path)
    with reading_record(path):
        settings = msgspec.convert({**ABSENT_SETTINGS, **record["settings"]}, TrainingSettings)
        return settings, msgspec.convert(record["progress"], Progress)


@contextmanager
def reading_record(run: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise CheckpointError(
            f"{run / runs.RECORD} is damaged ({error}). Restore it, or start a new run."
        ) from None


def _other_files(run: Path) -> set[str]:
    """Return the names in a run's folder, other than its lock and what saves write."""
    names = {it.name for it in run.iterdir() if not _SAVED_FILES.fullmatch(it.name)}
    return {name for name in names if not (name.startswith(".") and name.endswith(LOCK))}


def _is_copy_of_link(copy: Path) -> bool:
    """Copying or zipping turns a link into its folder, or into a file that names that."""
    if copy.is_file():
        return starts_with(copy, b"checkpoints/")
    names = [it.relative_to(copy) for it in copy.rglob("*") if it.is_file()]
    return not names or any(
        len(filecmp.cmpfiles(copy, saved, names, shallow=False)[0]) == len(names)
        for saved in copy.parent.glob("checkpoints/*")
    )


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if number == 1 else f"{stamp}-{number}" for number in itertools.count(1))
    return next(Path("runs", name) for name in names if not Path("runs", name).exists())


def _moments(trainer: Trainer) -> dict[str, Buffer]:
    """Return views of the optimizer's tensors, by their names in the state file."""
    buffers = {"first": trainer.first_moments, "second": trainer.second_moments}
    state = {
        f"{kind}.{name}": view
        for kind, buffer in buffers.items()
        for name, view in trainer.named(buffer).items()
    }
    if family_of(trainer.config).gain_offset:  # The model's file holds gain - 1, which is rounded.
        views = trainer.named(trainer.parameters).items()
        state |= {f"exact.{n}": view for n, view in views if trainer.specs[n].role == "gain"}
    return state
