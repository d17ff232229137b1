"""What is kept out of the speed of a program that is started afresh for each sample."""

from __future__ import annotations

from typing import NamedTuple

from harness.bench.contracts import Session


class Launch(NamedTuple):
    startup_s: float  # until its first token
    warmup_s: float  # spent on the slow tokens after that, as while a JIT compiles
    warmup_tokens: int
    token_s: float  # for each of the rest


class LaunchingSession(Session):
    launch: Launch | None = None  # the latest, unless its tokens came all at once
