"""From text to batches: files -> documents -> a cache of tokens -> windows."""

from harness.training.data.batches import Data
from harness.training.data.preparing import prepare
from harness.training.data.settings import DataSettings

__all__ = ["Data", "DataSettings", "prepare"]
