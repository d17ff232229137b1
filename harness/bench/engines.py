"""The workloads as a backend does them, behind the same interface as any peer."""

from __future__ import annotations

import copy
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Guesses, Peer, Session, Subject, Timing, Workload, prompt_tokens
from harness.bench.replies import timed_reply
from harness.bench.serving import Clients
from harness.bench.steps import TrainerSession
from harness.contracts import Backend, Cache, CacheType, Engine, Options, TrainingPrecision
from harness.drafting import speculator_for
from harness.generation.feeding import feed_in_chunks
from harness.generation.speculation import Speculator
from harness.plugins import declared, open_engine, open_trainer
from harness.system.worker import Failure
from harness.text.tokenizer import Tokenizer

PLAIN_SUFFIX = " --no-speculate"


class EngineSession(Session):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._workload: Workload | None = None
        self._caches: list[Cache] = []
        self._inputs: list[list[int]] = []

    def ready(self, workload: Workload) -> None:
        engine, depth, old = self.engine, workload.depth, self._workload
        if old is None or (old.depth, old.batch) != (depth, workload.batch):
            self._caches = []
        if not self._caches or self._caches[0].capacity < depth + workload.length:
            self._caches = self._filled_caches(workload)
        self._workload = workload
        fed = workload.length if workload.kind == "prefill" else 1
        self._inputs = [
            prompt_tokens(engine.config, depth + fed, sequence)[depth:]
            for sequence in range(workload.batch)
        ]
        for cache in self._caches:
            cache.truncate(depth)

    def _filled_caches(self, workload: Workload) -> list[Cache]:
        engine, depth = self.engine, workload.depth
        # Room to grow, so that a longer trial does not pay for the depth again.
        cache = engine.new_cache(min(engine.config.seq_len, depth + max(workload.length, 256)))
        list(feed_in_chunks(engine, cache, prompt_tokens(engine.config, depth), "none"))
        return [cache, *(cache.copy() for _ in range(workload.batch - 1))]

    def run(self, workload: Workload) -> Timing | None:
        engine, caches, inputs = self.engine, self._caches, self._inputs
        if workload.kind == "prefill":
            *_, logits = feed_in_chunks(engine, caches[0], inputs[0], "last")
            logits.argmax()
            return None
        for _ in range(workload.length):
            logits = engine.forward([(c, t, "last") for c, t in zip(caches, inputs, strict=True)])
            inputs = logits.argmax(axis=1, keepdims=True).tolist()
        return None

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """As a prompt and then one decoding step, since each may have kernels of its own."""
        with self.engine.new_cache(len(tokens)) as cache:
            parts = filter(None, [tokens[:-1], tokens[-1:]])
            return np.concatenate([self.engine.forward([(cache, part, "all")]) for part in parts])


class ReplySession(EngineSession):
    def __init__(self, engine: Engine, speculator: Speculator | None, tokenizer: Tokenizer) -> None:
        super().__init__(engine)
        self._speculator, self._tokenizer, self._guesses = speculator, tokenizer, Guesses(0, 0)

    def ready(self, workload: Workload) -> None:
        pass

    def run(self, workload: Workload) -> Timing:
        timing, self._guesses = timed_reply(
            self.engine, self._speculator, self._tokenizer, workload
        )
        return timing

    def guesses(self) -> Guesses:
        return self._guesses


class ServerSession(Clients):
    """``harness serve``, in a process of its own as any server would be."""

    def __init__(self, backend: Backend, subject: Subject, options: Options, clients: int) -> None:
        self._open = partial(open_engine, backend, subject.checkpoint, options)
        flags = f"--port 0 -j {options.threads} --cache {options.cache} --parallel {clients}"
        command = [
            sys.executable,
            "-P",
            "-m",
            "harness",
            "serve",
            str(subject.path),
            *flags.split(),
        ]
        command += ["--backend", backend.name]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, self._process.kill)
        assert self._process.stdout
        if not (base_url := self._process.stdout.readline().strip()):
            raise Failure(f"harness serve ended with status {self._process.wait()}")
        super().__init__(base_url, os.environ.get("HARNESS_API_KEY"))

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._open() as engine:
            return EngineSession(engine).logits(tokens)


class BackendPeer(Peer):
    def __init__(self, backend: Backend, cache: CacheType = "float32") -> None:
        """A backend that lacks that type of cache keeps its own."""
        self._cache: CacheType = cache if cache in backend.cache_types else "float32"
        self.backend, self.name, self.precision = backend, backend.name, backend.precision
        self.features, self.training_features = map(
            declared, (backend.features, backend.training_features)
        )
        self.kinds = (*self.kinds, "generate", "serve")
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
        if workloads[0].kind == "train":
            return TrainerSession(open_trainer(self.backend, subject.checkpoint, options))
        engine = open_engine(self.backend, subject.checkpoint, options)
        if workloads[0].kind != "generate":
            return EngineSession(engine)
        speculator = speculator_for(self.backend, engine) if self._speculates else None
        return ReplySession(engine, speculator, subject.tokenizer())
