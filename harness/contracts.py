"""The plugin interface: a Backend loads an Engine, which runs tokens through KV caches.

A backend may also offer a Trainer, whose contract is in ``harness.trainer``.

A backend writes the abstract methods, which are arithmetic alone. The concrete ones check
arguments, keep lengths, serialise threads and handle closing, the same way for every backend.
"""

from __future__ import annotations

import copy
import operator
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint, Config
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
    "Wanted",
]

Precision = Literal["float32", "int8"]
WEIGHT_BYTES: dict[Precision, float] = {"float32": 4, "int8": 1.125}  # at most, once loaded
CacheType = Literal["float32", "float16"]
TrainingPrecision = Literal["float32", "bf16"]  # of the inputs of matrix products
Wanted = Literal["none", "last", "all"]  # the tokens of a feed whose logits are returned
# A number counts those tokens from the end. An array gets their hidden states instead: see Step.
FeedOutput = Wanted | int | NDArray[np.float32]
Feed = tuple["Cache", Sequence[int], FeedOutput]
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
    file: str | None = None  # The core sets this absolute path, if it came from a Python file.

    def unavailable(self) -> str | None:
        """Why the backend cannot run here and what to do about it, or None if it can."""
        return None

    def kernels(self) -> str | None:
        """The kernel set in use, if the backend has several."""
        return None

    @abstractmethod
    def load(self, checkpoint: Checkpoint, options: Options) -> Engine: ...

    def draft_of(self, engine: Engine, room: int) -> Engine | None:
        """Optional: a self-draft model for any backend's engine, in at most ``room`` bytes.

        It is a coarser copy of the weights, and computes in that engine's own KV caches, past
        the positions that they hold.
        """
        return None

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

    samples = False  # True if it has ``sample`` and ``compute_and_sample``
    gives_hidden_states = False  # True if ``compute`` fills Step.hidden_states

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
        return 2 * self.config.n_layers * self.config.kv_dim * 4 * positions

    def duplicate(self, state: Any, length: int) -> Any:
        """A copy that holds the first ``length`` positions. Used only without ``copy_prefix``."""
        return copy.deepcopy(state)

    def copy_prefix(self, source: Any, target: Any, length: int) -> None:
        """Optional: copy the first ``length`` positions into new storage of any capacity."""
        raise BackendError("This backend cannot copy a cache into one of another size.")

    def sample(self, logits: NDArray[np.float32], sampling: Sampling, uniform: float) -> int:
        """Optional: a faster ``harness.sampling.draw``. Any thread may call it at any time."""
        raise NotImplementedError

    def compute_and_sample(
        self, step: Step, sampling: Sampling, uniforms: Sequence[float], stop_ids: Collection[int]
    ) -> list[int]:
        """Optional: feed the step's one token, ``sample`` the next, feed that, and so on.

        It returns a token for each random number, but ends early with a stop token or with -1.
        """
        raise NotImplementedError

    def profile(self) -> AbstractContextManager[dict[str, Cost]]:
        """Optional: the cost of each kind of operation in a ``with`` block, once that has ended."""
        return nullcontext({})

    @property
    def resizes_caches(self) -> bool:
        return type(self).copy_prefix is not Engine.copy_prefix

    def new_cache(self, capacity: int | None = None, allocated: int | None = None) -> Cache:
        """An empty KV cache that can hold ``capacity`` tokens: by default, the whole context.

        If the engine can resize caches, memory is ``allocated`` for only so many at first.
        """
        context = self.config.seq_len
        capacity = context if capacity is None else operator.index(capacity)
        if not 1 <= capacity <= context:
            raise UsageError(f"A cache holds from 1 to {context:,} tokens, not {capacity:,}.")
        size = min(capacity, allocated or FIRST_POSITIONS) if self.resizes_caches else capacity
        with self._lock:
            self._require_open()
            return Cache(self, self.allocate(size), capacity, [], size)

    def forward(self, feeds: Sequence[Feed]) -> NDArray[np.float32]:
        """Append tokens to each cache, and return the wanted logits in order: (rows, vocab)."""
        with self._lock:
            self._require_open()
            steps, rows = [], 0
            for cache, tokens, wanted in feeds:
                steps.append(step := self._checked_step(cache, tokens, wanted))
                rows += step.n_logits
            if len(steps) > 1 and len({feed[0] for feed in feeds}) < len(steps):
                raise UsageError("A cache can be fed only once in one forward call.")
            logits = np.frombuffer(self.compute(steps) if steps else b"", np.float32)
            if logits.size != rows * self.config.vocab_size:
                raise BackendError(
                    f"The backend returned {logits.nbytes:,} bytes of logits, but {rows} rows "
                    f"of {self.config.vocab_size:,} float32 values were asked for."
                )
            for index, step in enumerate(steps):
                feeds[index][0].tokens += step.tokens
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

    def _checked_step(self, cache: Cache, tokens: Sequence[int], wanted: FeedOutput) -> Step:
        if cache._engine is not self:
            raise UsageError("The cache belongs to another model.")
        cache.require_open()
        ids = self.config.token_ids(tokens)
        if not ids:
            raise UsageError("There are no tokens to feed.")
        length = len(cache.tokens)
        if length + len(ids) > cache.capacity:
            raise UsageError(
                f"{len(ids):,} more tokens do not fit in a cache that holds "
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
        if length + len(ids) > cache.allocated:
            cache.reserve(max(length + len(ids), GROWTH * cache.allocated))
        return Step(cache._state, length, ids, n_logits, hidden_states)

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
        self, engine: Engine, state: Any, capacity: int, tokens: list[int], allocated: int
    ) -> None:
        self.tokens = tokens  # those whose keys and values it holds
        self.capacity = capacity  # the most tokens that it can come to hold
        self.allocated = allocated  # the positions that `state` has memory for
        self._engine, self._state, self._closed = engine, state, False
        engine._caches.add(self)

    @property
    def length(self) -> int:
        return len(self.tokens)

    def truncate(self, length: int) -> int:
        """Forget everything after the first ``length`` tokens, and return how many are kept.

        Callers must allow for fewer, since a recurrent state cannot go back to every position.
        """
        with self._engine._lock:
            self.require_open()
            if not 0 <= operator.index(length) <= len(self.tokens):
                raise UsageError(f"Cannot cut a cache of {self.length:,} tokens to {length:,}.")
            del self.tokens[length:]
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

        By default it has this one's capacity, and as much memory ``allocated``.
        """
        engine, capacity = self._engine, self.capacity if capacity is None else capacity
        with engine._lock:
            self.require_open()
            tokens = self.tokens[:length][:capacity]
            if capacity == self.capacity and not engine.resizes_caches:
                state = engine.duplicate(self._state, len(tokens))
                return Cache(engine, state, capacity, tokens, self.allocated)
            other = engine.new_cache(capacity, max(len(tokens), allocated or self.allocated))
            engine.copy_prefix(self._state, other._state, len(tokens))
            other.tokens = tokens
            return other

    def lend(self, draft: Engine) -> Cache:
        """The same storage, for an engine from ``Backend.draft_of`` to write past this length."""
        with self._engine._lock:
            self.require_open()
            return Cache(draft, self._state, self.allocated, list(self.tokens), self.allocated)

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
