"""Setting up a Run: its folder, model, data, trainer, optimizer and number of steps."""

from __future__ import annotations

import math
import re
import shutil
import traceback
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness import plugins
from harness.checkpoint import Checkpoint, Config, Tensor, TensorSpec
from harness.contracts import Backend, Options
from harness.errors import UsageError
from harness.formats import notorch, read_checkpoint
from harness.formats.huggingface import config_settings
from harness.formats.peft import rename_base
from harness.formats.seeded import uniform_tensor
from harness.sources.adapters import base_as_trained, stable_name
from harness.sources.model_files import ModelFiles
from harness.tokenizer.base import Tokenizer
from harness.trainer import Trainer
from harness.training.chuck import Chuck
from harness.training.data import OnProgress, prepare
from harness.training.data.batches import ChatData, Data
from harness.training.data.corpus import Corpus
from harness.training.data.versions import RULES
from harness.training.data.vocabulary import as_saved
from harness.training.loop import Run
from harness.training.lora import pin_base, prepare_adapters
from harness.training.memory import format_bytes, require_memory, stored_bytes
from harness.training.metrics import MetricsLog
from harness.training.mpi import ProcessGroup, require_precision
from harness.training.optimizers import AdamW, Muon, Optimizer
from harness.training.run_folder import Progress, RunFolder, read_run, reading_record
from harness.training.settings import (
    DATASETS,
    LENGTHS,
    MUON_BYTES,
    DataSettings,
    TrainingSettings,
    feed_forward_width,
    flag,
    listed,
)

FINE_TUNING_CONTEXT = 512  # unless the model's is shorter
FINE_TUNING_EPOCHS, MIN_FINE_TUNING_STEPS = 3, 50
# Steps may take this share of a time limit. The rest is for validation, saving and a margin.
TIME_FOR_STEPS = 0.8


@dataclass
class RunBuilder:
    """Its methods take only the settings that the user gave. ``stack`` closes what they open."""

    stack: ExitStack
    group: ProcessGroup
    on_progress: OnProgress
    backend: plugins.BackendChoice | None = None  # the one that the user gave

    def start(
        self,
        given: Mapping[str, Any],
        out: Path | None,
        temporary: Collection[str],
        notorch_file: Path | None,
    ) -> Run:
        """Start a run in a new folder. It keeps a copy of each data set named in ``temporary``."""
        settings, progress = _new_settings(given, notorch_file)
        folder = self.stack.enter_context(closing(RunFolder.create(out)))
        try:
            own: dict[str, Any] = {}
            for name in temporary:
                folder.data.mkdir(exist_ok=True)
                own[name] = _own_copy(name)
                shutil.copy(getattr(settings, name), folder.path / own[name])
            if settings.lora:
                own["init_from"] = pin_base(str(settings.init_from), folder.own_base)
            settings = replace(settings, **own)
            if not notorch_file:  # From here on, a killed run can be resumed.
                folder.commit(settings, progress)
            run = self._build(folder, settings, progress, notorch_file)
            folder.commit(settings, progress)
            if notorch_file:
                run.save()
                run.notes.append(
                    f"{notorch_file} holds no optimizer state, so the optimizer starts afresh."
                )
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They keep the token cache mapped.
            folder.discard()
            raise
        return run

    def resume(self, given: Mapping[str, Any], path: Path) -> Run:
        folder = self.stack.enter_context(closing(RunFolder.open(path)))
        settings, progress = read_run(folder.path)
        settings = settings.resumed(given)
        if settings.init_from is not None and _has_length(given):
            progress.default_checkpoint, progress.min_steps = "latest", 0
        weights = None if progress.saved_step is None else folder.model(progress.saved_step)
        run = self._build(folder, settings, progress, weights)
        if run.base:  # It has been checked, but may have moved, so the checkpoints name it again.
            name = str(settings.init_from)
            name = pin_base(base_as_trained(name, weights) if weights else name, folder.own_base)
            run.settings, run.base.name = replace(settings, init_from=name), stable_name(name)
            for step in {progress.saved_step, progress.best_step}:
                if step is not None:
                    rename_base(folder.model(step), run.base.name)
        folder.commit(run.settings, progress)  # This also clears away a save that was cut short.
        return run

    def _build(
        self,
        folder: RunFolder,
        settings: TrainingSettings,
        progress: Progress,
        weights: Path | None,
    ) -> Run:
        """``weights`` is the saved model to go on from, if there is one."""
        group = self.group
        checkpoint, tokenizer = _existing_model(settings, weights, folder.path)
        backend, options = _choose_backend(self.backend, settings, checkpoint, group)
        frozen = stored_bytes(checkpoint) if checkpoint and settings.lora else 0
        # A bad shape, or one that is too large for any data, is refused before the data is read.
        smallest = checkpoint.config if checkpoint else settings.config(vocab_size=1, context=1)
        require_memory(settings, smallest, 1, group.ranks, frozen)

        data = _load_data(folder, settings, progress, tokenizer, self.on_progress)
        if checkpoint is None:
            config = settings.config(data.tokenizer.vocab_size, data.context)
            checkpoint = initial_checkpoint(config, settings.seed, settings.init)
        needed = require_memory(settings, checkpoint.config, data.longest_row, group.ranks, frozen)
        trainer = self.stack.enter_context(_open_trainer(backend, checkpoint, options))
        base = prepare_adapters(trainer, checkpoint, settings, weights) if settings.lora else None
        group.start(trainer, backend, options)
        optimizer = _optimizer(settings, trainer, group.threads)
        if progress.saved_step is not None and progress.optimizer is not None:
            folder.read_moments(progress.saved_step, trainer)
            with reading_record(folder.path):
                optimizer.restore(progress.optimizer)

        log = MetricsLog(folder.metrics, progress.saved_step or 0)
        self.stack.callback(log.close)
        run = Run(
            settings, progress, folder, log, data, backend, options, trainer, optimizer, group, base
        )
        run.notes += [*data.notes, f"Memory needed: about {format_bytes(needed)}."]
        if settings.global_batch < len(group.ranks):
            run.notes.append(
                f"The {len(group.ranks)} ranks share a batch of {settings.global_batch}, so some "
                f"have nothing to do. Make --batch a multiple of {len(group.ranks)}."
            )
        _set_total_steps(run)
        return run


def initial_checkpoint(config: Config, seed: int, rule: str = "xavier") -> Checkpoint:
    """Return a new model, with norm gains of 1, biases of 0, and uniformly random matrices.

    "xavier" is llama2-notorch's rule. "scaled" lets the embedding outweigh the layers at first.
    """

    def tensor(name: str, spec: TensorSpec) -> Tensor:
        bound = 0.0 if spec.is_vector else math.sqrt(6 / sum(spec.shape))
        if rule == "scaled" and name.endswith((".wo", ".down")):
            bound /= math.sqrt(2 * config.n_layers)
        elif rule == "scaled" and spec.role == "embedding" and not config.tied:
            bound = 1.0
        return uniform_tensor(name, spec.shape, seed, 1.0 if spec.role == "gain" else 0.0, bound)

    return Checkpoint(config, {n: tensor(n, spec) for n, spec in config.tensor_specs().items()})


def _new_settings(
    given: Mapping[str, Any], notorch_file: Path | None
) -> tuple[TrainingSettings, Progress]:
    if "init_from" in given and notorch_file:
        raise UsageError("Give --init-from or --resume, not both.")
    if "init_from" in given:
        progress = Progress(default_checkpoint="latest" if _has_length(given) else "best")
        return _fine_tuning_settings(given), progress
    if notorch_file:
        settings = _notorch_settings(given, notorch_file)
        return settings, Progress(step=notorch.steps_completed(notorch_file))
    n_bytes = 0
    if "dataset" in given:
        with suppress(UsageError):  # The fault is reported when the data is read.
            reading = DataSettings(encoding=given.get("encoding", DataSettings.encoding))
            n_bytes = Corpus(given["dataset"], reading).unpacked_size(MUON_BYTES)
    return TrainingSettings.for_new_run(given, n_bytes), Progress()


def _has_length(given: Mapping[str, Any]) -> bool:
    """A user who chooses a fine-tune's length wants its last checkpoint, not the best."""
    return bool(given.keys() & {*LENGTHS, "minutes"})


def _fine_tuning_settings(given: Mapping[str, Any]) -> TrainingSettings:
    name = given["init_from"]
    if "dataset" not in given:
        raise UsageError(f"Give --dataset: the text or conversations to train {name} on.")
    if re.fullmatch("char|bpe(:.*)?", given.get("tokenizer", "")):
        raise UsageError(f"{name} keeps its own vocabulary. Leave out --tokenizer.")
    config = ModelFiles(name).config
    config_settings(config, "float32")  # A model that could not be saved is refused now.
    context = given.get("ctx", min(FINE_TUNING_CONTEXT, config.seq_len))
    if context > config.seq_len:
        raise UsageError(f"{name} has a context of {config.seq_len:,} tokens. Lower --ctx.")
    return TrainingSettings.for_new_run({**given, **_shape(name, config, given), "ctx": context})


def _notorch_settings(given: Mapping[str, Any], file: Path) -> TrainingSettings:
    if "dataset" not in given:
        raise UsageError(f"{file} does not hold its vocabulary. Give its text with --dataset.")
    config = read_checkpoint(file).config
    if given.get("ctx", config.seq_len) != config.seq_len:
        raise UsageError(f"{file} has --ctx {config.seq_len}. Leave the flag out.")
    defaults = {"tokenizer": listed(given["dataset"])[0], "optimizer": "chuck"}
    fixed = _shape(file, config, given) | {"ctx": config.seq_len}
    return TrainingSettings.for_new_run({**defaults, **given, **fixed})


def _shape(name: object, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return an existing model's shape as settings. A flag that says otherwise is refused."""
    shape = {"dim": config.dim, "layers": config.n_layers, "heads": config.n_heads}
    shape |= {"kv_heads": config.n_kv_heads, "tied": config.tied}
    for setting, value in shape.items():
        if given.get(setting, value) != value:
            has = "a classifier of its own" if value is False else f"{flag(setting)} {value}"
            raise UsageError(f"{name} has {has}. Leave out {flag(setting)}.")
    multiple = given.get("multiple_of")
    if multiple and feed_forward_width(config.dim, multiple) != config.hidden_dim:
        raise UsageError(
            f"{name} has a feed-forward width of {config.hidden_dim}. Leave out --multiple-of."
        )
    return shape


def _own_copy(name: str) -> str:
    """Return where a run keeps rows that it was given in memory, relative to its folder."""
    return f"data/{name}.jsonl"


def _existing_model(
    settings: TrainingSettings, weights: Path | None, scratch: Path
) -> tuple[Checkpoint | None, Tokenizer | None]:
    """Return the weights and tokenizer to start from, or None for both if the model is new."""
    if weights:
        base = base_as_trained(str(settings.init_from), weights) if settings.lora else None
        checkpoint = ModelFiles(base).checkpoint if base else read_checkpoint(weights)
        source = weights if weights.is_dir() else Path(settings.tokenizer)
        load = RULES[settings.data_rules].load_tokenizer
        return checkpoint, load(source, checkpoint.config.vocab_size)
    if settings.init_from is None:
        return None, None
    is_named = settings.tokenizer != TrainingSettings.tokenizer
    files = ModelFiles(settings.init_from, settings.tokenizer if is_named else None)
    # A stored run that has saved nothing may have begun when its base was read as untied.
    checkpoint = files.checkpoint if settings.tied or settings.lora else files.checkpoint.untied()
    return checkpoint, as_saved(files.tokenizer, scratch, settings)


def _choose_backend(
    given: plugins.BackendChoice | None,
    settings: TrainingSettings,
    checkpoint: Checkpoint | None,
    group: ProcessGroup,
) -> tuple[Backend, Options]:
    """A run may come from anyone, so the backend that it stores must be an installed one."""
    registry = plugins.installed()
    if given is None and settings.backend not in (None, *registry.backends):
        raise UsageError(
            f"The run was trained on the backend {settings.backend!r:.200}, which is not "
            "installed. A file is run only if you name it: resume with --backend FILE or NAME."
        )
    features = checkpoint.config.features if checkpoint else frozenset()
    needs = plugins.training_needs(features, settings.adapters)
    backend = registry.training_backend(given or settings.backend, needs)
    precision = settings.precision
    if precision == "auto":  # Other ranks may have other CPUs.
        has_bf16 = "bf16" in backend.training_precisions() and len(group.ranks) == 1
        precision = "bf16" if has_bf16 else "float32"
    options = Options(
        threads=group.threads, training_precision=precision, adapters=settings.adapters
    )
    require_precision(backend, options)
    return backend, options


def _load_data(
    folder: RunFolder,
    settings: TrainingSettings,
    progress: Progress,
    tokenizer: Tokenizer | None,
    on_progress: OnProgress,
) -> Data:
    """Tokenise the data, check that a saved run was trained on it, and note it in ``progress``."""
    changes: dict[str, Any] = {
        name: str(folder.path / _own_copy(name))
        for name in DATASETS
        if getattr(settings, name) == _own_copy(name)
    }
    is_saved = progress.saved_step is not None
    if is_saved:  # The saved tokenizer holds the template, whose file may have changed or gone.
        changes["template"] = None
    wanted = replace(settings, **changes)
    data = prepare(wanted, folder.data, settings.ctx, settings.seed, on_progress, tokenizer)
    if is_saved and progress.data_fingerprint != data.fingerprint:
        raise UsageError(
            f"{' + '.join(listed(settings.dataset)) or 'The built-in text'} or the validation text "
            "is not what this run was trained on. Give the original with --dataset, or start a "
            "new run."
        )
    progress.data_fingerprint, progress.documents = data.fingerprint, data.documents
    progress.conversations = isinstance(data, ChatData)
    if not data.validates:  # Older runs stored the loss on training rows under these names.
        progress.start_val_loss = progress.best_val_loss = None
    return data


def _open_trainer(backend: Backend, checkpoint: Checkpoint, options: Options) -> Trainer:
    try:
        return plugins.open_trainer(backend, checkpoint, options)
    except MemoryError:
        raise UsageError(
            f"There is no room to train {checkpoint.config.n_parameters:,} parameters, at 16 "
            "bytes each. Choose a smaller model: lower --dim or --layers, or change --init-from."
        ) from None


def _optimizer(settings: TrainingSettings, trainer: Trainer, threads: int) -> Optimizer:
    if settings.optimizer == "muon":
        return Muon(trainer, settings.clip, settings.weight_decay, threads)
    if settings.optimizer == "adamw":
        return AdamW(trainer, settings.clip, settings.weight_decay)
    return Chuck(trainer, settings.clip, settings.chuck_freeze, settings.chuck_noise)


def _set_total_steps(run: Run) -> None:
    """Set the length of the learning-rate schedule. A resume keeps it unless given another."""
    settings, earlier = run.settings, run.progress.total_steps
    total = settings.steps or run.steps_for(settings.epochs or 0) or earlier or _default_steps(run)
    run.progress.total_steps = total
    if earlier and earlier != total:
        run.notes.append(
            f"The learning-rate schedule was {earlier:,} steps long, and is now refitted to "
            f"{total:,}. (--pause-at splits a run without changing it.)"
        )
    if (settings.warmup or 0) >= total:
        run.notes.append(
            f"--warmup {settings.warmup} takes all {total:,} steps, so the rate never reaches --lr."
        )
    if total < run.progress.step:
        raise UsageError(f"The run has already taken {run.progress.step:,} steps. Raise --steps.")


def _default_steps(run: Run) -> int:
    """A time limit becomes a number of steps once, so the weights never depend on the clock."""
    if run.settings.minutes is not None:
        seconds = 60 * run.settings.minutes
        step_seconds = run.step_seconds(patience=min(2, seconds / 50))
        return run.progress.step + max(1, int(TIME_FOR_STEPS * seconds / step_seconds))
    if run.settings.init_from is None:
        return run.settings.most_steps
    run.progress.min_steps = one_epoch = run.steps_for(1)
    usual = min(run.settings.most_steps, run.steps_for(FINE_TUNING_EPOCHS))
    return max(MIN_FINE_TUNING_STEPS, usual, one_epoch)
