"""The settings of a training run, with their defaults, bounds and help. A run saves them all."""

# ruff: noqa: RUF009 (_option returns a dataclass field)

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from harness.adapters import Adapters
from harness.chat.template import BUILT_IN
from harness.checkpoint import Config
from harness.contracts import TrainingPrecision
from harness.data.readers import require_encoding
from harness.data.records import Columns
from harness.errors import CheckpointError, UsageError
from harness.files.paths import expand_user

# msgspec checks these bounds, in a caller's keywords and in run.json.
Count = Annotated[int, Meta(ge=1, le=2**62)]
Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
LoraRank = Annotated[int, Meta(ge=1, le=1024)]
Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]
Paths = str | tuple[str, ...] | None  # a file or a folder, or several

DOCUMENT_KINDS = ("file", "paragraph", "line")

# The fields' own defaults are llama2-notorch's, which suit a small text. The tables replace them.
LR, MOST_STEPS = 3e-4, 12_000
MUON = {"optimizer": "muon", "batch": 12, "schedule": "linear", "init": "scaled"}
MUON |= {"most_steps": 450, "order": "even", "precision": "auto"}
MUON_LR = 4e-3  # This is for the default --dim. A wider model gets less.
MUON_BYTES = 200_000  # Muon is the default from this size up. It would overfit a smaller text.
FINE_TUNING = {"optimizer": "adamw", "lr": 1e-4, "batch": 4, "order": "even"}
LORA_LR = 5e-4
# Without a data set, a small model learns something of the built-in text in two minutes.
DEMO = {"dim": 128, "layers": 4, "heads": 4, "ctx": 128, "batch": 4, "lr": 2e-3}
DEMO_MINUTES = 2.0

LENGTHS = {"steps", "epochs"}
DATASETS = {"dataset", "val_dataset"}
# A resume may change these. It may move the data too, whose tokens are then checked.
ADJUSTABLE = {*LENGTHS, *DATASETS, "minutes", "backend", "precision", "save_every", "log_every"}


def _option(default: Any, help: str, shown: str | None = None) -> Any:
    """Declare a field that ``harness train`` makes an option of. ``shown`` words its default."""
    return dataclasses.field(default=default, metadata={"help": help, "shown": shown})


@dataclass(frozen=True)
class DataSettings:
    """How to read the data, in training and in evaluation."""

    dataset: Paths = _option(
        None,
        "The training data: a file or folder of plain text, JSON, CSV or Parquet. May be repeated.",
    )
    val_dataset: Paths = _option(
        None, "Separate data for validation.", "a part of --dataset is held out"
    )
    no_holdout: bool = _option(False, "Train on all of the data, and measure no validation loss.")
    input_column: str | None = None
    output_column: str | None = None
    system: str | None = None  # for conversations that have no system message
    documents: str | None = _option(
        None, "How to divide plain text into documents.", "guessed from its layout"
    )
    encoding: str = _option("utf-8", "The text encoding of the data.")
    tokenizer: str = _option(
        "char", "`char` or `bpe:SIZE` to learn a tokenizer, or the path of an existing one."
    )
    template: str | None = None  # a chat template, in place of the tokenizer's
    order: Literal["random", "even"] = _option(
        "random",
        "How training windows are drawn from plain text: at random, or spread evenly so that "
        "few repeat before all of it is seen.",
    )
    data_rules: Literal[1, 2, 3] = 3  # A run keeps the version it began with: see data/versions.py.

    def __post_init__(self) -> None:
        if self.documents not in (None, *DOCUMENT_KINDS):
            raise UsageError(
                f"--documents is {self.documents!r}, but must be file, paragraph or line."
            )
        if "" in (*listed(self.dataset), *listed(self.val_dataset), self.tokenizer, self.template):
            raise UsageError(
                "--dataset, --val-dataset, --tokenizer and --template cannot be empty."
            )
        if self.no_holdout and self.val_dataset:
            raise UsageError("With --val-dataset nothing is held out. Leave out --no-holdout.")
        require_encoding(self.encoding)

    @property
    def columns(self) -> Columns:
        return Columns(self.input_column, self.output_column, self.system)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(DataSettings):
    """The field names are the keywords of ``harness.train`` and the flags of ``harness train``."""

    init_from: str | None = _option(
        None,
        "Fine-tune this model, with its shape and tokenizer. The defaults become --optimizer "
        "adamw, --batch 4, --lr 1e-4 (5e-4 with --lora), --ctx 512 at most, --order even, and "
        "three epochs.",
    )
    lora: LoraRank | None = _option(None, "Train only LoRA adapters of this rank, such as 16.")
    lora_alpha: Positive | None = _option(
        None, "LoRA's alpha. Adapters are scaled by alpha / rank.", "twice the rank"
    )
    dim: Count = _option(288, "The model's width.")
    layers: Count = _option(6, "The number of layers.")
    heads: Count = _option(6, "The number of attention (query) heads.")
    kv_heads: Count | None = _option(None, "The number of key/value heads.", "as many as --heads")
    multiple_of: Count = _option(
        32, "The feed-forward width is 8/3 of --dim, rounded up to a multiple of this."
    )
    ctx: Count = _option(256, "The context length in tokens. In a fine-tune, the longest example.")
    tied: bool = _option(False, "Tie the output projection to the input embedding.")

    steps: Count | None = _option(
        None,
        "Train for exactly this many steps.",
        f"up to {MOST_STEPS:,}, or {MUON['most_steps']} with Muon",
    )
    epochs: Positive | None = _option(None, "Train for this many passes over the data.")
    most_steps: Count = MOST_STEPS  # the limit for a run that is given no length
    minutes: Positive | None = _option(
        None,
        "Stop after this many minutes. Without --steps or --epochs, the learning-rate "
        "schedule is fitted to the time.",
    )
    batch: Count = _option(1, "Sequences in a batch, over all MPI ranks together.")
    accumulate: Count = _option(1, "Accumulate gradients over this many batches in each step.")
    seed: Whole = _option(
        0, "The random seed for initial weights, batches and the validation split."
    )

    optimizer: Literal["chuck", "adamw", "muon"] = _option(
        "chuck",
        "The optimizer. For a new model, muon and chuck bring their own defaults.",
        "muon for 200 kB of data or more, else chuck",
    )
    lr: Positive = _option(LR, "The peak learning rate.", f"{LR}, or {MUON_LR} with Muon")
    schedule: Literal["cosine", "linear"] = _option(
        "cosine", "How the learning rate decays: cosine to a tenth of its peak, or linear to 0."
    )
    init: Literal["xavier", "scaled"] = _option(
        "xavier", "How a new model is initialised. `scaled` starts each layer's output small."
    )
    warmup: Whole | None = _option(
        None, "The steps of learning-rate warm-up.", "a tenth of the steps"
    )
    clip: NotNegative = _option(1.0, "Clip the gradient to this norm. 0 turns clipping off.")
    weight_decay: NotNegative = _option(0.1, "Weight decay, for AdamW and Muon.")
    chuck_freeze: bool = _option(
        False, "Let Chuck freeze tensors with small gradients for good, as llama2-notorch does."
    )
    chuck_noise: bool = _option(
        False, "Let Chuck add noise to the weights when the loss is flat, as llama2-notorch does."
    )

    backend: str | None = None
    precision: Literal[TrainingPrecision, "auto"] = _option(
        "float32",
        "The precision of the inputs of matrix products. auto is bf16 where the CPU and "
        "backend support it.",
    )
    eval_every: Count | None = _option(None, "Steps between validations.", "50 to 250")
    save_every: Count = _option(
        1000, "Steps between saves and samples. A new best is always saved."
    )
    log_every: Count = _option(100, "Steps between lines of progress.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise UsageError(f"{flag(name)} must be a finite number.")
        if self.steps and self.epochs:
            raise UsageError("Give --steps or --epochs, not both.")
        if self.lora and self.init_from is None:
            raise UsageError("--lora adapts an existing model. Name it with --init-from.")
        if self.lora_alpha is not None and not self.lora:
            raise UsageError("--lora-alpha needs --lora.")
        if self.optimizer != "chuck" and (self.chuck_freeze or self.chuck_noise):
            raise UsageError("--chuck-freeze and --chuck-noise need --optimizer chuck.")

    @classmethod
    def for_new_run(cls, given: Mapping[str, Any], n_bytes: int = 0) -> TrainingSettings:
        """Fill in the defaults that suit a run on ``n_bytes`` of data."""
        optimizer = given.get("optimizer")
        if optimizer is None and (given.get("chuck_freeze") or given.get("chuck_noise")):
            optimizer = "chuck"
        defaults: dict[str, Any] = {}
        if "init_from" in given:
            defaults |= FINE_TUNING
            if "lora" in given:
                defaults["lr"] = LORA_LR
        elif optimizer == "muon" or (n_bytes >= MUON_BYTES and optimizer != "chuck"):
            defaults |= MUON | {"lr": MUON_LR * min(1, cls.dim / given.get("dim", 1))}
        if optimizer:
            defaults["optimizer"] = optimizer
        if "dataset" not in given:
            defaults |= DEMO | {"minutes": None if given.keys() & LENGTHS else DEMO_MINUTES}
        settings = cls(**defaults | _with_absolute_paths(given))
        if "weight_decay" in given and settings.optimizer == "chuck":
            raise UsageError("Chuck has no weight decay. Add --optimizer adamw.")
        return settings

    def resumed(self, given: Mapping[str, Any]) -> TrainingSettings:
        """Apply the settings given to a resume, and refuse any that would make another run."""
        given = _with_absolute_paths(given)
        if given.keys() & LENGTHS:  # A new length replaces the earlier length or time limit.
            given = dict.fromkeys([*LENGTHS, "minutes"]) | given
        current = vars(self) | {"kv_heads": self.kv_heads or self.heads}
        for name in given.keys() - ADJUSTABLE:
            is_moved_base = name == "init_from" and self.lora
            if given[name] != current[name] and not is_moved_base:
                was = "unset" if current[name] is None else current[name]
                raise UsageError(
                    f"The run was started with {flag(name)} {was}, and cannot go "
                    f"on with {given[name]}. Leave the flag out, or start a new run."
                )
        return dataclasses.replace(self, **given)

    @property
    def adapters(self) -> Adapters | None:
        return Adapters(self.lora, self.lora_alpha or 2 * self.lora) if self.lora else None

    @property
    def global_batch(self) -> int:
        """The rows of one optimizer step, over all ranks."""
        return self.batch * self.accumulate

    def config(self, vocab_size: int, context: int) -> Config:
        """Return the shape of a new model."""
        hidden_dim = feed_forward_width(self.dim, self.multiple_of)
        heads = self.heads, self.kv_heads or self.heads
        try:
            return Config(self.dim, hidden_dim, self.layers, *heads, vocab_size, context, self.tied)
        except CheckpointError as error:
            raise UsageError(f"{error} Change --dim, --heads, --kv-heads or --layers.") from None


TYPES = get_type_hints(TrainingSettings, include_extras=True)


def checked_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a caller's keywords, checked against the fields' types and bounds."""
    checked = {}
    for name, value in given.items():
        if name not in TYPES:
            raise UsageError(f"There is no setting {name!r}. Choose from {', '.join(TYPES)}.")
        try:
            plain = value.item() if hasattr(value, "item") else value  # It may be NumPy's number.
            checked[name] = msgspec.convert(plain, TYPES[name])
        except msgspec.ValidationError as error:
            raise UsageError(f"{name} cannot be {value!r:.60} ({error}).") from None
    return checked


def feed_forward_width(dim: int, multiple_of: int) -> int:
    """Return 8/3 of ``dim``, rounded up to a multiple, as in Llama."""
    return -(-(8 * dim // 3) // multiple_of) * multiple_of


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(paths: Paths) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


def _with_absolute_paths(given: Mapping[str, Any]) -> dict[str, Any]:
    """Make the paths absolute, so that the run resumes from any working folder."""
    absolute = dict(given)
    for name in given.keys() & DATASETS:
        paths = tuple(os.path.normpath(expand_user(it).absolute()) for it in listed(given[name]))
        absolute[name] = paths[0] if len(paths) == 1 else paths
    keywords = {"tokenizer": ["char"], "init_from": [], "template": list(BUILT_IN)}
    for name in given.keys() & keywords.keys():
        path = expand_user(given[name])
        if given[name] not in ["", *keywords[name]] and path.exists():
            absolute[name] = os.path.normpath(path.absolute())
    return absolute
