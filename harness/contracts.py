"""The plugin interface: a Backend loads an Engine, which runs tokens through KV caches.

A backend may also offer a Trainer, whose contract is in ``harness.trainer``, and an Encoder, whose
contract is in ``harness.encoder``.

A backend writes the abstract methods, which are arithmetic alone. The concrete ones check
arguments, keep lengths, serialise threads and handle closing, the same way for every backend.
"""

from __future__ import annotations

import copy
import operator
import sys
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.adapters import Adapters, LowRank
from harness.checkpoint import Checkpoint, Config
from harness.encoder import Encoder
from harness.errors import BackendError, UsageError
from harness.system import machine
from harness.system.resources import Closable, SharedResource
from harness.trainer import Trainer

__all__ = [
    "Backend",
    "Cache",
    "CacheType",
    "Engine",
    "Feed",
    "Floats",
    "Options",
    "Precision",
    "Step",
    "TokenEngine",
    "TrainingPrecision",
    "TreeFeed",
    "Wanted",
]

Precision = Literal["float32", "int8"]
WEIGHT_BYTES: dict[Precision, float] = {"float32": 4, "int8": 1.125}  # at most, once loaded
MAX_SELF_DRAFT_SIZE = 0.6  # of the model's size: a larger self-draft model is too slow to pay
CacheType = Literal["float32", "float16"]
TrainingPrecision = Literal["float32", "bf16"]  # of the inputs of matrix products
Wanted = Literal["none", "last", "all"]  # the tokens of a feed whose logits are returned
# A number counts those tokens from the end. An array gets their hidden states instead: see Step.
FeedOutput = Wanted | int | NDArray[np.float32]


class TreeFeed(NamedTuple):
    """A feed whose tokens are a tree in depth-first order, for an engine that ``computes_trees``.

    A token whose position goes back replaces everything from there on, as after ``truncate``. So
    each token attends to its own ancestors, and the cache is left holding the last branch.
    """

    cache: Cache
    tokens: Sequence[int]
    n_logits: int  # counted from the end
    positions: Sequence[int]  # of each token. The first is the cache's length.


Feed = tuple["Cache", Sequence[int], FeedOutput] | TreeFeed
# Unless its maker sizes it, as the scheduler does, a KV cache starts with room for so many
# tokens. It grows by this factor when it is fed past that.
FIRST_POSITIONS, GROWTH = 4096 if machine.ARE_LAZY else 256, 4
Floats = Any  # contiguous float32 values behind the buffer protocol: array("f"), ndarray...


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to run a model. Fields may be added; a backend ignores those it has no use for."""

    threads: int = 1
    cache: CacheType = "float32"  # of keys and values; one of the backend's cache_types
    training_precision: TrainingPrecision = "float32"  # one of the backend's training_precisions
    adapters: Adapters | None = None  # train only these; it needs the training feature "lora"


class Backend(ABC):
    """One way to compute the model. Constructing it must import nothing heavy."""

    name: str
    summary: str
    precision: Precision = "float32"
    cache_types: tuple[CacheType, ...] = ("float32",)
    priority: int = 0  # the available backend with the highest is the default
    # The names in Config.features that it computes. It is never given a model that needs another.
    features: frozenset[str] = frozenset()
    training_features: frozenset[str] = frozenset()
    # The types of Tensor.packed that it computes as stored. It is the default for such a file.
    packed_types: frozenset[str] = frozenset()
    # No bit of its logits depends on how tokens are split into calls. Speculation needs that.
    chunk_invariant: bool = False
    batches_adapters: bool = False  # Its engines have ``load_adapter``.
    file: str | None = None  # The core sets this absolute path, if it came from a Python file.

    def unavailable(self) -> str | None:
        """Why the backend cannot run here and what to do about it, or None if it can."""
        return None

    def kernels(self) -> str | None:
        """The kernel set in use, if the backend has several."""
        return None

    @abstractmethod
    def load(self, checkpoint: Checkpoint, options: Options) -> Engine: ...

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        """The memory that ``load`` will take, which a server charges to its budget."""
        return int(checkpoint.config.loaded_parameters * WEIGHT_BYTES[self.precision])

    def draft_of(self, engine: Engine, room: int) -> Engine | None:
        """Optional: a self-draft model for any backend's engine, in at most ``room`` bytes.

        It is a coarser copy of the weights, and computes in that engine's own KV caches, past
        the positions that they hold.
        """
        return None

    def encoder(self, checkpoint: Checkpoint, options: Options) -> Encoder:
        """Load a BERT encoder. A backend that has the feature "encoder" writes this."""
        raise BackendError(f"The backend {self.name} cannot run an encoder.")

    def trainer(self, checkpoint: Checkpoint, options: Options) -> Trainer:
        """Optional: start training from these weights."""
        raise BackendError(f"The backend {self.name} cannot train.")

    def training_precisions(self) -> tuple[TrainingPrecision, ...]:
        """Those that its trainer offers on this CPU. Weights and sums are float32 in all."""
        return ("float32",)

    @property
    def trains(self) -> bool:
        return type(self).trainer is not Backend.trainer


@dataclass(slots=True)
class Step:
    """One sequence's part of a forward pass, already checked. Fields may be added."""

    state: Any  # from Engine.allocate. Whatever it holds from `position` on is stale.
    position: int  # of tokens[0]
    tokens: list[int]  # never empty
    n_logits: int  # logits are wanted for this many tokens, counted from the end
    # If this is set, n_logits is 0, and the engine fills it for the last n tokens. It is
    # contiguous, (n, n_layers + 1, dim): the input of each layer, then the final norm's output.
    hidden_states: NDArray[np.float32] | None = None
    adapter: Any = None  # from Engine.load_adapter, if the sequence has one
    # Lengths that these tokens reach, and from which the sequence may later have to go on.
    snapshots: Sequence[int] = ()


class Sampling(NamedTuple):
    temperature: float  # 0 is greedy
    top_p: float  # off unless it lies between 0 and 1


class Cost(NamedTuple):
    """What one kind of operation took, read from memory and computed."""

    seconds: float
    bytes: float = 0
    flops: float = 0


class Engine(SharedResource):
    """A loaded model. Calls from several threads take turns."""

    samples = False  # True if it has ``sample``
    gives_hidden_states = False  # True if ``compute`` fills Step.hidden_states
    # True if ``compute`` takes adjacent steps with the same state, and computes them as if in turn.
    computes_trees = False
    max_rewind = sys.maxsize  # So many of the tokens that were fed last can always be taken back.

    def __init__(self, config: Config) -> None:
        super().__init__("The model is closed. Load it again.")
        self.config = config
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()

    @abstractmethod
    def allocate(self, capacity: int) -> Any:
        """Storage for one sequence's keys and values. It is freed by dropping it."""

    @abstractmethod
    def compute(self, steps: Sequence[Step]) -> Floats:
        """Store the steps' keys and values, and return their logits in a fresh buffer."""

    def cache_bytes(self, positions: int) -> int:
        """The memory that ``allocate(positions)`` takes, which the scheduler charges for."""
        return self.config.cache_bytes(positions)

    def duplicate(self, state: Any, length: int) -> Any:
        """A copy that holds the first ``length`` positions. Used only without ``copy_prefix``."""
        return copy.deepcopy(state)

    def copy_prefix(self, source: Any, target: Any, length: int) -> None:
        """Optional: copy the first ``length`` positions into new storage of any capacity."""
        raise BackendError("This backend cannot copy a cache into one of another size.")

    def resume_point(self, state: Any, length: int) -> int:
        """The most of its first ``length`` tokens from which the storage can go on.

        Only a recurrent state gives fewer, since it can go back only to its snapshots.
        """
        return length

    def load_adapter(self, updates: Mapping[str, LowRank]) -> Any:
        """Optional: prepare LoRA updates of the layers' matrices, to be some steps' ``adapter``."""
        raise BackendError(
            "This backend cannot apply an adapter without merging it. Use c_ref or quant_int8, "
            "or give the adapter to harness.load."
        )

    def sample(self, logits: NDArray[np.float32], sampling: Sampling, uniform: float) -> int:
        """Optional: a faster ``harness.sampling.draw``. Any thread may call it at any time."""
        raise NotImplementedError

    def compute_and_sample(
        self, step: Step, sampling: Sampling, uniforms: Sequence[float], stop_ids: Collection[int]
    ) -> list[int]:
        """Feed the step's one token, ``sample`` the next, feed that, and so on.

        It returns a token for each random number, but ends early with a stop token or with -1.
        An engine may override this, to do it all in one native call.
        """
        tokens: list[int] = []
        for uniform in uniforms:
            logits = np.frombuffer(self.compute([step]), np.float32)
            tokens.append(self.sample(logits, sampling, uniform))
            if tokens[-1] < 0 or tokens[-1] in stop_ids:
                break
            step = replace(step, position=step.position + 1, tokens=tokens[-1:], snapshots=())
        return tokens

    def profile(self) -> AbstractContextManager[dict[str, Cost]]:
        """Optional: the cost of each kind of operation in a ``with`` block, once that has ended."""
        return nullcontext({})

    @property
    def resizes_caches(self) -> bool:
        return type(self).copy_prefix is not Engine.copy_prefix

    def new_cache(
        self, capacity: int | None = None, allocated: int | None = None, adapter: Any = None
    ) -> Cache:
        """An empty KV cache that can hold ``capacity`` tokens: by default, the whole context.

        If the engine can resize caches, memory is ``allocated`` for only so many at first. Every
        token of the cache is computed with the ``adapter``, which is from ``load_adapter``.
        """
        context = self.config.seq_len
        capacity = context if capacity is None else operator.index(capacity)
        if not 1 <= capacity <= context:
            raise UsageError(f"A cache holds from 1 to {context:,} tokens, not {capacity:,}.")
        size = min(capacity, allocated or FIRST_POSITIONS) if self.resizes_caches else capacity
        with self._lock:
            self._require_open()
            return Cache(self, self.allocate(size), capacity, [], size, adapter)

    def forward(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        """Append tokens to each cache, and return the wanted logits in order: (rows, vocab)."""
        with self._lock:
            self._require_open()
            steps, caches, rows = [], [], 0
            for feed in feeds:
                for step in self._checked_steps(feed):
                    steps.append(step)
                    caches.append(feed[0])
                    rows += step.n_logits
            if len(feeds) > 1 and len(set(caches)) < len(feeds):
                raise UsageError("A cache can be fed only once in one forward call.")
            logits = np.frombuffer(self.compute(steps) if steps else b"", np.float32)
            if logits.size != rows * self.config.vocab_size:
                raise BackendError(
                    f"The backend returned {logits.nbytes:,} bytes of logits, but {rows} rows "
                    f"of {self.config.vocab_size:,} float32 values were asked for."
                )
            for cache, step in zip(caches, steps, strict=True):
                cache.tokens[step.position :] = step.tokens
            return logits.reshape(rows, self.config.vocab_size)

    def decode(
        self,
        cache: Cache,
        token: int,
        sampling: Sampling,
        uniforms: Sequence[float],
        stop_ids: Collection[int],
    ) -> list[int]:
        """Several steps of decoding in one call. The last token that it returns is not yet fed."""
        with self._lock:
            self._require_open()
            step = self._checked_step(cache, [token], 1)
            uniforms = uniforms[: cache.allocated - step.position]
            tokens = self.compute_and_sample(step, sampling, uniforms, stop_ids)
            cache.tokens += step.tokens + tokens[:-1]
            return tokens

    def close(self) -> None:
        with self._lock:
            for cache in list(self._caches):
                cache.close()
            super().close()

    def _checked_steps(self, feed: Feed) -> list[Step]:
        """One step for a plain feed, and one for each branch of a tree."""
        if not isinstance(feed, TreeFeed):
            return [self._checked_step(*feed)]
        if not self.computes_trees:
            raise BackendError("This backend cannot compute a tree of tokens in one pass.")
        cache, tokens, n_logits, positions = feed
        is_tree = all(0 <= after <= before + 1 for before, after in pairwise(positions))
        if not (is_tree and len(positions) == len(tokens) and [*positions[:1]] == [cache.length]):
            raise UsageError(
                "A tree needs a position for each token. They start at the cache's length, and "
                "each is at most one more than the one before."
            )
        whole = self._checked_step(cache, tokens, n_logits, max(positions) + 1)
        forks = [at for at in range(1, len(tokens)) if positions[at] <= positions[at - 1]]
        first_wanted = len(tokens) - whole.n_logits
        return [
            Step(
                whole.state,
                positions[start],
                whole.tokens[start:end],
                n_logits=max(0, end - max(start, first_wanted)),
                adapter=whole.adapter,
            )
            for start, end in pairwise([0, *forks, len(tokens)])
        ]

    def _checked_step(
        self, cache: Cache, tokens: Sequence[int], wanted: FeedOutput, end: int | None = None
    ) -> Step:
        """``end`` is the most tokens that the cache will hold, if these are no single branch."""
        if cache._engine is not self:
            raise UsageError("The cache belongs to another model.")
        cache.require_open()
        ids = self.config.token_ids(tokens)
        if not ids:
            raise UsageError("There are no tokens to feed.")
        length = len(cache.tokens)
        end = end or length + len(ids)
        if end > cache.capacity:
            raise UsageError(
                f"{end - length:,} more tokens do not fit in a cache that holds "
                f"{length:,} of {cache.capacity:,}."
            )
        n_logits, hidden_states = wanted, None
        if isinstance(wanted, str):
            n_logits = {"none": 0, "last": 1, "all": len(ids)}.get(wanted, -1)
        elif isinstance(wanted, np.ndarray):
            n_logits, hidden_states = 0, self._checked_buffer(wanted, len(ids))
        if not (isinstance(n_logits, int) and 0 <= n_logits <= len(ids)):
            raise UsageError(
                f"Logits wanted must be a count of tokens, 'none', 'last' or 'all', not {wanted!r}."
            )
        if end > cache.allocated:
            cache.reserve(max(end, GROWTH * cache.allocated))
        snapshots = [at for at in cache.snapshot_at if length < at <= end]
        return Step(cache._state, length, ids, n_logits, hidden_states, cache.adapter, snapshots)

    def _checked_buffer(self, buffer: NDArray[np.float32], n_tokens: int) -> NDArray[np.float32]:
        if not self.gives_hidden_states:
            raise BackendError("This backend cannot give hidden states.")
        shape = self.config.n_layers + 1, self.config.dim
        fits = buffer.shape[1:] == shape and len(buffer) <= n_tokens
        if not (fits and buffer.dtype == np.float32 and buffer.flags.carray):
            raise UsageError(
                f"Hidden states need a writable, contiguous float32 array of up to "
                f"{(n_tokens, *shape)}, not {buffer.dtype} {buffer.shape}."
            )
        return buffer


class Cache(Closable):
    """The KV cache of one sequence. Made by ``Engine.new_cache``."""

    def __init__(
        self,
        engine: Engine,
        state: Any,
        capacity: int,
        tokens: list[int],
        allocated: int,
        adapter: Any,
    ) -> None:
        self.tokens = tokens  # those whose keys and values it holds
        self.capacity = capacity  # the most tokens that it can come to hold
        self.allocated = allocated  # the positions that `state` has memory for
        self.adapter = adapter  # with which its tokens are computed, or None
        self.snapshot_at: list[int] = []  # lengths at which to keep a copy of a recurrent state
        self._engine, self._state, self._closed = engine, state, False
        engine._caches.add(self)

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def max_rewind(self) -> int:
        return self._engine.max_rewind

    def resume_point(self, length: int) -> int:
        """How many of its first ``length`` tokens ``truncate`` or ``copy`` would keep."""
        state = self._state
        return length if state is None else self._engine.resume_point(state, length)

    def truncate(self, length: int) -> int:
        """Forget everything after the first ``length`` tokens, and return how many are kept.

        Callers must allow for fewer, since a recurrent state cannot go back to every position.
        """
        with self._engine._lock:
            self.require_open()
            if not 0 <= operator.index(length) <= len(self.tokens):
                raise UsageError(f"Cannot cut a cache of {self.length:,} tokens to {length:,}.")
            del self.tokens[self.resume_point(length) :]
            return len(self.tokens)

    def reserve(self, positions: int) -> None:
        """Allocate memory for so many positions, or for the whole capacity if that is less."""
        positions = min(positions, self.capacity)
        with self._engine._lock:
            self.require_open()
            if positions > self.allocated:
                state = self._engine.allocate(positions)
                self._engine.copy_prefix(self._state, state, self.length)
                self._state, self.allocated = state, positions

    def copy(
        self, capacity: int | None = None, length: int | None = None, allocated: int | None = None
    ) -> Cache:
        """An independent cache with the first ``length`` tokens, or with as many as fit.

        As with ``truncate``, it may get fewer. By default it has this one's capacity, and as much
        memory ``allocated``.
        """
        engine, capacity = self._engine, self.capacity if capacity is None else capacity
        with engine._lock:
            self.require_open()
            tokens = self.tokens[:length][:capacity]
            del tokens[self.resume_point(len(tokens)) :]
            if capacity == self.capacity and not engine.resizes_caches:
                state = engine.duplicate(self._state, len(tokens))
                return Cache(engine, state, capacity, tokens, self.allocated, self.adapter)
            size = max(len(tokens), allocated or self.allocated)
            other = engine.new_cache(capacity, size, self.adapter)
            engine.copy_prefix(self._state, other._state, len(tokens))
            other.tokens = tokens
            return other

    def lend(self, draft: Engine) -> Cache:
        """The same storage, for an engine from ``Backend.draft_of`` to write past this length."""
        with self._engine._lock:
            self.require_open()
            size = self.allocated
            return Cache(draft, self._state, size, list(self.tokens), size, self.adapter)

    def close(self) -> None:
        with self._engine._lock:
            self._closed, self._state = True, None

    def require_open(self) -> None:
        if self._closed:
            raise UsageError("The sequence is closed, or its model is. Start a new one.")


class TokenEngine(Engine):
    """The smallest way to write an Engine: one token at one position."""

    @abstractmethod
    def step(self, state: Any, token: int, position: int) -> Floats:
        """Store the token's keys and values at ``position``, and return its logits."""

    def hidden_states(self, state: Any, token: int, position: int) -> Sequence[Sequence[float]]:
        """Optional: as ``step``, but return the token's hidden states, (n_layers + 1, dim)."""
        raise NotImplementedError

    def compute(self, steps: Sequence[Step]) -> Floats:
        logits = array("f")
        for each in steps:
            for index, token in enumerate(each.tokens):
                position, from_end = each.position + index, len(each.tokens) - index
                if each.hidden_states is not None and from_end <= len(each.hidden_states):
                    each.hidden_states[-from_end] = self.hidden_states(each.state, token, position)
                    continue
                row = self.step(each.state, token, position)
                if from_end <= each.n_logits:
                    logits.frombytes(bytes(row))
        return logits
