"""The workloads as our backends do them, behind the same interface as any peer."""

from __future__ import annotations

import copy
import functools
import http.client
import itertools
import json
import os
import subprocess
import sys
import time
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from harness.bench.choosing import ChoiceSession
from harness.bench.contracts import (
    TEXT_KINDS,
    Guesses,
    Peer,
    Session,
    Subject,
    Task,
    Timing,
    Unsupported,
    Workload,
    prompts,
)
from harness.bench.embedding import ModelEmbeddingSession
from harness.bench.model_session import ModelSession, engine_logits
from harness.bench.programs import START_PROMPT, START_TOKENS, time_start
from harness.chat.template import chat_ids
from harness.checkpoint import Config
from harness.contracts import Backend, CacheType, Options, TrainingPrecision
from harness.engine.params import checked
from harness.engine.speculative.corpus import ensure_table
from harness.model import MIN_SPECULATION_PARAMETERS, Model
from harness.plugins import argument_for, open_engine, open_trainer
from harness.system.worker import Failure
from harness.tokenizer.base import Tokenizer, is_chat_model
from harness.trainer import Tokens, Trainer
from harness.training.lora import start_adapters
from harness.training.optimizers import AdamW

TOP_P = 0.9


def questions() -> list[str]:
    return list(prompts()["questions"])


def prompt_count(task: Task) -> int:
    return len(prompts()[task])


def prompt_for(workload: Workload, tokenizer: Tokenizer, config: Config) -> list[int]:
    """In the model's chat template, if it is a chat model."""
    assert workload.task
    index = workload.prompt
    text = prompts()["warm_up"] if index is None else prompts()[workload.task][index]
    if is_chat_model(tokenizer):
        ids = chat_ids(tokenizer, [{"role": "user", "content": text}])
    else:
        ids = tokenizer.encode(text)
    if len(ids) >= config.seq_len:
        raise Unsupported(f"a prompt of {len(ids)} tokens does not fit in the model's context")
    return ids


RATE, CLIP, WEIGHT_DECAY = 3e-4, 1.0, 0.1


def training_batch(config: Config, workload: Workload, step: int) -> tuple[Tokens, Tokens]:
    """Random tokens and their targets. A repeated batch would be learnt, and gradients vanish."""
    shape = workload.batch, workload.length + 1
    ids = np.random.default_rng(step).integers(config.vocab_size, size=shape, dtype=np.int32)
    return ids[:, :-1].copy(), ids[:, 1:].copy()


class TrainingSession(Session):
    def __init__(self, config: Config) -> None:
        self._config, self._steps = config, itertools.count()

    @abstractmethod
    def step(self, tokens: Tokens, targets: Tokens) -> float:
        """Forward, backward, clipping and an AdamW update. Returns the loss before the update."""

    def ready(self, workload: Workload) -> None:
        self._batch = training_batch(self._config, workload, next(self._steps))

    def run(self, workload: Workload) -> None:
        self.step(*self._batch)

    def loss(self, workload: Workload) -> float:
        self.ready(workload)
        return self.step(*self._batch)


class TrainerSession(TrainingSession):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.config)
        start_adapters(trainer, seed=0)
        self._trainer, self._optimizer = trainer, AdamW(trainer, CLIP, WEIGHT_DECAY)

    def step(self, tokens: Tokens, targets: Tokens) -> float:
        loss = self._trainer.backward(tokens, targets)
        self._optimizer.step(RATE, loss)
        return loss


TEMPERATURE = 0.8


class Clients(Session):
    """All ask at once, each a question that the server has not seen, for a reply of full length."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._url, self._numbers = urlsplit(base_url.rstrip("/")), itertools.count(1)
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._waits: list[float] = []
        with self._response("GET", "/models") as response:
            self._model = json.load(response)["data"][0]["id"]

    def run(self, workload: Workload) -> Timing:
        numbers, began = list(itertools.islice(self._numbers, workload.batch)), time.perf_counter()
        with ThreadPoolExecutor(workload.batch) as pool:
            replies = list(pool.map(self._ask, numbers, itertools.repeat(workload.length)))
        self._waits = [wait for _, wait in replies]
        return Timing(sum(tokens for tokens, _ in replies), time.perf_counter() - began, False)

    def waits(self) -> list[float]:
        return self._waits

    def _ask(self, number: int, length: int) -> tuple[int, float]:
        """The reply's tokens, and the seconds until its first text."""
        text = f"{number}. {questions()[number % len(questions())]}"
        body: dict[str, Any] = {
            "model": self._model,
            "messages": [{"role": "user", "content": text}],
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        body |= {"max_tokens": length, "temperature": TEMPERATURE, "top_p": TOP_P, "seed": number}
        began, wait, tokens = time.perf_counter(), None, None
        with self._response("POST", "/chat/completions", json.dumps(body)) as response:
            for line in response:
                if line.startswith(b"data: {") and (wait is None or b"_tokens" in line):
                    chunk = json.loads(line[5:])
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                    deltas = (choice["delta"] for choice in chunk.get("choices", ()))
                    if not wait and any(
                        d.get("content") or d.get("reasoning_content") for d in deltas
                    ):
                        wait = time.perf_counter() - began
        if tokens is None:
            raise Failure("its stream ended without a count of tokens")
        return tokens, wait or time.perf_counter() - began

    @contextmanager
    def _response(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(kind(self._url.netloc)) as connection:
            connection.request(method, (self._url.path or "/v1") + route, body, self._headers)
            response = connection.getresponse()
            if response.status != 200:
                said = response.read(300).decode(errors="replace")
                raise Failure(f"it answered with status {response.status}: {said}")
            yield response


PLAIN_SUFFIX = " --no-speculate"


class ReplySession(Session):
    """Whole replies through the library, timed from the first token to the last."""

    def __init__(self, model: Model, speculate: bool) -> None:
        self._model, self._speculate, self._guesses = model, speculate, Guesses(0, 0)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return engine_logits(self._model._engine, tokens)

    def run(self, workload: Workload) -> Timing:
        model = self._model
        settings = {"temperature": workload.temperature, "top_p": TOP_P, "seed": workload.seed}
        settings |= {"max_tokens": workload.length, "speculate": self._speculate}
        # Every setting is given, so that the model's own sampling defaults do not apply.
        stream = model.generate(
            prompt_for(workload, model.tokenizer, model.config), **checked(settings)
        )
        times = [time.perf_counter() for _ in stream.deltas()]
        sampled = len(stream.tokens) + (stream.finish_reason == "stop")
        self._guesses = Guesses(*stream.draft_tokens)
        return Timing(sampled - 1, times[-1] - times[0], own_clock=False)

    def guesses(self) -> Guesses:
        return self._guesses


class ServerSession(Clients):
    """``harness serve``, in a process of its own as any server would be."""

    def __init__(self, backend: Backend, subject: Subject, options: Options, clients: int) -> None:
        self._open = partial(open_engine, backend, subject.checkpoint, options)
        command = _command("serve", backend, subject, options)
        command += ["--port", "0", "--parallel", str(clients)]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, self._process.kill)
        assert self._process.stdout
        if not (base_url := self._process.stdout.readline().strip()):
            raise Failure(f"harness serve ended with status {self._process.wait()}")
        super().__init__(base_url, os.environ.get("HARNESS_API_KEY"))

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._open() as engine:
            return engine_logits(engine, tokens)


class StartSession(Session):
    """``harness run``, started afresh for each sample."""

    def __init__(self, backend: Backend, subject: Subject, options: Options) -> None:
        self._open = partial(open_engine, backend, subject.checkpoint, options)
        self._command = _command("run", backend, subject, options)
        self._command += ["-t", "0", "-i", START_PROMPT, "--max-tokens", str(START_TOKENS)]

    def run(self, workload: Workload) -> Timing:
        return time_start(self._command)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._open() as engine:
            return engine_logits(engine, tokens)


def _command(name: str, backend: Backend, subject: Subject, options: Options) -> list[str]:
    flags = ["--backend", argument_for(backend), "--cache", options.cache]
    flags += ["-j", str(options.threads)]
    return [sys.executable, "-P", "-m", "harness", name, str(subject.path), *flags]


class BackendPeer(Peer):
    def __init__(self, backend: Backend, cache: CacheType = "float32") -> None:
        """A backend that lacks that type of cache keeps its own."""
        self._cache: CacheType = cache if cache in backend.cache_types else "float32"
        self.backend, self.name, self.precision = backend, backend.name, backend.precision
        self.features, self.training_features = backend.features, backend.training_features
        self.kinds = (*self.kinds, *TEXT_KINDS)
        if backend.trains:
            self.kinds += ("train",)
        self._speculates = True

    def without_speculation(self) -> BackendPeer:
        plain = copy.copy(self)
        plain.name, plain._speculates = self.name + PLAIN_SUFFIX, False
        return plain

    def unavailable(self) -> str | None:
        return self.backend.unavailable()

    def settings(self) -> Sequence[str]:
        return ["" if self._cache == "float32" else f"{self._cache} cache"]

    def training_precisions(self) -> Sequence[TrainingPrecision]:
        return self.backend.training_precisions()

    def prepare(self, subject: Subject) -> None:
        """Build the n-gram table, as a user's first run does, so that no sample overlaps that."""
        config = subject.checkpoint.config
        speculates = config.n_parameters >= MIN_SPECULATION_PARAMETERS and not config.encoder
        if subject.tokenizer_path and self.backend.chunk_invariant and speculates:
            ensure_table(subject.tokenizer())

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        options = Options(
            threads=threads,
            cache=self._cache,
            training_precision=workloads[0].training_precision,
            adapters=workloads[0].adapters,
        )
        if workloads[0].kind == "serve":
            return ServerSession(self.backend, subject, options, workloads[0].batch)
        if workloads[0].kind == "start":
            return StartSession(self.backend, subject, options)
        if workloads[0].kind == "embed":
            return ModelEmbeddingSession(self.backend, subject, options, workloads[0])
        if workloads[0].kind == "train":
            return TrainerSession(open_trainer(self.backend, subject.checkpoint, options))
        if workloads[0].kind not in ("generate", "choose"):
            return ModelSession(self.backend, subject.checkpoint, options)
        model = Model(self.backend, subject.checkpoint, options, functools.cache(subject.tokenizer))
        if workloads[0].kind == "choose":
            return ChoiceSession(model)
        return ReplySession(model, self._speculates)
