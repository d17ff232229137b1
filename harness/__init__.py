"""Run, train and benchmark small Llama models on a CPU."""

from harness.errors import HarnessError
from harness.hookspecs import hookimpl
from harness.model import Model, load

__all__ = ["HarnessError", "Model", "hookimpl", "load"]
