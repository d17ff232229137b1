"""Finds the installed plugins, and chooses among their backends."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib import metadata
from typing import TYPE_CHECKING, Any

import pluggy

from harness import hookspecs
from harness.contracts import Backend, CacheType, Options
from harness.errors import BackendError
from harness.system.cores import thread_count

if TYPE_CHECKING:
    from harness.bench.contracts import Peer, Probe


class Registry:
    """What a set of plugins offers. A broken plugin is listed in ``failures`` and left out."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.backends: dict[str, Backend] = {}  # most preferred first
        self.failures: dict[str, str] = {}
        self._managers: dict[str, pluggy.PluginManager] = {}
        for entry_point in entry_points:
            try:
                self._register(entry_point)
            except (Exception, SystemExit) as error:
                self.failures[entry_point.name] = f"{type(error).__name__}: {error}"

    def _register(self, entry_point: metadata.EntryPoint) -> None:
        # A manager for each plugin, so that one's failure cannot hide another's results.
        manager = pluggy.PluginManager("harness")
        manager.add_hookspecs(hookspecs)
        manager.register(entry_point.load(), entry_point.name)
        manager.check_pending()
        backends = list(self.backends.values())
        for offered in manager.hook.harness_backends():
            for backend in offered:
                if not isinstance(backend, Backend):
                    raise TypeError(f"harness_backends gave {backend!r}, not a Backend instance")
                if any(backend.name == other.name for other in backends):
                    raise ValueError(f"another plugin already offers a backend {backend.name!r}")
                backends.append(backend)
        backends.sort(key=lambda backend: (-backend.priority, backend.name))
        self.backends = {backend.name: backend for backend in backends}
        self._managers[entry_point.name] = manager

    def peers(self) -> list[Peer]:
        return self._collect("harness_peers")

    def probes(self) -> list[Probe]:
        return self._collect("harness_probes")

    def _collect(self, hook: str) -> list[Any]:
        found = []
        for plugin, manager in self._managers.items():
            try:
                found += [each for offered in getattr(manager.hook, hook)() for each in offered]
            except (Exception, SystemExit) as error:
                self.failures[plugin] = f"{type(error).__name__}: {error}"
        return found

    def backend(self, name: str | None = None) -> Backend:
        """The named backend, or else the most preferred one that can run here."""
        if name is None:
            for backend in self.backends.values():
                if backend.unavailable() is None:
                    return backend
            raise BackendError("No backend can run here. `harness backends` says why.")
        if name not in self.backends:
            failures = "".join(
                f" The plugin {plugin} failed to load ({why})."
                for plugin, why in self.failures.items()
            )
            raise BackendError(
                f"There is no backend {name!r}. Choose from {', '.join(self.backends)}.{failures}"
            )
        if reason := self.backends[name].unavailable():
            raise BackendError(f"The backend {name} cannot run here: {reason}")
        return self.backends[name]

    def training_backend(self, name: str | None = None) -> Backend:
        """The same, among the backends that can train."""
        able = [each for each in self.backends.values() if each.trains and not each.unavailable()]
        backend = able[0] if name is None and able else self.backend(name)
        if not backend.trains:
            raise BackendError(
                f"The backend {backend.name} cannot train. "
                f"These can: {', '.join(each.name for each in able) or 'none here'}."
            )
        return backend


def options_for(backend: Backend, threads: int | None, cache: CacheType = "float32") -> Options:
    """What the user asked for, checked against the backend and the machine."""
    if cache not in backend.cache_types:
        raise BackendError(
            f"The backend {backend.name} has no {cache} cache, only "
            f"{' and '.join(backend.cache_types)}. Choose that, or another backend."
        )
    return Options(threads=thread_count(threads), cache=cache)


@functools.cache
def installed() -> Registry:
    return Registry(metadata.entry_points(group="harness"))
