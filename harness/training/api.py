"""``harness.train``: check a caller's data and settings, open the run, and train it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import plugins
from harness.data.readers import ignore
from harness.data.records import SCALARS, from_arrow
from harness.errors import UsageError
from harness.files.paths import expand_user
from harness.formats.notorch import is_notorch
from harness.sources.model_files import PathLike
from harness.system.machine import thread_count
from harness.training.data import OnProgress
from harness.training.loop import Ending, Run
from harness.training.metrics import Measurement
from harness.training.mpi import join
from harness.training.settings import DATASETS, checked_settings
from harness.training.setup import RunBuilder

Dataset = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]

_FILE_NAME = re.compile(r".{1,1000}\.(txt|md|jsonl?|ndjson|[ct]sv|parquet|gz)")


@dataclass(frozen=True, kw_only=True)
class TrainingResult(os.PathLike[str]):
    """The result of ``train``. It can be used as a path, so ``harness.load(result)`` works.

    Attributes:
        folder: The run's folder.
        step: The number of steps taken.
        total_steps: The number of steps planned. It is more if the run paused or stopped early.
        start_val_loss: The validation loss before training, or None if there is no validation.
        best_val_loss: The validation loss of the best checkpoint, or None.
        best_step: The step of the best checkpoint.
        notes: Notices about the run, such as how the data was read.
    """

    folder: Path
    step: int
    total_steps: int
    start_val_loss: float | None
    best_val_loss: float | None
    best_step: int | None
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    dataset: Dataset | None = None,
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    pause_at: int | None = None,
    threads: int | None = None,
    on_step: Callable[[Measurement], object] | None = None,
    **settings: Any,
) -> TrainingResult | None:
    """Train a new model, or fine-tune one. Under MPI, every rank but 0 gets None.

    After Ctrl-C, or an exception in ``on_step``, the run is saved before the exception is raised.

    Args:
        dataset: A path, a list of paths, or an iterable of strings or dicts, such as a Hugging Face
            dataset.
        out: The run's folder. The default is a new one under ``runs/``.
        resume: The folder of a run to continue.
        pause_at: Save and return after this step.
        threads: The most threads to use.
        on_step: It is called with a ``Measurement`` after each step.
        settings: The other flags of ``harness train``, with underscores, such as
            ``init_from="smollm2-135m"`` and ``lora=16``.
    """
    with open_run(settings | {"dataset": dataset}, out, resume, threads) as run:
        if run is None:
            return None
        if run.train(pause_at, on_step or ignore) is Ending.INTERRUPTED:
            raise KeyboardInterrupt
        return TrainingResult(
            folder=run.folder.path,
            step=run.progress.step,
            total_steps=run.total_steps,
            start_val_loss=run.progress.start_val_loss,
            best_val_loss=run.progress.best_val_loss,
            best_step=run.progress.best_step,
            notes=run.notes,
        )


@contextmanager
def open_run(
    settings: Mapping[str, Any],
    out: PathLike | None,
    resume: PathLike | None,
    threads: int | None,
    on_progress: OnProgress = ignore,
) -> Iterator[Run | None]:
    """Give a run that is ready to train. An MPI rank above 0 serves rank 0, and then gets None."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in settings.items()
        if value is not None
    }
    thread_count(threads)  # This checks it.
    with ExitStack() as stack:
        temporary = []
        for name in sorted(given.keys() & DATASETS):
            given[name], is_temporary = stack.enter_context(as_paths(given[name]))
            if is_temporary:
                temporary.append(name)
        backend = given.get("backend")
        if not isinstance(backend, str | None):  # The run can store only an instance's name.
            given["backend"] = plugins.installed().backend(backend).name
        given = checked_settings(given)
        group = stack.enter_context(join(threads, backend))
        if group is None:
            yield None
            return
        builder = RunBuilder(stack, group, on_progress, backend)
        folder, saved = (None if path is None else expand_user(path) for path in (out, resume))
        if saved is None or (saved.is_file() and is_notorch(saved)):
            yield builder.start(given, folder, temporary, notorch_file=saved)
        elif folder and folder.resolve() != saved.resolve():
            raise UsageError("A run goes on in its own folder. Leave out --out, or copy it.")
        elif temporary:
            raise UsageError("A run keeps the rows that it was given. Resume it without them.")
        else:
            yield builder.resume(given, saved)


@contextmanager
def as_paths(dataset: Dataset) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Give a data set's paths, and whether they are temporary: rows are written to a file.

    Strings are rows of text, unless all of them name files.
    """
    if isinstance(dataset, str | os.PathLike):
        yield (os.fspath(dataset),), False
        return
    is_iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if isinstance(dataset, Mapping | bytes) or hasattr(dataset, "iloc") or not is_iterable:
        raise UsageError(
            f"A data set is a path, several, or rows, not a {type(dataset).__name__}. "
            'Give a list of strings or dicts, such as a table\'s to_dict("records").'
        )
    paths: list[Any] = []
    rest: Iterator[Any] = iter(dataset)
    if hasattr(dataset, "features"):  # It is a Hugging Face dataset.
        rest = map(from_arrow, rest)
    for row in rest:
        if not _is_path(row):
            with TemporaryDirectory() as folder:
                file = Path(folder, "rows.jsonl")
                _write_rows(file, chain(paths, [row], rest))
                yield (str(file),), True
            return
        paths.append(row)
    if not paths:
        raise UsageError("The data set is empty. Give it paths or rows.")
    yield tuple(map(os.fspath, paths)), False


def _is_path(row: object) -> bool:
    if isinstance(row, str):
        return bool(row and (_FILE_NAME.fullmatch(row) or os.path.exists(expand_user(row))))  # noqa: PTH110
    return isinstance(row, os.PathLike)


def _write_rows(path: Path, rows: Iterable[object]) -> None:
    with path.open("w", encoding="ascii") as file:
        for number, row in enumerate(rows, 1):
            try:
                record = {"text": row} if isinstance(row, str) else row
                print(json.dumps(record, default=_as_json), file=file)
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"Row {number} must be a string or a dict of JSON ({error})."
                ) from None


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, SCALARS) else dict(value)
