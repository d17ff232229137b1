"""Run, train and benchmark small Llama models on a CPU."""

from harness.errors import (
    BackendError,
    CheckpointError,
    DownloadError,
    HarnessError,
    TokenizerError,
    UsageError,
)
from harness.generation.continuation import Completion
from harness.generation.sequence import Sequence
from harness.generation.stream import TextStream
from harness.hookspecs import hookimpl
from harness.model import Model, load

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
    "hookimpl",
    "load",
]
