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
    from harness.engine.sequence import Sequence
    from harness.engine.stream import TextStream
    from harness.hookspecs import hookimpl
    from harness.model import Model, load
    from harness.training.api import train
    from harness.training.evaluation import evaluate
else:
    _MODULES = {
        "Completion": "engine.batch",
        "Model": "model",
        "Sequence": "engine.sequence",
        "TextStream": "engine.stream",
        "convert": "conversion",
        "evaluate": "training.evaluation",
        "hookimpl": "hookspecs",
        "load": "model",
        "train": "training.api",
    }

    def __getattr__(name: str) -> object:
        """Import a name or a submodule on first use, so that a command imports only its own."""
        if name in _MODULES:
            return getattr(importlib.import_module(f"harness.{_MODULES[name]}"), name)
        if name[:1].isalpha() and importlib.util.find_spec(f"harness.{name}"):
            return importlib.import_module(f"harness.{name}")
        raise AttributeError(f"module 'harness' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__all__ = [
    "BackendError",
    "CheckpointError",
    "Completion",
    "DownloadError",
    "HarnessError",
    "Model",
    "Sequence",
    "TextStream",
    "TokenizerError",
    "UsageError",
    "convert",
    "evaluate",
    "hookimpl",
    "load",
    "train",
]
