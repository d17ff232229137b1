"""The settings that a family has beyond Llama's, in config.json and in GGUF's metadata.

Each module translates one family's to and from a Config. ``architectures.py`` lists them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from harness.checkpoint import Config
from harness.formats.settings import Settings

Fields = dict[str, Any]  # of Config


class Dialect:
    """A family with no settings of its own. Subclasses override what differs.

    A writer may be given a model of another family. It need not notice, because the caller reads
    the settings back and compares the result.
    """

    refused_keys: tuple[str, ...] = ()  # These must be null, false or zero in config.json.
    own_keys: tuple[str, ...] = ()  # It implements these keys, which other families refuse.

    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        """Return the keys that all families share, where this one spells or derives them."""
        return {}

    def read_hf(self, settings: Settings) -> Fields:
        return {}

    def write_hf(self, config: Config) -> dict[str, Any]:
        return {}

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        """Return a Llama's value for each shared key that ``read_gguf`` interprets itself."""
        return {}

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        """``config`` follows from the shared keys. ``tensors`` has names such as ``attn_gate``."""
        return {}

    def write_gguf(self, config: Config) -> dict[str, Any]:
        return {}

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        """Name whatever llama.cpp would compute wrongly, or refuse to load, in this model."""
        yield from ()
