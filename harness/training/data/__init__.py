"""From text to batches: files -> documents -> a cache of tokens -> windows."""

from harness.training.data.preparing import Data, prepare
from harness.training.data.settings import DataSettings

__all__ = ["Data", "DataSettings", "prepare"]
