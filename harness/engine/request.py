"""A request holds all the state of one job. It is handed logits, and never calls the engine."""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Config
from harness.constraints import is_constrained
from harness.contracts import Cache
from harness.engine.detokenizer import Detokenizer
from harness.engine.params import GenerationSettings
from harness.engine.sampler import TokenSampler
from harness.errors import PromptTooLong, UsageError
from harness.sampling import Draw, Logits, draw, log_softmax, not_finite
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.control_tokens import mark_tokens
from harness.tokenizer.long_texts import reject_huge_prompt

if TYPE_CHECKING:
    from harness.chat.parser import ReplySpec, ToolCall
    from harness.constraints.matcher import Constraint

Prompt = str | Sequence[int]
FinishReason = Literal["stop", "length", "context", "error"]  # Only a batch gives "error".

# In CPU time for one token. A slow constraint is moved off the scheduler's thread, and on a shared
# model, one past the maximum ends its request.
SLOW_MASK_SECONDS, MAX_MASK_SECONDS = 0.05, 2.0


class CutShort(UsageError):
    """A length limit ended the output before it matched its constraint."""


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(4)) >> 1


class Logprob(TypedDict):
    """A dict of the model's natural log-probabilities at one position, before any sampler.

    Attributes:
        token: The id of the token at this position.
        logprob: Its log-probability.
        top: The likeliest tokens as ``(token, logprob)`` pairs, best first.
    """

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """The text that one sampled token completes."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...] = ()  # all that have begun by this token


# A Logprob's fields as tuples, which requests can share.
Score = tuple[int, float, tuple[tuple[int, float], ...]]


class ModelInfo(NamedTuple):
    """What a request must know of its model."""

    config: Config
    tokenizer: Callable[[], Tokenizer]  # A model without one can still give logits.
    max_context: int  # in tokens: the model's context, or what the memory budget holds if less
    draw: Draw = draw
    is_shared: bool = False  # Its requests come from different clients.
    adapter: object = None  # from Engine.load_adapter


@dataclass(eq=False)
class Group:
    """The requests of one call, such as a batch or n choices. Groups take fair turns."""

    waiting: deque[Request] = field(default_factory=deque)
    running: list[Request] = field(default_factory=list)
    has_slow_constraint: bool = False


class Request(ABC):
    """Tokens to compute, and what to do with their logits.

    A request is waiting until the scheduler gives it a KV cache, and then running until it is
    ``finished``. If it is preempted, it loses its cache and waits again.
    """

    wants_hidden_states = False  # If so, all that is said here of logits holds for those instead.
    decodes = True  # If so, a last token alone is a step of decoding. Otherwise it is prefill too.

    def __init__(
        self,
        token_ids: list[int],
        model: ModelInfo,
        cache: Cache | None = None,
        group: Group | None = None,
        *,
        logits_from: int | None = None,
        use_prefix_cache: bool = True,
    ) -> None:
        """``cache`` is that of a Sequence. Without it, the scheduler provides a KV cache."""
        self.max_context = cache.capacity if cache else model.max_context
        _require_room(len(token_ids), self.max_context, in_sequence=cache is not None)
        self.prompt_ids = token_ids
        self.token_ids = list(token_ids)  # the prompt, and then each token that is generated
        self.max_length = len(token_ids)  # the most tokens that its cache will have to hold
        # The first position whose logits are still wanted. No more of a cache can be used, so while
        # decoding it is also the number of computed tokens.
        self.logits_from = len(token_ids) - 1 if logits_from is None else logits_from
        self.draft_ids: list[int] = []  # computed after token_ids, and not yet verified
        self.pending_logits: NDArray[np.float32] | None = None  # for the reader to sample from
        self.stop_ids: Collection[int] = ()
        self.n_top: int | None = None  # the alternatives in each prompt score; None wants no scores
        self.prompt_scores: list[Score] = []  # for each token of the prompt but the first
        self.outputs: list[Any] = []
        self.finished = False  # Any thread may set it, after the last output or the error.
        self.error: Exception | None = None
        self.failed_externally = False  # The error is no fault of this request's own.

        # The scheduler's fields.
        self.group = group or Group()
        self.sequence_cache, self.adapter = cache, model.adapter
        self.cache_bytes = 0  # charged to the memory budget
        self.use_prefix_cache = use_prefix_cache
        self.cache_key = ""  # Only requests with the same key share prefixes.
        self.boundaries: list[int] | None = None  # where a shared prefix may end, once it is known
        self.cached_tokens = 0  # of the prompt, which prefix caching saved computing
        self.common_prefix = 0  # with a cached request, even if its state could not go back there
        self.ticket = 0  # Lower tickets run first.
        self.turn_cost = 0  # of the passes that it has been in since it got its ticket
        self.delay = 0  # the cost of the passes and the prefill that it has lost for lack of memory

        # The reader's fields.
        self.submitted = False
        self.output_limit: float = 0  # The request pauses when it has this many outputs.
        self.reader: int | None = None  # the id of the thread that reads it; None for a task
        self.on_progress: Callable[[], object] | None = None  # called on the scheduler's thread

    @abstractmethod
    def process(self, logits: NDArray[np.float32]) -> None:
        """Take one pass's logits: (rows, vocab), from position ``logits_from`` on."""

    def lookahead(self) -> Iterator[tuple[int, int]]:
        """The position and id of each token whose logits it will want after ``token_ids``.

        A position that goes back starts another branch of a tree: see ``TreeFeed``.
        """
        return iter(())

    def take_error(self) -> Exception:
        """Remove the error, whose traceback would otherwise keep the model in a reference cycle."""
        error, self.error = self.error, None
        assert error
        return error


class LogitsRequest(Request):
    """Prefill alone. Each output is a block of rows of logits, from ``logits_from`` to the end."""

    outputs: list[NDArray[np.float32]]

    def process(self, logits: NDArray[np.float32]) -> None:
        self.logits_from += len(logits)
        self.outputs.append(logits)
        if self.logits_from == len(self.token_ids):
            self.finished = True


class HiddenStatesRequest(LogitsRequest):
    """Its blocks are hidden states, (rows, n_layers + 1, dim). No logits are computed."""

    wants_hidden_states, decodes = True, False


class GenerationRequest(Request):
    """Prefill, and then decoding. Each sampled token gives one output: its reasoning and text."""

    outputs: list[Output]

    def __init__(
        self,
        prompt: Prompt,
        settings: GenerationSettings,  # from params.checked
        model: ModelInfo,
        *,
        reply: bool = False,  # The output starts a text, and does not continue the prompt's.
        spec: ReplySpec | None = None,  # how a chat reply marks its reasoning and tool calls
        cache: Cache | None = None,
        group: Group | None = None,
        constraint: Constraint | None = None,  # already compiled from these settings
    ) -> None:
        tokenizer, config = model.tokenizer(), model.config
        super().__init__(prompt_ids(prompt, tokenizer, config), model, cache, group)
        self.settings, self._model, self._reply, self._spec = settings, model, reply, spec
        self.cache_key = settings["prompt_cache_key"] or ""
        seed = settings["seed"]
        self.seed = fresh_seed() if seed is None else int(seed)
        self.tokenizer, self.stop_ids = tokenizer, tokenizer.stop_ids
        self.output_ids: list[int] = []  # without the stop token
        self.finish_reason: FinishReason | None = None
        self.n_drafted = self.n_accepted = 0  # draft tokens
        self.logprobs: list[Logprob] | None = None if settings["logprobs"] is None else []
        self.stop_logprob: Logprob | None = None
        if settings["prompt_logprobs"] is not None:
            self.n_top, self.logits_from = settings["prompt_logprobs"], 0
        # A user's sampler must not hold the scheduler up, and a Sequence must not run ahead.
        self._reader_samples = bool(settings["samplers"]) or cache is not None

        # The last token is never computed, so a prompt that fills the context still gives one.
        room = self.max_context - len(self.prompt_ids) + 1
        asked = math.inf if settings["max_tokens"] is None else settings["max_tokens"]
        self.max_tokens = asked if settings["slide"] else min(asked, room)
        self._limit_reason: FinishReason = "length" if self.max_tokens == asked else "context"
        self.max_length = int(min(self.max_context, self.max_length + max(0, self.max_tokens - 1)))

        if spec and spec.reasoning:
            pattern = (settings["grammar"] or settings["regex"] or "").replace("\\", "")
            # A pattern that names the tag which ends reasoning governs the reasoning too.
            if spec.reasoning.end in mark_tokens(pattern, tokenizer.control_tokens):
                spec = replace(spec, reasoning=None, starts_in_reasoning=False)
        self._must_match = is_constrained(settings) or bool(spec and spec.must_call)
        if constraint is None and (is_constrained(settings) or (spec and spec.calls)):
            from harness.constraints import matcher  # llguidance is slow to import.

            constraint = matcher.Constraint(settings, tokenizer, config.vocab_size, spec)
            if model.is_shared:  # The first mask is often the slowest, so the caller computes it.
                with self._timing_constraint():
                    constraint(np.zeros(config.vocab_size, np.float32), ())
        self.sampler = TokenSampler(settings, self.seed, self.prompt_ids, constraint, model.draw)
        config.token_ids(settings["logit_bias"] or ())
        before = [] if reply else self.prompt_ids
        call_seed = self.seed, len(self.prompt_ids)
        self.detokenizer = Detokenizer(tokenizer, settings, before, spec, call_seed)

        if asked == 0 and self.n_top is None:
            if self._must_match:
                raise self._cut_short()
            self.finish_reason, self.finished = "length", True

    def sibling(self, seed: int | None, prompt: Prompt | None = None) -> GenerationRequest:
        """A request in the same group with the same settings."""
        if self.submitted:
            raise UsageError("Make a stream's siblings before you read it.")
        constraint = self.sampler.constraint
        other = GenerationRequest(
            self.prompt_ids if prompt is None else prompt,
            self.settings | {"seed": seed},
            self._model,
            reply=self._reply,
            spec=self._spec,
            group=self.group,
            constraint=constraint and constraint.copy(),
        )
        other.use_prefix_cache = self.use_prefix_cache
        return other

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        return None if self.n_top is None else list(map(_logprob, self.prompt_scores))

    def process(self, logits: NDArray[np.float32]) -> None:
        if self.logits_from < len(self.token_ids) - 1:
            logits = self._score_prompt(logits)
            if not len(logits):
                return
        if self.max_tokens == 0:
            self.logits_from += 1
            self.outputs.append(Output("", ""))
            self.finish_reason, self.finished = "length", True
            return
        rows: NDArray[np.float32] | None = logits
        while rows is not None:
            if self._reader_samples or self.group.has_slow_constraint:
                self.pending_logits = rows.copy()  # A view would keep the whole pass's logits.
                return
            rows = self._sample(rows)

    def sample_pending(self) -> None:
        """Sample one token on the reader's thread. The scheduler waits while logits are pending."""
        assert self.pending_logits is not None
        self.pending_logits = self._sample(self.pending_logits)

    def _sample(self, rows: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Sample a token from the first row, and verify the next draft token against it.

        If the draft is accepted, the other rows are returned: they start with the logits after it.
        Otherwise they are of no use, and the scheduler cuts the rejected drafts from the cache.
        """
        try:
            if self.sampler.constraint:
                with self._timing_constraint():
                    token = self.sampler.sample(rows[0])
            else:
                token = self.sampler.sample(rows[0])
            if self.logprobs is not None:
                self._add_logprob(self.logprobs, token, rows[0])
            self._append(token)
        except Exception as error:
            self.error, self.finished = error, True
        if self.draft_ids and not self.finished and self.draft_ids.pop(0) == token:
            self.n_accepted += 1
            return rows[1:]
        self.draft_ids.clear()
        return None

    def steps_without_logits(self) -> int:
        """How many tokens the engine may sample for it in one call: none if it needs the logits."""
        needs_logits = self._reader_samples or self.logprobs is not None
        if needs_logits or not (self.outputs and self.sampler.plain_sampling):
            return 0
        return int(
            min(
                self.output_limit - len(self.outputs),
                self.max_tokens - len(self.output_ids),
                self.max_context + 1 - len(self.token_ids),
            )
        )

    def extend(self, tokens: list[int]) -> None:
        """Take tokens that the engine sampled. Any that follow a stop string are dropped."""
        for token in tokens:
            if self.finished:
                return
            if token < 0:
                self.error, self.finished = not_finite(), True
            else:
                self._append(token)

    def _add_logprob(self, logprobs: list[Logprob], token: int, logits: Logits) -> None:
        logprob = _logprob(_score(logits, token, self.settings["logprobs"]))
        if token in self.stop_ids:
            self.stop_logprob = logprob
        else:
            logprobs.append(logprob)

    def _append(self, token: int) -> None:
        """Add the token and its text to the output, and finish if it ends the output."""
        is_stop, constraint = token in self.stop_ids, self.sampler.constraint
        reason: FinishReason | None = None
        if is_stop:
            reason = "stop"
        else:
            self.output_ids.append(token)
            if constraint and constraint.complete:
                reason = "stop"
            elif len(self.output_ids) == self.max_tokens:
                reason = self._limit_reason
        reasoning, text, met_stop_string = self.detokenizer.push(
            None if is_stop else token, reason is not None
        )
        self.finish_reason = "stop" if met_stop_string else reason
        self.token_ids.append(token)
        self.logits_from += 1
        self.outputs.append(Output(text, reasoning, self.detokenizer.streamed_calls))
        if self.finish_reason:
            if self._must_match and self.finish_reason != "stop":
                raise self._cut_short()
            self.finished = True
        elif len(self.token_ids) > self.max_context:
            self._shift_context()

    @contextmanager
    def _timing_constraint(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        seconds = time.thread_time() - began
        if seconds > SLOW_MASK_SECONDS:
            self.group.has_slow_constraint = True
        if seconds > MAX_MASK_SECONDS and self._model.is_shared:
            raise UsageError(
                f"The constraint took over {MAX_MASK_SECONDS:g} seconds for one token. Simplify it."
            )

    def _shift_context(self) -> None:
        """For ``slide``: go on from any BOS and the latest half of the context."""
        has_bos = self.prompt_ids[0] == self.tokenizer.bos_id and self.max_context > 1
        recent = self.token_ids[-max(1, self.max_context // 2) :]
        self.token_ids = self.prompt_ids[:1] + recent if has_bos else recent
        self.logits_from = len(self.token_ids) - 1

    def _score_prompt(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Fill in ``prompt_scores``. Returns the row after the prompt's end, if it is there."""
        following = self.token_ids[self.logits_from + 1 :][: len(logits)]
        for row, token in zip(logits, following, strict=False):
            self.prompt_scores.append(_score(row, token, self.n_top))
        self.logits_from += len(following)
        return logits[len(following) :]

    def _cut_short(self) -> CutShort:
        remedy = "Raise max_tokens" if self._limit_reason == "length" else "Shorten the prompt"
        return CutShort(
            f"The constrained output was cut short by the {self._limit_reason} limit, after "
            f"{len(self.output_ids):,} tokens. {remedy}, or bound its strings and lists."
        )


def prompt_ids(prompt: Prompt, tokenizer: Tokenizer, config: Config) -> list[int]:
    """The checked ids of a prompt. Empty text gives BOS, even if the model adds none."""
    if isinstance(prompt, str):
        reject_huge_prompt(tokenizer, prompt, config.seq_len)
        prompt = tokenizer.encode(prompt) or tokenizer.encode("", bos=True)
    elif isinstance(prompt, bytes | bytearray):
        raise UsageError("The prompt is bytes. Decode it to text, or pass a list of token ids.")
    elif not isinstance(prompt, Iterable) or isinstance(prompt, Mapping):
        raise UsageError(f"The prompt must be text or a list of token ids, not {prompt!r:.80}.")
    return checked_ids(prompt, config)


def checked_ids(tokens: Iterable[int], config: Config) -> list[int]:
    """The tokens as a list, if there are some and they fit the vocabulary and the context."""
    ids = config.token_ids(tokens)
    if not ids:
        raise UsageError("There are no tokens to start from. Give a prompt.")
    if len(ids) > config.seq_len:
        raise PromptTooLong(
            f"The prompt is {len(ids):,} tokens long, but the model's context holds "
            f"{config.seq_len:,}. Shorten it."
        )
    return ids


def _require_room(length: int, context: int, in_sequence: bool) -> None:
    if length <= context:
        return
    start = f"The prompt is {length:,} tokens long, but"
    if in_sequence:
        raise UsageError(f"{start} the sequence holds {context:,}. Open a larger one.")
    raise PromptTooLong(
        f"{start} the memory budget has room for a KV cache of {context:,}. Shorten it, "
        "raise the budget with --memory, or halve the cache with --cache float16."
    )


def _score(logits: Logits, token: int, n_top: int | None) -> Score:
    values = log_softmax(logits)
    n_top = min(int(n_top or 0), len(values))
    best = np.argpartition(values, -n_top)[-n_top:].tolist() if n_top else []
    top = [(each, float(values[each])) for each in sorted(best, key=lambda at: (-values[at], at))]
    return token, float(values[token]), tuple(top)


def _logprob(score: Score) -> Logprob:
    return {"token": score[0], "logprob": score[1], "top": list(score[2])}
