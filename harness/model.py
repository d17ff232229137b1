"""``harness.load``, and the Model that it returns: the library's entry point."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from harness import plugins, sampling
from harness.checkpoint import Checkpoint, Config
from harness.contracts import WEIGHT_BYTES, Backend, CacheType, Options
from harness.engine.batch import Completion, run_batch
from harness.engine.params import GenerationSettings, checked
from harness.engine.prefix_cache import shared_length
from harness.engine.request import (
    GenerationRequest,
    HiddenStatesRequest,
    LogitsRequest,
    ModelInfo,
    Prompt,
    checked_ids,
    prompt_ids,
)
from harness.engine.runner import Runner
from harness.engine.scheduler import Scheduler
from harness.engine.sequence import Sequence, step
from harness.engine.speculative import DraftModel, SelfDraft, SmallerModel, Speculator
from harness.engine.stream import TextStream
from harness.errors import BackendError, TokenizerError, UsageError
from harness.files.paths import expand_user
from harness.plugins import BackendChoice
from harness.sources import runs
from harness.sources.model_files import ModelFiles, PathLike
from harness.system.machine import available_bytes
from harness.system.resources import Closable
from harness.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from harness.chat.template import ChatPrompt
    from harness.engine.rows import Row

Messages = Iterable[Mapping[str, Any]]

BATCH_SIZE = 16
PREFIX_MEMORY = 1024 * 10**6  # bytes, for a shared model
# Below this many parameters, choosing draft tokens costs more than it saves.
MIN_SPECULATION_PARAMETERS = 4_000_000


class MemoryUse(NamedTuple):
    running: int
    cached: int
    budget: int


def load(
    model: PathLike,
    backend: BackendChoice | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    *,
    cache: CacheType = "float32",
    draft: PathLike | None = None,
    adapter: PathLike | Iterable[PathLike] | None = None,
) -> Model:
    """Load a file, a folder, a catalogue name or a hub id.

    ``backend`` is a name, the path of a Python file that defines one, or a Backend. By default it
    is the most preferred one that can run here (for a quantised file, one that runs it as stored),
    the tokenizer is found beside the model, and every usable core gets a thread.

    ``cache="float16"`` halves the memory of keys and values, at a small cost in accuracy. A
    ``draft`` is a smaller model with the same vocabulary, for speculative decoding. An
    ``adapter``, or each of a list, is merged in: a PEFT folder, a LoRA run or a hub id.
    """
    return load_files(ModelFiles(model, tokenizer, adapter), backend, threads, cache, draft)


def load_files(
    files: ModelFiles,
    backend: BackendChoice | None,
    threads: int | None,
    cache: CacheType,
    draft: PathLike | None = None,
) -> Model:
    chosen = plugins.installed().backend_for(files.checkpoint, backend)
    options = plugins.options_for(chosen, threads, cache)
    tokenizer = files.own_tokenizer  # The model does not keep the files, so they can be closed.
    model = Model(
        chosen,
        replace(files.checkpoint, while_loading=tokenizer.build),
        options,
        tokenizer.get,
        draft=None if draft is None else _draft_checkpoint(draft, files),
        tuned_on_chats=any(map(runs.is_tuned_on_chats, files.paths)),
    )
    tokenizer.build()  # The backend may not have called it.
    return model


def _no_tokenizer() -> Tokenizer:
    raise TokenizerError("This model was made without a tokenizer, so it gives only logits.")


class Model(Closable):
    """A loaded model, made by ``harness.load``. Threads may share it."""

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        options: Options,
        tokenizer: Callable[[], Tokenizer] = _no_tokenizer,
        *,
        draft: Checkpoint | None = None,
        tuned_on_chats: bool = False,
    ) -> None:
        self.backend: str = backend.name
        self.threads: int = options.threads
        self.config: Config = checkpoint.config
        self._tuned_on_chats = tuned_on_chats
        self._info = ModelInfo(self.config, tokenizer, self.config.seq_len)
        self._engine = plugins.open_engine(backend, checkpoint, options)
        if self._engine.samples:
            self._info = self._info._replace(draw=self._engine.sample)
        self._is_chunk_invariant = backend.chunk_invariant
        self._speculator = None
        is_large = self.config.n_parameters >= MIN_SPECULATION_PARAMETERS
        if backend.chunk_invariant and (draft or is_large):
            drafts = [_load_draft(draft, self.config, self.threads)] if draft else []
            self_draft = SelfDraft(
                partial(plugins.installed().draft_of, self._engine), backend.precision
            )
            self._speculator = Speculator([*drafts, self_draft])
        self._runner = Runner(Scheduler(self._engine, self._speculator))

    def share(
        self,
        *,
        parallel: int = BATCH_SIZE,
        memory: int | None = None,
        prefix_memory: int = PREFIX_MEMORY,
    ) -> None:
        """Set the limits of a server, and treat later requests as coming from different clients.

        At most ``parallel`` requests are in one forward pass. All KV caches together stay within
        ``memory`` bytes, by default half of what is free. Up to ``prefix_memory`` of those bytes
        hold the caches of finished requests, for prefix caching.
        """
        sampling.POSITIVE_COUNT.require("parallel", parallel)
        sampling.COUNT.require("prefix_memory", prefix_memory)
        if memory is not None:
            sampling.POSITIVE_COUNT.require("memory", memory)
        scheduler = self._runner.scheduler
        memory = scheduler.memory if memory is None else memory
        max_context = scheduler.context_within(memory)
        if not max_context:
            raise UsageError(f"A memory budget of {memory:,} bytes holds no KV cache. Raise it.")
        self._runner.between_steps(partial(scheduler.configure, parallel, memory, prefix_memory))
        self._info = self._info._replace(max_context=max_context, is_shared=True)

    @property
    def tokenizer(self) -> Tokenizer:
        """A model without one still gives ``logits``, and raises only here."""
        return self._info.tokenizer()

    @property
    def max_context(self) -> int:
        """The most tokens of one request: the context, or what the memory budget holds if less."""
        return self._info.max_context

    def memory_use(self) -> MemoryUse:
        """The bytes of KV caches now, beside their budget."""
        scheduler = self._runner.scheduler
        return MemoryUse(scheduler.running_bytes, scheduler.prefix_cache.nbytes, scheduler.memory)

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The next-token logits after each of ``tokens``: (len(tokens), vocab_size)."""
        return np.concatenate(list(self.logit_chunks(tokens)))

    def logit_chunks(self, tokens: Iterable[int]) -> Iterator[NDArray[np.float32]]:
        """The rows of ``logits``, one prefill chunk at a time."""
        ids = checked_ids(tokens, self.config)
        request = LogitsRequest(ids, self._info, logits_from=0, use_prefix_cache=False)
        return self._runner.logits(request)

    def hidden_states(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The input of each layer, then the final norm's output: (n_layers + 1, len(tokens), dim).

        These are transformers' ``output_hidden_states``. No logits are computed.
        """
        if not self._engine.gives_hidden_states:
            able = plugins.installed().with_hidden_states(self.config.features)
            remedy = f"Load the model with backend={able.name!r}." if able else "None here can."
            raise BackendError(f"The backend {self.backend} cannot give hidden states. {remedy}")
        ids = checked_ids(tokens, self.config)
        request = HiddenStatesRequest(ids, self._info, logits_from=0, use_prefix_cache=False)
        states = np.empty((self.config.n_layers + 1, len(ids), self.config.dim), np.float32)
        for position, row in enumerate(chain.from_iterable(self._runner.logits(request))):
            states[:, position] = row
        return states

    def generate(self, prompt: Prompt = "", **settings: Unpack[GenerationSettings]) -> TextStream:
        """Continue text or token ids. Iterate over the result for the new text, piece by piece."""
        settings = checked(settings, False, self.tokenizer)
        return self._stream(GenerationRequest(prompt, settings, self._info))

    def chat(
        self,
        messages: Messages,
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        **settings: Unpack[GenerationSettings],
    ) -> TextStream:
        """The reply to messages such as ``{"role": "user", "content": "Hi"}``, piece by piece.

        ``variables`` are the template's, such as ``enable_thinking``. Messages, ``tools``,
        ``tool_choice`` and ``parallel_tool_calls`` are as in OpenAI's API. If the last message is
        the assistant's, the reply continues it.
        """
        from harness.chat.template import ChatTemplate

        settings = checked(settings, True, self.tokenizer)
        chosen, context = ChatTemplate(self.tokenizer, template, variables), self.config.seq_len
        prompt = chosen.prompt(
            _listed(messages), context, _listed(tools), tool_choice, parallel_tool_calls
        )
        return self._stream(self._reply(prompt, settings))

    def score(self, prompt: Prompt, continuation: Prompt) -> list[float]:
        """The natural log-probability of each token that ``continuation`` adds to ``prompt``."""
        before = prompt_ids(prompt, self.tokenizer, self.config)
        if not isinstance(continuation, str):
            ids = before + self.config.token_ids(continuation)
        elif isinstance(prompt, str) and prompt:
            ids = prompt_ids(prompt + continuation, self.tokenizer, self.config)
        else:
            ids = before + self.tokenizer.encode_parts([continuation], continues=prompt != "")
        first = max(1, shared_length(before, ids))  # A token may span the join.
        if first == len(ids):
            return []
        request = LogitsRequest(
            checked_ids(ids, self.config)[:-1], self._info, logits_from=first - 1
        )
        request.prompt_ids = ids[:first]  # Other clients may share the prefix up to here.
        rows = chain.from_iterable(self._runner.logits(request))
        pairs = zip(rows, ids[first:], strict=True)
        return [float(sampling.log_softmax(logits)[token]) for logits, token in pairs]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Continue many prompts at once. One that fails gets an ``error`` and spares the rest."""
        from harness.engine.rows import Row

        return list(self._batch(map(Row, _many(prompts)), None, None, batch_size, settings))

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Reply to many conversations at once. A final answer is held back, as ``reference``."""
        from harness.engine.rows import Row

        rows = map(Row.of_messages, _many(conversations))
        return list(self._batch(rows, template, variables, batch_size, settings))

    def stream_batch(
        self,
        rows: Iterable[Mapping[str, Any]] | PathLike,
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        batch_size: int = BATCH_SIZE,
        input_column: str | None = None,
        output_column: str | None = None,
        system: str | None = None,
        chat: bool | None = None,
        encoding: str = "utf-8",
        on_note: Callable[[str], object] = lambda note: None,
        **settings: Unpack[GenerationSettings],
    ) -> Iterator[Completion]:
        """Results in order, for any number of records, or a file of them, read as training does.

        A record's reply is held back, as ``reference``, and its own settings come before these.
        A ``prompt`` with nothing beside it is continued as text, unless the model is a run that
        was trained on conversations; ``chat`` settles that either way. ``on_note`` is told once of
        each field that is not read.
        """
        from harness.data.records import Columns
        from harness.engine.rows import RowReader

        columns = Columns(input_column, output_column, system)
        expects_template = self._tuned_on_chats or template is not None or bool(variables)
        reader = RowReader(self.tokenizer, columns, chat, expects_template, on_note)
        source = expand_user(rows) if isinstance(rows, str | os.PathLike) else _many(rows)
        return self._batch(reader.rows(source, encoding), template, variables, batch_size, settings)

    def _batch(
        self,
        rows: Iterable[Row | None],
        template: str | None,
        variables: Mapping[str, Any] | None,
        batch_size: int,
        settings: Mapping[str, Any],
    ) -> Iterator[Completion]:
        from harness.chat.template import ChatTemplate

        sampling.POSITIVE_COUNT.require("batch_size", batch_size)
        # A fault in the settings is raised here, rather than once in every row.
        first_seed = GenerationRequest([0], checked(settings), self._info).seed
        chat_template = lru_cache(lambda: ChatTemplate(self.tokenizer, template, variables))
        if template is not None or variables is not None:
            chat_template()

        def request_for(row: Row, seed: int) -> GenerationRequest:
            own = {**settings, "seed": seed, **row.settings}
            if row.messages is None:
                return GenerationRequest(
                    row.prompt, checked(own, False, self.tokenizer), self._info
                )
            prompt = chat_template().prompt(row.messages, self.config.seq_len, **row.options)
            return self._reply(prompt, checked(own, True, self.tokenizer))

        return run_batch(self._runner, rows, request_for, first_seed, batch_size)

    def sequence(self, capacity: int | None = None) -> Sequence:
        """An empty sequence with room for ``capacity`` tokens: by default, the whole context."""
        return Sequence(self._runner, self._info, self._engine.new_cache(capacity), [])

    def step(self, feeds: Iterable[tuple[Sequence, Iterable[int]]]) -> NDArray[np.float32]:
        """Feed each sequence its tokens in one batch. Returns their next logits: (feeds, vocab)."""
        return step(self._runner, feeds)

    def _stream(self, request: GenerationRequest) -> TextStream:
        if not (self._is_chunk_invariant or self._info.is_shared):
            request.use_prefix_cache = False  # It could change the text of a repeated call.
        return TextStream(self._runner, request)

    def _reply(self, prompt: ChatPrompt, settings: GenerationSettings) -> GenerationRequest:
        return GenerationRequest(prompt.ids, settings, self._info, reply=True, spec=prompt.spec)

    def close(self) -> None:
        """Free the weights, caches and threads. This also happens when the model is collected."""
        self._engine.close()
        self._runner.between_steps(self._runner.scheduler.prefix_cache.clear)
        if self._speculator:
            self._speculator.close()


def _draft_checkpoint(name: PathLike, model: ModelFiles) -> Checkpoint:
    """The weights of a draft model, once it is known to suit the model."""
    draft, size = ModelFiles(name), model.config.vocab_size
    remedy = "A draft must be a smaller model with the same vocabulary."
    if draft.config.vocab_size != size:
        raise UsageError(
            f"The draft has {draft.config.vocab_size:,} tokens, and the model {size:,}. {remedy}"
        )
    try:
        tokenizer = draft.tokenizer
    except TokenizerError:  # These are bare weights, which use the model's tokenizer.
        tokenizer = model.tokenizer
    for token in range(size):
        its, ours = tokenizer.token_bytes(token), model.tokenizer.token_bytes(token)
        if its != ours:
            raise UsageError(
                f"Token {token} is {its!r} in the draft, and {ours!r} in the model. {remedy}"
            )
    if draft.config.n_parameters > model.config.n_parameters:
        raise UsageError(
            f"The draft has {draft.config.n_parameters:,} parameters, and the model only "
            f"{model.config.n_parameters:,}. {remedy}"
        )
    return draft.checkpoint


def _load_draft(draft: Checkpoint, model: Config, threads: int) -> DraftModel:
    """It runs on an int8 backend if there is one, since its errors cannot reach the text."""
    backend = plugins.installed().quickest_backend(draft.config.features)
    size, free = draft.config.n_parameters * WEIGHT_BYTES[backend.precision], available_bytes()
    if size > free:
        raise UsageError(
            f"The draft needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB is free. "
            "Leave it out, or free some memory."
        )
    engine = plugins.open_engine(backend, draft, Options(threads=threads))
    return SmallerModel(engine, relative_cost=size / (2 * model.n_parameters))


def _many(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"A batch takes a list, not one {type(items).__name__}. Put it in [ ].")
    return items


def _listed(messages: Any) -> Any:
    return list(messages) if isinstance(messages, Iterator) else messages
