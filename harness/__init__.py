"""Run, train and benchmark small Llama models on a CPU."""

import importlib.util
from typing import TYPE_CHECKING

from harness.errors import (
    BackendError,
    CheckpointError,
    DownloadError,
    HarnessError,
    TokenizerError,
    UsageError,
)

if TYPE_CHECKING:
    from harness.conversion import convert
    from harness.engine.batch import Completion
    from harness.engine.choice import ChoiceResult
    from harness.engine.sequence import Sequence
    from harness.engine.stream import TextStream
    from harness.engine.turns import Turns
    from harness.hookspecs import hookimpl
    from harness.jobs.answers import answer_file
    from harness.jobs.vectors import embed_file
    from harness.loading import load
    from harness.model import Model
    from harness.training.api import train
    from harness.training.evaluation import evaluate

    __version__: str
else:
    _MODULES = {
        "ChoiceResult": "engine.choice",
        "Completion": "engine.batch",
        "Model": "model",
        "Sequence": "engine.sequence",
        "TextStream": "engine.stream",
        "Turns": "engine.turns",
        "answer_file": "jobs.answers",
        "convert": "conversion",
        "embed_file": "jobs.vectors",
        "evaluate": "training.evaluation",
        "hookimpl": "hookspecs",
        "load": "loading",
        "train": "training.api",
    }

    def __getattr__(name: str) -> object:
        """Import a name or a submodule on first use, so that a command imports only its own."""
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("llama-harness")
        if name in _MODULES:
            return getattr(importlib.import_module(f"harness.{_MODULES[name]}"), name)
        if name[:1].isalpha() and importlib.util.find_spec(f"harness.{name}"):
            return importlib.import_module(f"harness.{name}")
        raise AttributeError(f"module 'harness' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES, "__version__"})


__all__ = [
    "BackendError",
    "CheckpointError",
    "ChoiceResult",
    "Completion",
    "DownloadError",
    "HarnessError",
    "Model",
    "Sequence",
    "TextStream",
    "TokenizerError",
    "Turns",
    "UsageError",
    "answer_file",
    "convert",
    "embed_file",
    "evaluate",
    "hookimpl",
    "load",
    "train",
]
