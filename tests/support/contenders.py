"""Backends and peers that misbehave on the timed model alone, so that they pass conformance."""

import os
import signal
import time
from dataclasses import dataclass

import numpy as np

from harness.bench.contracts import Peer, Session, Timing
from harness.bench.model_session import engine_logits
from harness.bench.workloads import BackendPeer
from harness.checkpoint import Config
from harness.contracts import Backend, Engine, Options
from harness_backends.c_ref import CRef

TIMED = Config(
    dim=32, hidden_dim=64, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=333, seq_len=64
)


class FaultyEngine(Engine):
    def __init__(self, inner, fault):
        super().__init__(inner.config)
        self.inner, self.fault, self.cold = inner, fault, True

    def allocate(self, capacity):
        return self.inner.allocate(capacity)

    def copy_prefix(self, source, target, length):
        self.inner.copy_prefix(source, target, length)

    def resume_point(self, state, length):
        return self.inner.resume_point(state, length)

    def compute(self, steps):
        logits = np.frombuffer(self.inner.compute(steps), np.float32)
        if self.fault == "sleepy":
            time.sleep(self.cold + 0.01 * sum(len(step.tokens) for step in steps))
            self.cold = False
        if self.fault == "crashing" and len(steps) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hanging" and len(steps) > 1:
            time.sleep(1000)
        return -logits if self.fault in ("wrong", "always wrong") else logits


@dataclass
class Faulty(Backend):
    name: str

    def load(self, checkpoint, options):
        engine = CRef().load(checkpoint, options)
        affected = checkpoint.config == TIMED or self.name == "always wrong"
        return FaultyEngine(engine, self.name) if affected else engine


def faulty(*names):
    return [BackendPeer(Faulty(name)) for name in names]


@dataclass
class ClockedSession(Session):
    rate: float
    tokens: list | None
    log: str | None

    def run(self, workload):
        if self.log:
            print(self.rate, file=self.log, flush=True)
        time.sleep(0.11)  # longer than the shortest sample, so that each is one call
        return Timing(workload.tokens, workload.tokens / self.rate)

    def greedy(self, count):
        return self.tokens


@dataclass
class Clocked(Peer):
    """Reports the speed that its setting names, and the true greedy tokens plus ``offset``."""

    name: str
    rates: tuple = ("500",)
    offset: int | None = 0
    size: int = 0
    log: object = None

    def settings(self):
        return self.rates

    def memory(self, config):
        return self.size

    def start(self, subject, threads, setting, workloads):
        engine, tokens = CRef().load(subject.checkpoint, Options()), [1]
        for _ in range(8):
            tokens.append(int(engine_logits(engine, tokens)[-1].argmax()))
        output = None if self.offset is None else [token + self.offset for token in tokens[1:]]
        return ClockedSession(float(setting), output, self.log and self.log.open("a"))
