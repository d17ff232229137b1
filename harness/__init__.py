"""Run, train and benchmark small Llama models on a CPU."""

from harness.errors import HarnessError
from harness.generation.continuation import Completion
from harness.generation.sequence import Sequence
from harness.generation.stream import TextStream
from harness.hookspecs import hookimpl
from harness.model import Model, load

__all__ = ["Completion", "HarnessError", "Model", "Sequence", "TextStream", "hookimpl", "load"]
