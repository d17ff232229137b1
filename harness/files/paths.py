"""Paths as users type them."""

from __future__ import annotations

import os
from pathlib import Path


def from_home(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded, which a shell does not do in ``--out=~/run``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
