"""The models of one server: finding one by name, and loading and unloading them within a budget.

Models that share weights, such as LoRA runs on one base, are loaded and unloaded together. While
loaded, they reserve their weights and a fixed share of the budget for KV caches.
"""

from __future__ import annotations

import asyncio
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness import plugins
from harness.adapters import LowRank
from harness.engine.scheduler import DEFAULT_MEMORY_SHARE
from harness.engine.speculative import SelfDraft
from harness.engine.turns import Turns
from harness.errors import UsageError
from harness.model import MemoryUse, Model
from harness.server.guards import Refusal
from harness.sources.model_files import ModelFiles
from harness.system.machine import available_bytes
from harness.tasks import Task, wrong_task

# All models are loaded at once if that leaves each a KV budget of the first number of tokens.
# Otherwise they take turns in memory, and each gets the second number if it can.
MIN_KV_TOKENS, USUAL_KV_TOKENS = 2048, 8192


class Limits(NamedTuple):
    parallel: int  # requests in one pass
    memory: int | None  # bytes for all weights and KV caches
    prefix_memory: int  # the most of a model's KV budget that finished requests may keep


@dataclass(eq=False)
class Base:
    """One set of weights."""

    files: ModelFiles
    weight_bytes: int  # with its adapters, and any self-draft model that may be built
    kv_bytes: int = 0  # An encoder has no KV cache.


class ServedModel:
    """A name that requests can give. All that it needs is on disk and open."""

    def __init__(
        self, name: str, files: ModelFiles, base: Base, updates: Mapping[str, LowRank] | None
    ) -> None:
        self.name = name.encode(errors="replace").decode()
        self.files, self.base, self.updates = files, base, updates
        self.task, self.config, self.tokenizer = files.task, files.config, files.tokenizer
        self.max_context: int | None = None  # known once it has been loaded


@dataclass
class _Loaded:
    """A base that is loaded, or is being loaded, and the models that have been made from it."""

    weights: Future[Model]
    models: dict[ServedModel, Future[Model]] = field(default_factory=dict)
    n_users: int = 0


class ModelPool:
    """Only the event loop uses it. One other thread loads and unloads, in the order asked for."""

    def __init__(
        self,
        files: Mapping[str, ModelFiles],
        backend: str | None,
        load: Callable[[ModelFiles], Model],
        limits: Limits,
    ) -> None:
        """``files`` are keyed by the names that the user gave, which requests may use too."""
        self._load, self._limits, self.turns = load, limits, Turns()
        self.served = _served_models(files, backend)
        self._by_name = dict(zip(files, self.served, strict=True))
        self._by_name |= {served.name: served for served in self.served}
        self.budget = _divide_budget(self.served, limits.memory)
        self.n_loads = 0
        self._loaded: OrderedDict[Base, _Loaded] = OrderedDict()  # least recently used first
        self._loader = ThreadPoolExecutor(1, "harness-load")
        self._admission, self._released = asyncio.Lock(), asyncio.Event()
        self._draining: Base | None = None  # It takes no new requests, so that it can be unloaded.

    @property
    def n_loaded(self) -> int:
        return len(self._loaded)

    @property
    def reserved(self) -> int:
        return sum(base.weight_bytes + base.kv_bytes for base in self._loaded)

    def is_loaded(self, served: ServedModel) -> bool:
        return served.base in self._loaded

    def kv_memory(self) -> MemoryUse:
        done = [it.weights for it in self._loaded.values() if it.weights.done()]
        uses = [it.result().memory_use() for it in done if not it.exception()]
        return MemoryUse(*map(sum, zip(MemoryUse(0, 0, 0), *uses, strict=True)))

    def find(self, name: object, task: Task | None) -> ServedModel:
        """Any name reaches a lone model. No name reaches the first that can do the task."""
        if len(self.served) == 1 or name in (None, ""):
            served = next((it for it in self.served if it.task == task), self.served[0])
        elif isinstance(name, str) and name in self._by_name:
            served = self._by_name[name]
        else:
            names = ", ".join(it.name for it in self.served)
            message = f"There is no model {name!r:.80}. This server has {names}."
            raise Refusal(404, message, "model", "model_not_found")
        if task not in (None, served.task):
            raise wrong_task(served.task, task)
        return served

    def load_now(self, served: ServedModel) -> Model:
        """Load a model before the event loop starts, on this thread so that Ctrl-C can stop it."""
        weights = Future[Model]()
        weights.set_result(self._load_base(served.base))
        self._loaded[served.base] = _Loaded(weights)
        return self._make_model(served, weights)

    @asynccontextmanager
    async def using(self, served: ServedModel) -> AsyncIterator[Model]:
        """The model, which is loaded if need be, and is not unloaded until the block ends."""
        base = served.base
        if base not in self._loaded or base is self._draining:
            async with self._admission:
                if base not in self._loaded:
                    await self._make_room(base.weight_bytes + base.kv_bytes)
                    self._loaded[base] = _Loaded(self._loader.submit(self._load_base, base))
        loaded = self._loaded[base]
        if served not in loaded.models:
            loaded.models[served] = self._loader.submit(self._make_model, served, loaded.weights)
        loaded.n_users += 1
        try:
            model = loaded.models[served]
            if not model.done():  # Other requests may be waiting for it, so it is never cancelled.
                await asyncio.shield(asyncio.wrap_future(model))
            yield model.result()
        finally:
            loaded.n_users -= 1
            self._loaded.move_to_end(base)
            if not loaded.n_users and loaded.weights.done() and loaded.weights.exception():
                del self._loaded[base]  # The next request tries again.
            self._released.set()

    async def _make_room(self, needed: int) -> None:
        """Unload idle models, least recently used first. If none is idle, wait for one."""
        try:
            while self.reserved + needed > self.budget:
                if idle := next((b for b, it in self._loaded.items() if not it.n_users), None):
                    self._loader.submit(_close, self._loaded.pop(idle).weights)
                    continue
                if self._draining not in self._loaded:
                    self._draining = next(iter(self._loaded))
                self._released.clear()
                await self._released.wait()
        finally:
            self._draining = None

    def _load_base(self, base: Base) -> Model:
        with self.turns.take(self._loader):
            model = self._load(base.files)
        if model.task == "generate":
            parallel, _, prefix_memory = self._limits
            model.share(
                parallel=parallel,
                memory=base.kv_bytes,
                prefix_memory=prefix_memory,
                turns=self.turns,
            )
        elif base.kv_bytes:
            model.embedder.limit_memory(base.kv_bytes)
        self.n_loads += 1
        return model

    def _make_model(self, served: ServedModel, weights: Future[Model]) -> Model:
        model = weights.result()
        if served.files is not served.base.files:
            model = model.adapted(served.files, served.updates, served.tokenizer)
        served.max_context = model.max_context
        return model


def _close(weights: Future[Model]) -> None:
    if not weights.exception():
        weights.result().close()


def _served_models(given: Mapping[str, ModelFiles], choice: str | None) -> list[ServedModel]:
    """Text generators with one base share its weights. Any other model's adapter is merged."""
    registry = plugins.installed()
    updates = {name: files.updates() if len(given) > 1 else None for name, files in given.items()}
    roots = {n: it.without_last_adapter() if updates[n] else it for n, it in given.items()}
    relatives = defaultdict[tuple[Path, ...], list[str]](list)
    for name, root in roots.items():
        relatives[tuple(path.resolve() for path in root.paths)].append(name)

    def base_of(files: ModelFiles, n_adapter_values: int = 0) -> Base:
        weights = registry.backend_for(files.checkpoint, choice).weight_bytes(files.checkpoint)
        draft = SelfDraft.most_bytes(files.config, weights) if files.task == "generate" else 0
        return Base(files, weights + draft + 4 * n_adapter_values)

    bases: dict[str, Base] = {}
    for names in relatives.values():
        root = roots[names[0]]
        can_share = len(names) > 1 and root.task == "generate"
        if can_share and registry.backend_for(root.checkpoint, choice).batches_adapters:
            sizes = (it.n_values for name in names for it in (updates[name] or {}).values())
            bases |= dict.fromkeys(names, base_of(root, sum(sizes)))
        else:
            bases |= {name: base_of(given[name]) for name in names}

    titles = {name: files.source.name or Path.cwd().name for name, files in given.items()}
    counts = Counter(titles.values())
    return [
        ServedModel(title if counts[title] == 1 else name, given[name], bases[name], updates[name])
        for name, title in titles.items()
    ]


def _divide_budget(served: list[ServedModel], memory: int | None) -> int:
    """Set each base's ``kv_bytes``, and return the budget.

    What all the weights leave is divided evenly. If that is too little, not all are loaded at once.
    """
    largest = max(served, key=lambda it: it.base.weight_bytes)
    most = largest.base.weight_bytes
    budget = memory or most + max(1, int((available_bytes() - most) * DEFAULT_MEMORY_SHARE))
    if most >= budget:
        raise UsageError(
            f"{largest.name} needs {most / 1e6:,.1f} MB for its weights, and the memory budget is "
            f"{budget / 1e6:,.1f} MB. Raise it with --memory."
        )
    bases = {it.base for it in served}
    decoders = [base for base in bases if not base.files.config.encoder]
    spare = budget - sum(base.weight_bytes for base in bases)
    for base in decoders:
        base.kv_bytes, cache_bytes = spare // len(decoders), base.files.config.cache_bytes
        if base.kv_bytes < cache_bytes(MIN_KV_TOKENS):
            base.kv_bytes = min(cache_bytes(USUAL_KV_TOKENS), budget - base.weight_bytes)
    return budget
