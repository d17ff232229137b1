"""Runs a benchmark: checks the contenders, then loads, checks, warms up and times each model."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from harness.bench import results, tasks
from harness.bench.contender_run import ContenderRun, contender_process
from harness.bench.contracts import TEXT_KINDS, Kind, Peer, Probe
from harness.bench.limits import Limits
from harness.bench.output_check import OutputCheck
from harness.bench.peers.llama2c import ListedPort
from harness.bench.plan import BenchModel, Plan
from harness.bench.results import Contender, Results, Status, without_folders
from harness.bench.workloads import BackendPeer
from harness.errors import UsageError
from harness.system.machine import available_bytes
from harness.system.worker import Failure, Worker

MEMORY_SHARE = 0.8  # of what is free: the contenders' needs are estimates


class Benchmark:
    """One run. ``results`` holds finished cells only, so it can be shown after Ctrl-C too."""

    def __init__(
        self,
        models: Sequence[BenchModel],
        peers: Sequence[Peer],
        plan: Plan,
        probes: Sequence[Probe] = (),
    ) -> None:
        names = [peer.name for peer in peers]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"Two contenders are named {repeated[0]}. Give each its own name.")
        _require_known_settings(peers, plan)
        self._models, self._peers, self._plan = models, peers, plan
        self._limits = Limits(probes)
        self._costs: dict[str, tasks.TokenCost] = {}
        self._excluded: dict[str, tuple[Status, str]] = {}
        self._wrong_trainers: dict[str, str] = {}
        self._announce: Callable[[str], None] = lambda activity: None
        cells = sum(
            len(_variants(p, part)) * len(part.kinds) for p in peers for part in plan.parts()
        )
        self.total = len(models) * len(plan.threads) * cells
        self.results = Results(results.describe())

    def run(
        self,
        announce: Callable[[str], None] = lambda activity: None,
        on_cells: Callable[[], None] = lambda: None,
    ) -> Results:
        self._announce = announce
        for peer in self._peers:
            self._check_contender(peer)
            for variant in _variants(peer, self._plan)[1:]:
                about = self.results.contenders[peer.name].copy()
                about.pop("compile_and_check_s", None)
                self.results.contenders[variant.name] = about
        for model, plan in itertools.product(self._models, self._plan.parts()):
            with _scratch() as scratch, ExitStack() as stack:
                runs = list(self._runs(model, plan, Path(scratch)))
                for run in runs:
                    stack.callback(run.close)
                for finished, kinds in self._run_model(model, plan.kinds, runs):
                    for run in finished:
                        for kind in kinds:
                            self.results.add(run.cells[kind])
                    on_cells()
        self.results.complete = True
        return self.results

    def _check_contender(self, peer: Peer) -> None:
        """Record what the contender is, and exclude it if it is unavailable or wrong."""
        about = self.results.contenders[peer.name] = Contender(precision=peer.precision)
        if isinstance(peer, ListedPort):
            about.update(peer.description())
        if reason := peer.unavailable():
            self._excluded[peer.name] = "skipped", reason
        elif reason := tasks.pickling_error(peer):
            self._excluded[peer.name] = "failed", reason
        elif isinstance(peer, BackendPeer):
            self._announce(f"checking {peer.name}")
            about["kernels"], began = peer.backend.kernels(), time.perf_counter()
            try:
                with _scratch() as scratch, contender_process(Path(scratch)) as worker:
                    cost = worker.call(self._plan.load_timeout, tasks.check_inference, peer.backend)
                    if "train" in self._plan.kinds and "train" in peer.kinds:
                        self._check_trainer(peer, worker)
                self._costs[peer.name] = cost
            except Failure as failure:
                self._excluded[peer.name] = "failed", str(failure)
            about["compile_and_check_s"] = time.perf_counter() - began
        else:
            about["version"] = without_folders(peer.version() or "") or None
            if isinstance(peer, ListedPort):
                self._announce(f"checking {peer.name}")
                try:
                    about["verdicts"] = peer.run_checks(self._plan.timeout)
                except UsageError as error:  # it cannot be started
                    self._excluded[peer.name] = "failed", str(error)

    def _check_trainer(self, peer: BackendPeer, worker: Worker) -> None:
        try:
            worker.call(self._plan.load_timeout, tasks.check_trainer, peer.backend)
        except Failure as failure:
            self._wrong_trainers[peer.name] = str(failure)

    def _runs(self, model: BenchModel, plan: Plan, scratch: Path) -> Iterator[ContenderRun]:
        for threads, peer in itertools.product(self._plan.threads, self._peers):
            excluded, cost = self._excluded.get(peer.name), self._costs.get(peer.name)
            if "train" in plan.kinds and peer.name in self._wrong_trainers:
                excluded = "failed", self._wrong_trainers[peer.name]
            for variant in _variants(peer, plan):
                for setting in [""] if excluded else _settings(variant, plan):
                    run = ContenderRun(variant, setting, threads, model, plan, scratch, cost)
                    if excluded:
                        run.end(*excluded)
                    run.skip_infeasible()
                    yield run

    def _run_model(
        self, model: BenchModel, kinds: Sequence[Kind], runs: list[ContenderRun]
    ) -> Iterator[tuple[list[ContenderRun], Sequence[Kind]]]:
        """Yield runs, and which of their cells have just become final."""
        groups = _groups(runs, int(available_bytes() * MEMORY_SHARE))
        yield [run for run in runs if not run.running], kinds
        output_check = OutputCheck(model.open())
        for number, group in enumerate(groups):
            self._measure_limits(model, group)
            check = self._load_and_check_losses if "train" in kinds else self._load_and_check
            check(model, group, output_check)
            for kind in kinds:
                self._time(model, group, kind)
                for run in group:
                    run.cells[kind].group = number
                self._measure_limits(model, group)
                yield group, [kind]
            for run in group:
                run.close()

    def _measure_limits(self, model: BenchModel, group: list[ContenderRun]) -> None:
        """Take another reading, and bring the ceilings of the cells timed so far up to date."""
        if set(TEXT_KINDS) & group[0].cells.keys():  # no roofline applies to these
            return
        self._announce(f"{model.name}: measuring the machine's limits")
        for precision, threads in dict.fromkeys((e.peer.precision, e.threads) for e in group):
            limit = self._limits.measure(model, precision, threads)
            if limit:
                self.results.set_limit(limit)
                for run in group:
                    if (run.peer.precision, run.threads) == (precision, threads):
                        run.set_ceilings(limit)

    def _load_and_check(
        self, model: BenchModel, group: list[ContenderRun], output_check: OutputCheck
    ) -> None:
        outputs, checkpoint = {}, model.open()
        for run in group:
            self._announce(f"{model.name}: loading {run}")
            output = run.load(output_check.tokens)
            if output is not None:
                outputs[run] = output
        self._announce(f"{model.name}: checking the outputs")
        output_check.precompute(outputs.values())
        for run, output in outputs.items():
            for cell in run.cells.values():
                cell.checked = "tokens" if isinstance(output, list) else "logits"
            if error := output_check.error(output, run.peer.arithmetic(checkpoint)):
                run.end("failed", error)

    def _load_and_check_losses(
        self, model: BenchModel, group: list[ContenderRun], output_check: OutputCheck
    ) -> None:
        for run in group:
            self._announce(f"{model.name}: loading {run} to train")
            loss = run.first_loss()
            if loss is not None:
                run.cells["train"].checked = "loss"
                if error := output_check.loss_error(loss, run.workloads["train"]):
                    run.end("failed", error)

    def _time(self, model: BenchModel, group: list[ContenderRun], kind: Kind) -> None:
        self._announce(f"{model.name}: timing {kind}")
        for run in group:
            if kind in run.running:
                run.warm_up(kind)
        for repeat in range(max(run.repeats[kind] for run in group)):
            first = repeat % len(group)  # so that nobody always goes first
            for run in group[first:] + group[:first]:
                if kind in run.running and repeat < run.repeats[kind]:
                    run.take_sample(kind, repeat)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="harness-bench-")


def _groups(runs: list[ContenderRun], room: int) -> list[list[ContenderRun]]:
    """Group the runs so that each group fits in memory, since only those can take turns."""
    groups: list[list[ContenderRun]] = []
    for run in runs:
        if not run.running:
            continue
        need = run.memory()
        if need > room:
            sizes = f"needs about {need / 1e9:,.1f} GB, and {room / 1e9:,.1f} GB can be spared"
            run.end("skipped", f"too large for memory: {sizes}")
            continue
        fitting = (each for each in groups if need + sum(map(ContenderRun.memory, each)) <= room)
        if group := next(fitting, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _settings(peer: Peer, plan: Plan) -> Sequence[str]:
    offered = peer.settings_for(plan.kinds)
    return [setting for setting in offered if setting in plan.settings] or offered


def _require_known_settings(peers: Sequence[Peer], plan: Plan) -> None:
    for setting in plan.settings:
        known = {it for p in peers for part in plan.parts() for it in p.settings_for(part.kinds)}
        if setting not in known:
            choices = ", ".join(map(repr, sorted(filter(None, known))))
            remedy = f"Choose from {choices}." if choices else "Add a --peer that has it."
            raise UsageError(f"No contender has the setting {setting!r} here. {remedy}")


def _variants(peer: Peer, plan: Plan) -> list[Peer]:
    """Return the peer and, where it applies, the same backend without speculative decoding."""
    if "generate" in plan.kinds and isinstance(peer, BackendPeer) and peer.backend.chunk_invariant:
        return [peer, peer.without_speculation()]
    return [peer]
