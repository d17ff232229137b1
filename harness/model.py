"""``Model``: the library's calls on a loaded model."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from harness import plugins, sampling
from harness.adapters import LowRank
from harness.checkpoint import Checkpoint, Config
from harness.contracts import Backend, Engine, Options
from harness.engine.batch import Completion, run_batch
from harness.engine.choice import ChoiceRequest, ChoiceResult, require_unconstrained
from harness.engine.embedder import Embedder, Reranker, TextReader
from harness.engine.options import JoinedPrompt, OptionSet, is_chat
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
from harness.engine.turns import Turns
from harness.errors import BackendError, TokenizerError, UsageError
from harness.files.paths import expand_user
from harness.formats.embedding_spec import EmbeddingSpec, task_of
from harness.formats.labels import LabelRecord
from harness.sources.model_files import ModelFiles, PathLike
from harness.system.resources import Closable
from harness.tasks import OnlyFor, Task, wrong_task
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.long_texts import reject_huge_prompt

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from harness.chat.template import ChatPrompt
    from harness.data.records import Columns
    from harness.engine.rows import Row

Messages = Iterable[Mapping[str, Any]]

BATCH_SIZE = 16
PREFIX_MEMORY = 1024 * 10**6  # bytes, for a shared model
# Below this many parameters, choosing draft tokens costs more than it saves.
MIN_SPECULATION_PARAMETERS = 4_000_000


class MemoryUse(NamedTuple):
    """The memory of a model's KV caches, in bytes.

    Attributes:
        running: What the requests in progress hold. Sequences are not counted.
        cached: What finished requests have left in the prefix cache.
        budget: The limit for both together.
    """

    running: int
    cached: int
    budget: int


def _no_tokenizer() -> Tokenizer:
    raise TokenizerError("This model was made without a tokenizer, so it gives only logits.")


class Model(Closable):
    """A loaded model, which ``harness.load`` returns. Threads may share it.

    A prompt is a string or a list of token ids. The keywords in ``settings`` are the generation
    settings, such as ``max_tokens`` and ``temperature``. A ``with`` block closes the model.

    Attributes:
        task: What the model is for: "generate", "embed" or "rerank". A method that belongs to
            another task raises an error.
        backend: The name of the backend that runs the model.
        threads: The most threads that a forward pass may use.
        config: The model's shape, with fields such as ``dim``, ``n_layers``, ``vocab_size``,
            ``seq_len`` (the context length) and ``n_parameters``.
    """

    _info = OnlyFor[ModelInfo]("generate")
    _engine = OnlyFor[Engine]("generate")
    _runner = OnlyFor[Runner]("generate")
    embedder = OnlyFor[Embedder]("embed")
    reranker = OnlyFor[Reranker]("rerank")

    def __init__(
        self,
        backend: Backend,
        checkpoint: Checkpoint,
        options: Options,
        tokenizer: Callable[[], Tokenizer] = _no_tokenizer,
        *,
        draft: Checkpoint | None = None,
        tuned_on_chats: bool = False,
        label_record: LabelRecord | None = None,
        embedding: EmbeddingSpec | None = None,
        paths: Iterable[Path] = (),
    ) -> None:
        self.backend: str = backend.name
        self.threads: int = options.threads
        self.config: Config = checkpoint.config
        self._label_record, self._tuned_on_chats = label_record, tuned_on_chats
        self._paths = list(paths)  # of its weights, and then of the adapters merged into them
        self._owns_weights = True
        self.task: Task = task_of(self.config, embedding)
        self._tokenizer = tokenizer
        self._reader: TextReader | None = None
        if self.task == "generate":
            self._open_generator(backend, checkpoint, options, draft)
        else:
            self._reader = self._open_reader(
                backend, checkpoint, options, embedding or EmbeddingSpec()
            )

    def _open_generator(
        self, backend: Backend, checkpoint: Checkpoint, options: Options, draft: Checkpoint | None
    ) -> None:
        self._info = ModelInfo(self.config, self._tokenizer, self.config.seq_len)
        self._engine = plugins.open_engine(backend, checkpoint, options)
        if self._engine.samples:
            self._info = self._info._replace(draw=self._engine.sample)
        self._is_chunk_invariant = backend.chunk_invariant
        self._speculator = None
        is_large = self.config.n_parameters >= MIN_SPECULATION_PARAMETERS
        if backend.chunk_invariant and (draft or is_large):
            drafts: list[DraftModel] = []
            if draft:
                engine, size = plugins.open_draft(draft, self.threads)
                drafts = [SmallerModel(engine, relative_cost=size / (2 * self.config.n_parameters))]
            self_draft = SelfDraft(
                partial(plugins.installed().draft_of, self._engine), backend.precision
            )
            self._speculator = Speculator([*drafts, self_draft])
        self._runner = Runner(Scheduler(self._engine, self._speculator))

    def _open_reader(
        self, backend: Backend, checkpoint: Checkpoint, options: Options, spec: EmbeddingSpec
    ) -> TextReader:
        info = ModelInfo(self.config, self._tokenizer, self.config.seq_len)
        if self.task == "rerank":
            encoder = plugins.open_encoder(backend, checkpoint, options)
            self.reranker = Reranker(info, spec, encoder, checkpoint)
            return self.reranker
        if self.config.encoder:
            self.embedder = Embedder(info, spec, plugins.open_encoder(backend, checkpoint, options))
        else:
            engine = plugins.open_engine(backend, checkpoint, options)
            self._require_hidden_states(engine)
            self.embedder = Embedder(info, spec, Runner(Scheduler(engine, None)))
        return self.embedder

    def share(
        self,
        *,
        parallel: int = BATCH_SIZE,
        memory: int | None = None,
        prefix_memory: int = PREFIX_MEMORY,
        turns: Turns | None = None,
    ) -> None:
        """Set a server's limits, and treat later requests as coming from different clients.

        Args:
            parallel: The most requests in one forward pass.
            memory: The most bytes for all KV caches together. The default is half of the free
                memory.
            prefix_memory: How many of those bytes the prefix cache may keep.
            turns: Models that are given the same ``Turns`` run one forward pass at a time, and get
                equal shares of the time.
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
        if turns:
            self._runner.turn = partial(turns.take, scheduler)

    def with_adapter(self, adapter: PathLike) -> Model:
        """Return a model that adds a LoRA adapter to this one, and shares its weights.

        ``adapter`` is a LoRA run, a PEFT folder or a hub id. It is not merged, so requests to both
        models can join the same batch. Any limits that ``share`` has already set apply to both.
        Closing this model closes the result too.
        """
        if self.task != "generate":
            raise wrong_task(self.task, "generate")
        if not (self._paths and self._owns_weights):
            raise UsageError("Call with_adapter on a model that harness.load returned.")
        files = ModelFiles(self._paths[0], adapter=[*self._paths[1:], adapter])
        if len(files.paths) == len(self._paths) or not (updates := files.updates()):
            raise UsageError(
                f"{adapter} is merged in already, or changes more than the layers' matrices, so "
                "it cannot share this model's weights. Give it to harness.load as `adapter`."
            )
        has_tokenizer = files.own_tokenizer.source.weights == files.paths[-1]
        return self.adapted(files, updates, files.tokenizer if has_tokenizer else self.tokenizer)

    def adapted(
        self, files: ModelFiles, updates: Mapping[str, LowRank] | None, tokenizer: Tokenizer
    ) -> Model:
        """The model of ``files``, whose weights are this model's plus ``updates``."""
        other, adapter = copy.copy(self), updates and self._engine.load_adapter(updates)
        other._tokenizer, other._owns_weights = lambda: tokenizer, False
        other._info = self._info._replace(tokenizer=other._tokenizer, adapter=adapter)
        other._label_record, other._tuned_on_chats = files.label_record, files.is_tuned_on_chats
        return other

    @property
    def labels(self) -> tuple[str, ...] | None:
        """A tuned classifier's labels, or None for any other model."""
        return self._label_record.labels if self._label_record else None

    @property
    def _expects_chats(self) -> bool:
        return self._tuned_on_chats or self._label_record is not None

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. If it has none, this raises ``TokenizerError``.

        Such a model can still give ``logits``.
        """
        return self._tokenizer()

    @property
    def max_context(self) -> int:
        """The most tokens that one request may hold, counting its prompt and its output.

        This is the context length, unless the memory budget of ``share`` holds fewer. For an
        embedding model it is the limit of one text, and for a reranker that of a query and a text.
        """
        return self._reader.max_tokens if self._reader else self._info.max_context

    def memory_use(self) -> MemoryUse:
        """Return the memory that KV caches use now. An embedding model or a reranker reports 0."""
        if self._reader:
            return MemoryUse(0, 0, 0)
        scheduler = self._runner.scheduler
        return MemoryUse(scheduler.running_bytes, scheduler.prefix_cache.nbytes, scheduler.memory)

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """Return the next-token logits after each of ``tokens``: (len(tokens), vocab_size)."""
        return np.concatenate(list(self.logit_chunks(tokens)))

    def logit_chunks(self, tokens: Iterable[int]) -> Iterator[NDArray[np.float32]]:
        """Yield the rows of ``logits`` a chunk at a time, so a long text needs little memory."""
        ids = checked_ids(tokens, self.config)
        request = LogitsRequest(ids, self._info, logits_from=0, use_prefix_cache=False)
        return self._runner.logits(request)

    def hidden_states(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """Return the input of each layer, and then the final norm's output.

        The shape is (n_layers + 1, len(tokens), dim). These are transformers'
        ``output_hidden_states``. No logits are computed.
        """
        self._require_hidden_states(self._engine)
        ids = checked_ids(tokens, self.config)
        request = HiddenStatesRequest(ids, self._info, logits_from=0, use_prefix_cache=False)
        states = np.empty((self.config.n_layers + 1, len(ids), self.config.dim), np.float32)
        for position, row in enumerate(chain.from_iterable(self._runner.logits(request))):
            states[:, position] = row
        return states

    def embed(
        self,
        texts: Iterable[str],
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        *,
        dimensions: int | None = None,
    ) -> NDArray[np.float32]:
        """Return a vector for each text, as sentence-transformers does: (len(texts), dim).

        Args:
            truncate: Keep the start of a text that has more than ``max_context`` tokens. Otherwise
                such a text raises an error.
            prompt: A prefix to put before each text, such as "query: ".
            prompt_name: The name of one of the model's own prompts, to use as that prefix.
            dimensions: Keep only this many values of each vector, before any normalising.
        """
        embedder = self.embedder
        prompt = embedder.prompt_for(prompt, prompt_name)
        none = np.empty((0, embedder.width(dimensions)), np.float32)
        inputs = embedder.inputs(texts, prompt, truncate)
        return np.concatenate([none, *embedder.passes(inputs, prompt, dimensions)])

    def require_embeddable(
        self, texts: Iterable[str], prompt: str | None = None, prompt_name: str | None = None
    ) -> None:
        """Raise what ``embed`` would for these texts, without computing anything."""
        for _ in self.embedder.inputs(texts, self.embedder.prompt_for(prompt, prompt_name), False):
            pass

    def rerank(
        self, query: str, texts: Iterable[str], truncate: bool = False
    ) -> NDArray[np.float32]:
        """Return a raw score for each text, in their order. A higher one answers ``query`` better.

        A text that does not fit beside the query raises an error, unless ``truncate`` is set.
        """
        passes = self.reranker.passes(self.reranker.inputs(query, texts, truncate))
        return np.concatenate([np.empty(0, np.float32), *passes])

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
        """Reply to messages such as ``{"role": "user", "content": "Hi"}``. Iterate for the text.

        If the last message is the assistant's, the reply continues it.

        Args:
            messages: The conversation, in the format of OpenAI's chat API.
            template: A chat template to use in place of the model's own: "chatml", "llama2" or the
                path of a Jinja file.
            variables: Variables of the template, such as ``{"enable_thinking": False}``.
            tools: The functions that the model may call. They, ``tool_choice`` and
                ``parallel_tool_calls`` are as in OpenAI's API.
        """
        from harness.chat.template import ChatTemplate

        settings = checked(settings, True, self.tokenizer)
        chosen, context = ChatTemplate(self.tokenizer, template, variables), self.config.seq_len
        prompt = chosen.prompt(
            _listed(messages), context, _listed(tools), tool_choice, parallel_tool_calls
        )
        return self._stream(self._reply(prompt, settings))

    def choose(
        self,
        prompt: Prompt | Messages,
        options: Iterable[str],
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        prompt_cache_key: str | None = None,
    ) -> ChoiceResult:
        """Return the probability of each option as the reply to messages, or after a raw prompt.

        Nothing is sampled. The model does not see the options, so name them in the prompt.

        If one option is the start of another, it is scored together with what would end it. After
        messages, that is the end of the turn. After a raw prompt, it is punctuation, a line break
        or a stop token. ``template`` and ``variables`` are as in ``chat``.
        """
        request = self._choice(prompt, options, template, variables, prompt_cache_key)
        self._runner.finish(request)
        return request.result()

    async def achoose(
        self,
        prompt: Prompt | Messages,
        options: Iterable[str],
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        prompt_cache_key: str | None = None,
        executor: Executor | None = None,
    ) -> ChoiceResult:
        """The same as ``choose``, for asyncio.

        The text is tokenised on ``executor``, or on the event loop's default executor.
        """
        import asyncio

        request = await asyncio.get_running_loop().run_in_executor(
            executor, self._choice, prompt, options, template, variables, prompt_cache_key
        )
        await self._runner.finish_async(request)
        return request.result()

    def score(
        self,
        prompt: Prompt | Messages,
        continuation: Prompt,
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """Return the natural log-probability of each token that ``continuation`` adds.

        If ``prompt`` is a list of messages, the continuation is the start of the reply.
        """
        joined = self._joined(prompt, template, variables)
        before = joined.ids
        if not isinstance(continuation, str):
            ids = before + self.config.token_ids(continuation)
        elif isinstance(prompt, str) and prompt:
            ids = prompt_ids(prompt + continuation, self.tokenizer, self.config)
        else:
            reject_huge_prompt(self.tokenizer, continuation, self.config.seq_len)
            ids = joined.fixed_ids + joined.join.encode(self.tokenizer, continuation)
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
        choices: Iterable[str] | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Continue many prompts, ``batch_size`` at a time, and return the results in order.

        A prompt that fails gets an ``error``, and the others still run. Prompt i is seeded with
        ``seed + i``. With ``choices``, each prompt is answered as by ``choose``.
        """
        from harness.engine.rows import Row

        return list(
            self._batch(map(Row, _many(prompts)), None, None, choices, batch_size, settings)
        )

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        choices: Iterable[str] | None = None,
        batch_size: int = BATCH_SIZE,
        **settings: Unpack[GenerationSettings],
    ) -> list[Completion]:
        """Reply to many conversations, in the way that ``generate_batch`` continues prompts.

        If a conversation ends with the assistant's answer, the model does not see that answer. It
        comes back as the result's ``reference``.
        """
        from harness.engine.rows import Row

        rows = map(Row.of_messages, _many(conversations))
        return list(self._batch(rows, template, variables, choices, batch_size, settings))

    def stream_batch(
        self,
        rows: Iterable[Mapping[str, Any]] | PathLike,
        *,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        choices: Iterable[str] | None = None,
        batch_size: int = BATCH_SIZE,
        input_column: str | None = None,
        output_column: str | None = None,
        system: str | None = None,
        chat: bool | None = None,
        encoding: str = "utf-8",
        on_note: Callable[[str], object] = lambda note: None,
        **settings: Unpack[GenerationSettings],
    ) -> Iterator[Completion]:
        """Answer any number of records, and yield the results in order as they are ready.

        If a record has a reply, the model does not see it. It comes back as the result's
        ``reference``. A record's own generation settings override those of the call.

        Args:
            rows: Dicts such as ``{"prompt": ...}`` or ``{"messages": ...}``, or the path of a file
                of them, in any format that training reads.
            choices: If given, each record is answered with one of these, as by ``choose``.
            batch_size: How many records are in progress at once.
            input_column: The field that holds the prompt or the user's message.
            output_column: The field that holds the reply.
            system: The system prompt for conversations that have none.
            chat: True makes a lone ``prompt`` the user's message, and False continues it as raw
                text. By default it is raw text, unless the model is a run that was tuned on
                conversations or the call implies a chat, as ``system`` and ``template`` do.
            encoding: The file's text encoding.
            on_note: It is called once with each notice, such as that a field is not read.
        """
        from harness.engine.rows import RowReader

        columns = self.record_columns(input_column, output_column, system)
        expects_template = self._expects_chats or template is not None or bool(variables)
        reader = RowReader(
            self.tokenizer, columns, chat, expects_template, on_note, choices is not None
        )
        source = expand_user(rows) if isinstance(rows, str | os.PathLike) else _many(rows)
        return self._batch(
            reader.rows(source, encoding), template, variables, choices, batch_size, settings
        )

    def record_columns(self, input: str | None, output: str | None, system: str | None) -> Columns:
        """Return how to read records. None means what a tuned classifier was trained with."""
        from harness.data.records import Columns

        tuned = self._label_record and Columns(*self._label_record.prompting)
        return Columns(input, output, system, tuned)

    def fingerprint(self) -> str:
        """A digest of the tokenizer and of some logits, which depend on every layer's weights."""
        import hashlib

        tokenizer, config = self.tokenizer, self.config
        tokens = np.linspace(0, config.vocab_size - 1, min(8, config.seq_len), dtype=int)
        pieces = [tokenizer.token_bytes(token) for token in range(config.vocab_size)]
        rest = config, tokenizer.config, pieces, self._expects_chats
        return hashlib.sha256(self.logits(tokens).tobytes() + ascii(rest).encode()).hexdigest()

    def _batch(
        self,
        rows: Iterable[Row | None],
        template: str | None,
        variables: Mapping[str, Any] | None,
        choices: Iterable[str] | None,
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

        if choices is None:
            return run_batch(self._runner, rows, request_for, first_seed, batch_size)
        options = OptionSet(choices, self._info)
        require_unconstrained(settings)

        def choice_for(row: Row, seed: int) -> ChoiceRequest:
            own = checked({**settings, **row.settings})
            require_unconstrained(own)
            if row.messages is None:
                prompt = JoinedPrompt.of_text(row.prompt, self._info)
            else:
                tools = row.options.get("tools")
                prompt = JoinedPrompt.of_chat(row.messages, tools, chat_template(), self._info)
            return ChoiceRequest(prompt, options, self._info, own["prompt_cache_key"])

        return run_batch(self._runner, rows, choice_for, first_seed, batch_size)

    def sequence(self, capacity: int | None = None) -> Sequence:
        """Return an empty sequence with room for ``capacity`` tokens, or for the whole context."""
        cache = self._engine.new_cache(capacity, adapter=self._info.adapter)
        return Sequence(self._runner, self._info, cache, [])

    def step(self, feeds: Iterable[tuple[Sequence, Iterable[int]]]) -> NDArray[np.float32]:
        """Feed each sequence its tokens, all in one batch.

        Returns the next-token logits of each sequence: (len(feeds), vocab_size).
        """
        return step(self._runner, feeds)

    def _stream(self, request: GenerationRequest) -> TextStream:
        if not (self._is_chunk_invariant or self._info.is_shared):
            request.use_prefix_cache = False  # It could change the text of a repeated call.
        return TextStream(self._runner, request)

    def _joined(
        self, prompt: Prompt | Messages, template: str | None, variables: Mapping[str, Any] | None
    ) -> JoinedPrompt:
        if is_chat(prompt := _listed(prompt)):
            from harness.chat.template import ChatTemplate

            chosen = ChatTemplate(self.tokenizer, template, variables)
            return JoinedPrompt.of_chat(prompt, None, chosen, self._info)
        if template is not None or variables:
            raise UsageError("A template is for messages. Give messages, or leave it out.")
        return JoinedPrompt.of_text(prompt, self._info)

    def _choice(
        self,
        prompt: Prompt | Messages,
        options: Iterable[str],
        template: str | None,
        variables: Mapping[str, Any] | None,
        cache_key: str | None,
    ) -> ChoiceRequest:
        checked({"prompt_cache_key": cache_key})
        joined = self._joined(prompt, template, variables)
        return ChoiceRequest(joined, OptionSet(options, self._info), self._info, cache_key)

    def _reply(self, prompt: ChatPrompt, settings: GenerationSettings) -> GenerationRequest:
        return GenerationRequest(prompt.ids, settings, self._info, reply=True, spec=prompt.spec)

    def _require_hidden_states(self, engine: Engine) -> None:
        if not engine.gives_hidden_states:
            able = plugins.installed().with_hidden_states(self.config.features)
            remedy = f"Load the model with backend={able.name!r}." if able else "None here can."
            raise BackendError(f"The backend {self.backend} cannot give hidden states. {remedy}")

    def close(self) -> None:
        """Free the weights, caches and threads. This also happens when the model is collected."""
        if not self._owns_weights:
            return
        if self._reader:
            self._reader.close()
            return
        self._engine.close()
        self._runner.between_steps(self._runner.scheduler.prefix_cache.clear)
        if self._speculator:
            self._speculator.close()


def _many(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"A batch takes a list, not one {type(items).__name__}. Put it in [ ].")
    return items


def _listed(messages: Any) -> Any:
    return list(messages) if isinstance(messages, Iterator) else messages
