"""Ports of llama2.c as peers, from a command or from a ports file."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.bench.contracts import (
    Launch,
    LaunchingSession,
    Peer,
    Session,
    Subject,
    Timing,
    Unsupported,
    Workload,
)
from harness.bench.peers import files
from harness.bench.programs import (
    Arrival,
    Program,
    ProgramOutput,
    end_of_warm_up,
    failure,
    marks_between,
    watch,
)
from harness.bench.results import Contender, PartVerdict, git_output, shareable, without_folders
from harness.errors import UsageError
from harness.ports.check import DEFAULT_TIMEOUT, candidate_for, verdicts
from harness.ports.command import Arguments, Port, Template, working_folder
from harness.ports.fixtures import Layout, find_tokens
from harness.ports.invocations import Failure, Verdict
from harness.ports.program import LINE_WIDTH, cause_line, run_program
from harness.ports.tokenizer import repeating_model

# A shorter run shows too few arrivals to time, unless each token takes a while.
FEWEST_STEPS, FEWEST_SLOW_STEPS, SLOW_TOKEN_SECONDS = 16, 3, 0.1
TRIAL_STEPS = 4
ATTEMPTS = 3  # tokens arrive together if the program buffers them, but also if we wake late
CHECK_SECONDS = 3.0  # a slower program is judged by the tokens that it has made by then
_OWN_SPEED = re.compile(r"achieved tok/s:\s*([0-9]+\.?[0-9]*)")


class Llama2cProgram(Peer):
    kinds = ("decode", "start")

    def __init__(self, name: str, template: Template) -> None:
        self.name, self.template, self.precision = name, template, template.precision
        # Few runtimes heed OMP_NUM_THREADS, so such a port is held to that many cores.
        self.confined = template.complete

    @functools.cached_property
    def layout(self) -> Layout:
        return candidate_for(self.template).layout

    @functools.cached_property
    def labels_bytes(self) -> bool:
        """True if the port prints a label that stands in a byte token's place."""
        with tempfile.TemporaryDirectory(prefix="harness-labels-") as scratch:
            trial = Subject(repeating_model("<0x5A>"), Path(scratch))
            model, labels = self._labelled_files(trial)
            words = self.template.fill(model, labels, Arguments(TRIAL_STEPS))
            folder = working_folder(self.template, labels, trial.scratch)
            return bool(find_tokens(run_program(words, DEFAULT_TIMEOUT, folder).stdout))

    def prepare(self, subject: Subject) -> None:
        self.files_for(subject)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        return _Runs(self, subject, threads)

    def files_for(self, subject: Subject) -> tuple[Path, Path]:
        """Return the model file and the tokenizer file to give the port."""
        if self.labels_bytes:
            return self._labelled_files(subject)
        return files.files_with_bytes(subject, self.precision, self.layout)

    def _labelled_files(self, subject: Subject) -> tuple[Path, Path]:
        return files.llama2c_file(subject, self.precision), files.labels_file(subject, self.layout)


class ListedPort(Llama2cProgram):
    """A port from a ports file, which is also put through ``harness check``."""

    def __init__(self, port: Port) -> None:
        super().__init__(port.name, port.template)
        self.language, self.confined = port.language, True

    def unavailable(self) -> str | None:
        try:
            self.template.program()
        except UsageError as error:
            return str(error)
        return None

    def version(self) -> str | None:
        return git_output(self.template.folder, "rev-parse", "--short", "HEAD")

    def description(self) -> Contender:
        return Contender(language=self.language, command=shareable(self.template.words))

    def run_checks(self, timeout: float) -> dict[str, PartVerdict]:
        with tempfile.TemporaryDirectory(prefix="harness-check-") as discarded:
            candidate = candidate_for(self.template, timeout, Path(discarded))
            self.layout = candidate.layout
            return {verdict.part: _summary(verdict) for verdict in verdicts(candidate)}


class _Runs(LaunchingSession):
    """A session that starts the port afresh for each sample."""

    def __init__(self, peer: Llama2cProgram, subject: Subject, threads: int) -> None:
        self._template, self._threads = peer.template, threads
        self._cores = threads if peer.confined else None
        self._model, self._labels = peer.files_for(subject)
        scratch = Path(tempfile.mkdtemp(dir=subject.scratch))
        self._folder = working_folder(peer.template, self._labels, scratch)
        self._context = subject.checkpoint.config.seq_len
        self._text_length: int | None = None  # known once its greedy text has ended by itself

    def greedy(self, count: int) -> list[int]:
        output = self._generate(count, 1, CHECK_SECONDS)
        self._timed_span(output, 1)
        return find_tokens(output.stdout)[:count]

    def run(self, workload: Workload) -> Timing:
        if workload.kind == "start":
            return Timing(1, self._generate(1, 1).arrivals[0].seconds, own_clock=False)
        slow = self.launch and self.launch.token_s > SLOW_TOKEN_SECONDS
        length = max(workload.length, FEWEST_SLOW_STEPS if slow else FEWEST_STEPS)
        steps, untimed = min(workload.depth + length, self._context), max(1, workload.depth)
        # A text that ends early is timed as far as it goes, if that is a fair part of the work.
        enough = max(1, (steps - untimed) // 2)
        for _ in range(ATTEMPTS):
            output = self._generate(steps, untimed)
            made = output.arrivals[-1].tokens
            if made - untimed < enough:
                raise Unsupported(f"its greedy text ends after {made} of {steps} tokens")
            if span := self._timed_span(output, untimed, enough):
                start, end = span
                return Timing(end.tokens - start.tokens, end.seconds - start.seconds, False)
        speeds = _OWN_SPEED.findall(output.stdout + output.stderr)
        if workload.depth or not speeds or not float(speeds[-1]):
            raise Unsupported("its tokens arrive all at once; flush stdout after each")
        return Timing(made - 1, (made - 1) / float(speeds[-1]))

    def _timed_span(
        self, output: ProgramOutput, untimed: int, enough: int = 1
    ) -> tuple[Arrival, Arrival] | None:
        """Return the two arrivals to time between, or None if too few tokens came apart.

        This also sets ``launch``.
        """
        arrivals = [arrival for arrival in output.arrivals if arrival.tokens >= untimed]
        first, end = arrivals[0], arrivals[-1]
        if end.tokens - first.tokens < enough:
            self.launch = None
            return None
        start = end_of_warm_up(arrivals)
        self.launch = Launch(
            startup_s=output.arrivals[0].seconds,
            warmup_s=start.seconds - first.seconds,
            warmup_tokens=start.tokens - first.tokens,
            token_s=(end.seconds - start.seconds) / (end.tokens - start.tokens),
        )
        return start, end

    def _generate(self, steps: int, untimed: int, time_limit: float | None = None) -> ProgramOutput:
        arguments = Arguments(steps, temperature=0, threads=self._threads)
        words = self._template.fill(self._model, self._labels, arguments)
        environment = {**os.environ, "OMP_NUM_THREADS": str(self._threads)}
        counts = self._template.takes("steps")
        output = watch(
            Program(words, environment, self._folder, self._cores),
            marks_between(untimed, min(steps, self._text_length or steps)),
            most=None if counts else steps,
            time_limit=time_limit,
        )
        printed = len(find_tokens(output.stdout))
        if not printed or printed != output.arrivals[-1].tokens:
            raise failure("printed no tokens that could be read", output.stderr or output.stdout)
        if printed > steps and counts:
            raise failure(f"printed {printed} tokens when asked for {steps}", "")
        if printed < steps and not output.stopped:
            self._text_length = printed
        return output


def _summary(verdict: Verdict) -> PartVerdict:
    faults = {failure.case: _fault(failure) for failure in verdict.failures}
    return {"passed": len(verdict.passed), "faults": faults, "not_offered": [*verdict.not_offered]}


def _fault(failure: Failure) -> str:
    if failure.cause:
        return f"{failure.problem}. Likely cause: {failure.cause}"
    said = without_folders(cause_line(failure.result.diagnostics))[:LINE_WIDTH]
    return f"{failure.problem}: {said}" if said else failure.problem
