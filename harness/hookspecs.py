"""The hooks that a plugin may implement. Plugins are found in the entry point group ``harness``."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from harness.contracts import Backend

if TYPE_CHECKING:
    from harness.bench.contracts import Peer, Probe

hookspec = pluggy.HookspecMarker("harness")
hookimpl = pluggy.HookimplMarker("harness")


@hookspec
def harness_backends() -> Iterable[Backend]:
    """The backends that this plugin offers.

    Every command that loads a model calls this, so leave JITs and native libraries to
    ``Backend.load``. Include a backend that cannot run here: ``harness backends`` shows why.
    """
    raise NotImplementedError


@hookspec
def harness_peers() -> Iterable[Peer]:
    """Other Llama runners for ``harness bench`` to time. Only that command calls this."""
    raise NotImplementedError


@hookspec
def harness_probes() -> Iterable[Probe]:
    """Ways to measure this machine's limits. ``harness bench`` keeps the highest reading."""
    raise NotImplementedError
