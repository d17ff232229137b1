"""Any program with llama2.c's command line, as a peer."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from harness.bench.contracts import Peer, Session, Subject, Timing, Unsupported, Workload
from harness.bench.peers import files
from harness.bench.peers.command import Command, failure
from harness.bench.peers.stopwatch import Watched, watch
from harness.checkpoint import Config
from harness.errors import UsageError
from harness.ports.labels import find_tokens

PLACEHOLDERS = ("model", "model_int8", "tokenizer", "steps", "threads")
FEWEST_STEPS = 16  # a shorter run shows too few arrivals to time
ATTEMPTS = 3  # tokens arrive together if the program buffers them, but also if we wake late
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_OWN_SPEED = re.compile(r"achieved tok/s:\s*([0-9]+\.?[0-9]*)")


class Llama2cProgram(Peer):
    def __init__(self, name: str, command: Command) -> None:
        self.name = name
        self.words = _completed(command)
        self.precision = "int8" if "model_int8" in _placeholders(self.words) else "float32"

    def refuses(self, config: Config, workload: Workload) -> str | None:
        if workload.kind != "decode":
            return f"llama2.c's command line has no {workload.kind} mode"
        return None

    def prepare(self, subject: Subject) -> None:
        files.llama2c_file(subject, self.precision)
        files.labels_file(subject)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        model = files.llama2c_file(subject, self.precision)
        values = {"model": model, "model_int8": model, "tokenizer": files.labels_file(subject)}
        return _Runs(self.words, {**values, "threads": threads}, subject.checkpoint.config.seq_len)


def _placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def _completed(command: Command) -> list[str]:
    """The command with whatever it leaves out. runq and llama2.mojo are known by file name."""
    words = list(command.words)
    given = _placeholders(words)
    if unknown := given - set(PLACEHOLDERS):
        raise UsageError(
            f"A peer's command has the unknown placeholder {{{min(unknown)}}}. "
            f"Choose from {', '.join(f'{{{name}}}' for name in PLACEHOLDERS)}."
        )
    if not given & {"model", "model_int8"}:
        words.append("{model_int8}" if command.mentions("runq") else "{model}")
    flags = {"tokenizer": "-z", "steps": "-n"}
    if command.mentions(".*mojo"):
        flags["threads"] = "-j"
    for name, flag in flags.items():
        if name not in given:
            words += [flag, f"{{{name}}}"]
    return [*words, "-t", "0"]


class _Runs(Session):
    """Starts the program afresh for each sample. Its start-up and first token are not timed."""

    def __init__(self, words: Sequence[str], values: dict[str, object], context: int) -> None:
        self._words, self._values, self._context = words, values, context
        self._environment = {**os.environ, "OMP_NUM_THREADS": str(values["threads"])}
        self._text_length: int | None = None  # known once its greedy text has ended by itself

    def greedy(self, count: int) -> list[int]:
        return find_tokens(self._generate(count, 1).stdout)[:count]

    def run(self, workload: Workload) -> Timing:
        steps = min(workload.depth + max(workload.length, FEWEST_STEPS), self._context)
        untimed = max(1, workload.depth)
        # A text that ends early is timed as far as it goes, if that is a fair part of the work.
        enough = max(1, (steps - untimed) // 2)
        for _ in range(ATTEMPTS):
            watched = self._generate(steps, untimed)
            end = watched.arrivals[-1]
            if end.tokens - untimed < enough:
                raise Unsupported(f"its greedy text ends after {end.tokens} of {steps} tokens")
            start = next(arrival for arrival in watched.arrivals if arrival.tokens >= untimed)
            if end.tokens - start.tokens >= enough:
                return Timing(
                    end.tokens - start.tokens, end.seconds - start.seconds, own_clock=False
                )
        speeds = _OWN_SPEED.findall(watched.stdout + watched.stderr)
        if workload.depth or not speeds or not float(speeds[-1]):
            raise Unsupported("its tokens arrive all at once; flush stdout after each")
        return Timing(end.tokens - 1, (end.tokens - 1) / float(speeds[-1]))

    def _generate(self, steps: int, untimed: int) -> Watched:
        values = {**self._values, "steps": steps}
        words = [_PLACEHOLDER.sub(lambda name: str(values[name[1]]), word) for word in self._words]
        last = min(steps, self._text_length or steps)
        watched = watch(words, self._environment, [untimed, last])
        printed = len(find_tokens(watched.stdout))
        if not printed or printed != watched.arrivals[-1].tokens:
            raise failure("printed no tokens that could be read", watched.stderr or watched.stdout)
        if printed > steps:
            raise failure(f"printed {printed} tokens when asked for {steps}", "")
        if printed < steps:
            self._text_length = printed
        return watched
