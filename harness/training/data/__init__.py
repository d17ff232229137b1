"""From text to batches: files -> documents -> a cache of tokens -> windows.

Conversations go from files through the chat template to the same cache, and are rows as they are.
"""

from harness.training.data.batches import Data
from harness.training.data.preparing import prepare
from harness.training.data.settings import DataSettings

__all__ = ["Data", "DataSettings", "prepare"]
