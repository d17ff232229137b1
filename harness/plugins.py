"""Finds backends, in installed plugins or in a file, chooses one, and opens models on it."""

from __future__ import annotations

import copyreg
import functools
import math
import os
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint, Config
from harness.contracts import WEIGHT_BYTES, Backend, CacheType, Engine, Options
from harness.encoder import Encoder
from harness.errors import BackendError, UsageError
from harness.files.paths import expand_user
from harness.formats.seeded import seeded_checkpoint
from harness.hookspecs import load_plugin
from harness.system.machine import available_bytes, thread_count
from harness.tasks import wrong_task
from harness.trainer import Trainer

# An installed backend's name, the path of a Python file that defines one, or an instance.
# A file is executed, so a choice must come from the user, and never from stored data.
BackendChoice = str | os.PathLike[str] | Backend


@functools.cache
def installed() -> Registry:
    """Return the registry of the installed plugins, which are loaded on the first call."""
    return Registry(metadata.entry_points(group="harness"))


class Registry:
    """The backends, peers and probes of some plugins. A broken plugin goes in ``failures``."""

    def __init__(self, entry_points: Iterable[metadata.EntryPoint]) -> None:
        self.backends: dict[str, Backend] = {}  # most preferred first
        self.failures: dict[str, str] = {}
        self.warnings: dict[str, str] = {}  # about plugins that did load
        self._managers: dict[str, pluggy.PluginManager] = {}
        for entry_point in entry_points:
            try:
                self._register(entry_point)
            except (Exception, SystemExit) as error:
                self.failures[entry_point.name] = f"{type(error).__name__}: {error}"

    def _register(self, entry_point: metadata.EntryPoint) -> None:
        manager, used, warning = load_plugin(entry_point)
        backends = list(self.backends.values())
        for offered in manager.hook.harness_backends():
            for backend in offered:
                if not isinstance(backend, Backend):
                    raise TypeError(f"harness_backends gave {backend!r}, not a Backend instance")
                if any(backend.name == other.name for other in backends):
                    raise ValueError(f"another plugin already offers a backend {backend.name!r}")
                backends.append(backend)
        if warning:
            self.warnings[entry_point.name] = warning
        elif used == ["harness_backends"] and len(backends) == len(self.backends):
            self.warnings[entry_point.name] = "harness_backends gave none. Return [YourBackend()]."
        backends.sort(key=lambda backend: (-backend.priority, backend.name))
        self.backends = {backend.name: backend for backend in backends}
        self._managers[entry_point.name] = manager

    def peers(self) -> list[Any]:
        return self._collect("harness_peers")

    def probes(self) -> list[Any]:
        return self._collect("harness_probes")

    def _collect(self, hook: str) -> list[Any]:
        found = []
        for plugin, manager in self._managers.items():
            try:
                found += [each for offered in getattr(manager.hook, hook)() for each in offered]
            except (Exception, SystemExit) as error:
                self.failures[plugin] = f"{type(error).__name__}: {error}"
        return found

    def backend(
        self, choice: BackendChoice | None = None, needs: frozenset[str] = frozenset()
    ) -> Backend:
        """Return the chosen backend, or else the most preferred one with the features ``needs``."""
        if choice is None:
            for backend in self._able_to_run(needs):
                return backend
            what = f"a model with {_listed(needs)} " if needs else ""
            raise BackendError(f"No backend can run {what}here. `harness backends` says why.")
        if isinstance(choice, str | os.PathLike):
            name = os.fspath(choice)
            backend = backend_in_file(name) if name.endswith(".py") else self._named(name)
        else:
            backend = _checked(choice)
        if reason := backend.unavailable():
            raise BackendError(f"The backend {backend.name} cannot run here: {reason}")
        return backend

    def _named(self, name: str) -> Backend:
        if name not in self.backends:
            failures = "".join(
                f" The plugin {plugin} failed to load ({why})."
                for plugin, why in self.failures.items()
            )
            raise BackendError(
                f"There is no backend {name!r}. Choose from {', '.join(self.backends)}, "
                f"or give the path of a .py file.{failures}"
            )
        return self.backends[name]

    def backend_for(self, checkpoint: Checkpoint, choice: BackendChoice | None = None) -> Backend:
        """As ``backend``, but a quantised model defaults to a backend that keeps it quantised."""
        needs = checkpoint.config.features
        if choice is not None or not _is_quantised(checkpoint):
            return self.backend(choice, needs)
        types = {tensor.packed.type for tensor in checkpoint.tensors.values() if tensor.packed}
        for backend in self._able_to_run(needs):
            if types and types.issubset(backend.packed_types):
                return backend
        return self.quickest_backend(needs)

    def quickest_backend(self, needs: frozenset[str]) -> Backend:
        """Return the most preferred int8 backend that has these features, or else the default."""
        for backend in self._able_to_run(needs):
            if backend.precision == "int8":
                return backend
        return self.backend(None, needs)

    def draft_of(self, engine: Engine, room: int) -> Engine | None:
        """Return a self-draft model of the engine, from the first backend that offers one."""
        for backend in self.backends.values():
            if type(backend).draft_of is not Backend.draft_of:
                with suppress(Exception):  # a request is running, and can go on without a draft
                    draft = None if backend.unavailable() else backend.draft_of(engine, room)
                    if draft:
                        return draft
        return None

    def with_hidden_states(self, needs: frozenset[str]) -> Backend | None:
        """Return the most preferred backend that gives them. Only a loaded engine can tell."""
        tiny = seeded_checkpoint(Config(32, 32, 1, 1, 1, vocab_size=32, seq_len=1))
        for backend in self._able_to_run(needs):
            with suppress(BackendError), backend.load(tiny, Options()) as engine:
                if engine.gives_hidden_states:
                    return backend
        return None

    def training_backend(
        self, choice: BackendChoice | None = None, needs: frozenset[str] = frozenset()
    ) -> Backend:
        """Return the chosen backend, or else the most preferred one that can train this model."""
        able = [each for each in self.backends.values() if each.trains and not each.unavailable()]
        fitting = [each for each in able if needs.issubset(each.training_features)] or able
        backend = fitting[0] if choice is None and fitting else self.backend(choice)
        if not backend.trains:
            raise BackendError(
                f"The backend {backend.name} cannot train. "
                f"These can: {', '.join(each.name for each in able) or 'none here'}."
            )
        return backend

    def _able_to_run(self, needs: frozenset[str]) -> Iterator[Backend]:
        for backend in self.backends.values():
            if needs.issubset(backend.features) and backend.unavailable() is None:
                yield backend


def backend_in_file(path: str) -> Backend:
    """Run a Python file, and return the one backend that it defines."""
    file = expand_user(path).absolute()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise BackendError(
            f"Cannot read the backend file {path}: {error.strerror}. Check the path."
        ) from None
    try:
        return _run_file(file, source)
    except BackendError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        where = f" at line {lines[-1]}" if lines else ""
        raise BackendError(
            f"The backend file {path} failed to load{where}. {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _run_file(file: Path, source: bytes) -> Backend:
    """The source is part of the cache's key, so a file runs again only once it has changed."""
    module = ModuleType(f"harness_backend_{zlib.crc32(bytes(file)):08x}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    if str(file.parent) not in sys.path:  # It may import the modules beside it.
        sys.path.append(str(file.parent))
    with redirect_stdout(sys.stderr):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        backend = _only_backend(module, file)
    backend.file = str(file)
    if type(backend).__module__ == module.__name__:  # A child process cannot import that name.
        copyreg.pickle(type(backend), lambda _: (backend_in_file, (str(file),)))
    return backend


def _only_backend(module: ModuleType, file: Path) -> Backend:
    """Return what the module's hook gives, or without one, an instance of its own Backend."""
    hook = getattr(module, "harness_backends", None)
    if callable(hook):
        found = list(hook() or ())
    else:
        classes = dict.fromkeys(it for it in vars(module).values() if isinstance(it, type))
        found = [
            it for it in classes if issubclass(it, Backend) and it.__module__ == module.__name__
        ]
    if not found:
        raise BackendError(
            f"{file} defines no backend. Subclass harness.contracts.Backend in it, and if it has "
            "harness_backends(), return [YourBackend()] from that."
        )
    if len(found) > 1:
        names = ", ".join(getattr(it, "__name__", type(it).__name__) for it in found)
        raise BackendError(
            f"{file} defines several backends: {names}. Keep one, or choose with "
            "`def harness_backends(): return [YourBackend()]`."
        )
    return _checked(found[0] if callable(hook) else found[0]())


def _checked(backend: object) -> Backend:
    if not isinstance(backend, Backend):
        raise BackendError(
            f"{backend!r:.80} is not a Backend instance. Give one, as in YourBackend()."
        )
    if not isinstance(getattr(backend, "name", None), str):
        raise BackendError(
            f'The backend {type(backend).__name__} needs a name, as in name = "mine".'
        )
    return backend


def argument_for(backend: Backend) -> str:
    """Return the value of ``--backend`` that gives this backend in another process."""
    return backend.file or backend.name


def open_engine(backend: Backend, checkpoint: Checkpoint, options: Options) -> Engine:
    """Load a model, unless the backend lacks a feature and would compute it as a plain Llama."""
    require_decoder(checkpoint.config)
    _require(backend, "run", checkpoint.config.features, "features")
    return backend.load(checkpoint, options)


def open_draft(draft: Checkpoint, threads: int) -> tuple[Engine, float]:
    """Load a draft model, and return it with the size of its weights in bytes.

    It runs on an int8 backend if there is one, since its errors cannot reach the text.
    """
    backend = installed().quickest_backend(draft.config.features)
    size, free = draft.config.n_parameters * WEIGHT_BYTES[backend.precision], available_bytes()
    if size > free:
        raise UsageError(
            f"The draft needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free. "
            "Leave it out, or free some memory."
        )
    return open_engine(backend, draft, Options(threads=threads)), size


def open_encoder(backend: Backend, checkpoint: Checkpoint, options: Options) -> Encoder:
    _require(backend, "run", checkpoint.config.features, "features")
    return backend.encoder(checkpoint, options)


def require_decoder(config: Config) -> None:
    if config.encoder:
        raise wrong_task(config.task, "generate")


def open_trainer(backend: Backend, checkpoint: Checkpoint, options: Options) -> Trainer:
    """Start a trainer, unless the backend lacks a training feature that the model needs."""
    require_decoder(checkpoint.config)
    needs = training_needs(checkpoint.config.features, options.adapters)
    _require(backend, "train", needs, "training_features")
    return backend.trainer(checkpoint, options)


def options_for(backend: Backend, threads: int | None, cache: CacheType = "float32") -> Options:
    """Return the user's options, checked against the backend and the machine."""
    if cache not in backend.cache_types:
        raise BackendError(
            f"The backend {backend.name} has no {cache} cache, only "
            f"{' and '.join(backend.cache_types)}. Choose that, or another backend."
        )
    return Options(threads=thread_count(threads), cache=cache)


def training_needs(features: frozenset[str], adapters: Adapters | None) -> frozenset[str]:
    return features | {"lora"} if adapters else features


def _is_quantised(checkpoint: Checkpoint) -> bool:
    """True if most of the layers' weights are quantised. Odd-sized matrices often are not."""
    quantised = total = 0
    for name, spec in checkpoint.config.tensor_specs().items():
        if spec.role == "matrix":
            tensor, size = checkpoint.tensors[name], math.prod(spec.shape)
            quantised += size if tensor.is_dequantised or tensor.dtype == "int8" else 0
            total += size
    return 2 * quantised > total


def _require(backend: Backend, action: str, needs: frozenset[str], attribute: str) -> None:
    if missing := needs.difference(getattr(backend, attribute)):
        able = [
            name
            for name, other in installed().backends.items()
            if needs.issubset(getattr(other, attribute)) and not other.unavailable()
        ]
        raise BackendError(
            f"The backend {backend.name} cannot {action} a model with {_listed(missing)}. "
            + (f"These backends can: {', '.join(able)}." if able else "No backend here can.")
        )


def _listed(features: frozenset[str]) -> str:
    return " and ".join(sorted(features))
