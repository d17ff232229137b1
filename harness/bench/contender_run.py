"""One contender on one model, at one setting and thread count, and the cells that it fills."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.bench import tasks
from harness.bench.contracts import TEXT_KINDS, Kind, Launch, Peer, Unsupported, Workload
from harness.bench.limits import ceiling
from harness.bench.output_check import CHECKED_TOKENS, Output
from harness.bench.plan import FEWEST_REPEATS, BenchModel, Plan, default_length
from harness.bench.results import Cell, MeasuredLimit, Status
from harness.bench.workloads import prompt_count
from harness.plugins import training_needs
from harness.system.worker import Failure, Worker

SHORTEST_SAMPLE = 0.1  # seconds; a quicker workload is done several times in each sample
SHORTEST_PROMPT = 8  # fewer tokens than this would time decoding under another name
DEPTH_BUDGETS = 5  # filling the context happens once, and may take this many times the budget
LOADED_PER_SECOND = 1e7  # parameters; a slower load counts as hung
STEP_BUDGETS = 5  # TokenCost overstates a training step, so it may reach this many budgets
TRIAL_BUDGETS = 2  # a program that would need more than this is not tried at its full length
TRAINING_COPIES = 6  # of the weights: themselves, gradients, two moments and two packed layouts
WARM_UP_TOKENS = 100  # enough to build the draft model
PROCESS_BYTES = 200 << 20


class ContenderRun:
    def __init__(
        self,
        peer: Peer,
        setting: str,
        threads: int,
        model: BenchModel,
        plan: Plan,
        scratch: Path,
        cost: tasks.TokenCost | None,  # known for backends only
    ) -> None:
        self.peer, self.setting, self.threads = peer, setting, threads
        self._model, self._plan, self._scratch, self._cost = model, plan, scratch, cost
        self._worker: Worker | None = None
        self._launch: Launch | None = None  # of a program, when its output was checked
        self._taken: dict[Kind, list[tasks.Sample]] = {kind: [] for kind in plan.kinds}
        self.workloads = {kind: plan.workload(kind, model.config) for kind in plan.kinds}
        self.repeats = dict.fromkeys(plan.kinds, plan.repeats)
        self.cells = {kind: self._new_cell(each) for kind, each in self.workloads.items()}

    def _new_cell(self, workload: Workload) -> Cell:
        asked = None if workload.kind == "start" else self._plan.length
        return Cell(
            model=self._model.name,
            backend=self.peer.name,
            workload=workload.kind,
            threads=self.threads,
            weights="random" if self._model.is_random else "real",
            precision="bf16" if workload.training_precision == "bf16" else self.peer.precision,
            length=workload.length,
            depth=workload.depth,
            batch=workload.batch,
            shortened_from=asked if asked and asked > workload.length else None,
            setting=self.setting,
            task=workload.task,
            temperature=workload.temperature,
            rank=workload.rank,
            offered=workload.kind in self.peer.kinds,
        )

    def __str__(self) -> str:
        return f"{self.peer.name} ({self.setting})" if self.setting else self.peer.name

    @property
    def running(self) -> list[Kind]:
        """The workloads whose cells have neither failed nor been skipped."""
        return [kind for kind, cell in self.cells.items() if cell.status == "ok"]

    def end(self, status: Status, reason: str) -> None:
        for kind in self.running:
            self.cells[kind].end(status, reason)
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def memory(self) -> int:
        """Estimate the bytes that the contender's process will take."""
        config = self._model.config
        workloads = [self.workloads[kind] for kind in self.running]
        if "train" in self.running:
            positions = max(each.batch * (each.depth + each.length) for each in workloads)
            layers = config.n_layers * (10 * config.dim + 4 * config.hidden_dim)
            activations = positions * (layers + 3 * config.vocab_size) * 4
            copies = 1 if self._plan.rank else TRAINING_COPIES
            return copies * self.peer.memory(config) + activations + PROCESS_BYTES
        caches = max(it.batch * config.cache_bytes(it.depth + it.length) for it in workloads)
        draft = 1.2 * config.n_parameters if "generate" in self.running else 0
        return self.peer.memory(config) + int(draft) + caches + PROCESS_BYTES

    def skip_infeasible(self) -> None:
        """Skip what is known to be impossible or too slow, before anything is loaded."""
        for kind in self.running:
            workload = self.workloads[kind]
            with self._guard(kind):
                self._require_supported(workload)
                if self._cost:
                    self._require_fast_enough(workload, self._cost)

    def load(self, tokens: list[int]) -> Output | None:
        """Start the process, and return the output that is checked."""
        with self._guard(*self.running):
            worker, began = self._started(), time.perf_counter()
            if self._cost and self._cost.prefill:  # check about one second's worth of tokens
                seconds = self._cost.prefill * self._model.config.active_parameters
                tokens = tokens[: max(2, int(1 / seconds))]
            output = worker.call(self._load_timeout, tasks.output, tokens)
            self._launch = worker.call(self._load_timeout, tasks.launch)
            for kind in self.running:
                self.cells[kind].warmup_s = time.perf_counter() - began
            if not isinstance(output, list | None) and len(output) != len(tokens):
                raise Failure(f"wrong logits: {len(output)} rows for {len(tokens)} tokens")
            return output
        return None

    def first_loss(self) -> float | None:
        """Start the process, and return the loss of its first training step."""
        with self._guard("train"):
            worker, began = self._started(), time.perf_counter()
            loss = worker.call(self._load_timeout, tasks.first_loss, self.workloads["train"])
            self.cells["train"].warmup_s = time.perf_counter() - began
            return loss
        return None

    def warm_up(self, kind: Kind) -> None:
        """Run the workload untimed, and settle its length and its number of samples."""
        with self._guard(kind):
            self._started()
            workload, cell, began = self.workloads[kind], self.cells[kind], time.perf_counter()
            if kind in TEXT_KINDS:  # it is never shortened, since a shorter reply is other work
                self._sample(replace(workload, length=min(workload.length, WARM_UP_TOKENS)))
                if (
                    kind == "generate" and workload.task
                ):  # one reply to each prompt, however long it takes
                    self.repeats[kind] = prompt_count(workload.task)
            else:
                self._fit_to_budget(kind)
            cell.warmup_s = (cell.warmup_s or 0) + time.perf_counter() - began

    def take_sample(self, kind: Kind, turn: int) -> None:
        with self._guard(kind):
            seconds = min(SHORTEST_SAMPLE, self._plan.budget / self._plan.repeats)
            cell, taken = self.cells[kind], self._taken[kind]
            workload = self.workloads[kind]
            if kind == "generate":  # a second reply would gain from the first's acceptance rates
                workload, seconds = replace(workload, prompt=turn), 0
            sample = self._sample(workload, seconds)
            if sample is None:
                return
            cell.guesses += sample.guesses.made
            cell.guesses_kept += sample.guesses.kept
            cell.waits_s += sample.waits
            taken.append(sample)
            cell.samples.append(sample.tokens_per_s)
            cell.own_clock, cell.peak_memory_bytes = sample.own_clock, sample.peak_memory
            others = sum(each.others_cpu for each in taken) / sum(each.elapsed for each in taken)
            cell.other_cores = max(0.0, others)
            if launches := [each.launch for each in taken if each.launch]:
                cell.load_s = statistics.median(each.startup_s for each in launches)
                cell.warmup_s = statistics.median(each.warmup_s for each in launches)
                cell.warmup_tokens = statistics.median_low(each.warmup_tokens for each in launches)

    def set_ceilings(self, limit: MeasuredLimit) -> None:
        for kind, cell in self.cells.items():
            # Several tokens at once are compute-bound, and only float32's peak is measured. The
            # roofline leaves attention out, so it does not describe a long context.
            applies = (cell.precision == "float32" or kind == "decode") and not cell.depth
            if cell.samples and applies:
                cell.ceiling_tokens_per_s = ceiling(limit, self._model.config, self.workloads[kind])

    def _require_supported(self, workload: Workload) -> None:
        config, peer, kind = self._model.config, self.peer, workload.kind
        if config.encoder and kind != "embed":
            raise Unsupported("an encoder has only --workload embed")
        if kind == "embed" and not (config.encoder and not config.encoder.n_scores):
            raise Unsupported("the embed workload needs a BERT embedder, such as all-minilm-l6-v2")
        if kind not in peer.kinds:
            raise Unsupported(f"it cannot {kind}, only {', '.join(peer.kinds)}")
        if workload.training_precision not in peer.training_precisions():
            raise Unsupported(f"it cannot train in {workload.training_precision} here")
        offered = peer.training_features if kind == "train" else peer.features
        if missing := training_needs(config.features, workload.adapters).difference(offered):
            raise Unsupported(f"it lacks {' and '.join(sorted(missing))}")
        if kind in ("start", "embed", "choose") and not self._model.path:
            raise Unsupported("random weights have no file to start from; add --download")
        if kind in TEXT_KINDS and self._model.is_random:
            raise Unsupported("random weights loop, which inflates speculation; add --download")
        if not workload.length:
            raise Unsupported(f"the model's context is only {config.seq_len:,} tokens")
        if reason := peer.refuses(config, workload):
            raise Unsupported(reason)

    def _require_fast_enough(self, workload: Workload, cost: tasks.TokenCost) -> None:
        plan = self._plan
        if workload.kind == "train":
            limits = [(workload, STEP_BUDGETS * plan.budget)]
        elif workload.kind in TEXT_KINDS:
            limits = [(workload, plan.timeout)]
        else:
            fill = Workload("prefill", workload.depth)
            limits = [
                (shortest(workload), plan.longest_sample),
                (fill, DEPTH_BUDGETS * plan.budget),
            ]
        for work, limit in limits:
            seconds = cost.seconds(self._model.config, work)
            if seconds > limit:
                raise _too_slow(seconds)

    def _fit_to_budget(self, kind: Kind) -> None:
        """Cut a slow cell to fewer samples first, and then to fewer tokens."""
        full, cell, plan = self.workloads[kind], self.cells[kind], self._plan
        length, seconds = self._ramp_up(full)
        while seconds > plan.longest_sample and length // 2 >= shortest(full).length:
            length, seconds = length // 2, seconds / 2
        if seconds > plan.budget:
            raise _too_slow(seconds)
        if length < full.length:
            cell.length, cell.shortened_from = length, cell.shortened_from or full.length
            self.workloads[kind] = replace(full, length=length)
        affordable = 0 if length < full.length else int(plan.budget / seconds)
        self.repeats[kind] = min(plan.repeats, max(FEWEST_REPEATS, affordable))

    def _ramp_up(self, full: Workload) -> tuple[int, float]:
        """Try ever greater lengths. Return the greatest that was worth trying, and its seconds."""
        plan, longest = self._plan, self._plan.longest_sample
        if self._launch:  # it starts cold every time, so a short trial would mislead
            seconds = self._launch.token_s * full.length
            hopeless = seconds > TRIAL_BUDGETS * plan.budget
            return full.length, seconds if hopeless else self._trial(full, full.length)
        # Peers are compiled programs, and some have clocks too coarse for a few tokens.
        fewest = shortest(full).length
        usual = min(full.length, default_length(full.kind, self._model.config))
        length = fewest if self._cost else max(fewest, usual)
        seconds = self._trial(full, length)
        if seconds * full.length / length > plan.budget / plan.repeats:
            seconds = self._trial(full, length)  # the first may have compiled something
        while length < full.length:
            if seconds * full.length / length <= longest:
                length = full.length
            elif (growth := min(4, int(longest / 2 / seconds))) > 1:
                length = min(full.length, length * growth)
            else:
                break
            seconds = self._trial(full, length)
        return length, seconds

    def _trial(self, workload: Workload, length: int) -> float:
        sample = self._sample(replace(workload, length=length))
        assert sample
        return sample.seconds

    def _sample(self, workload: Workload, seconds: float = 0.0) -> tasks.Sample | None:
        return self._started().call(self._plan.timeout, tasks.sample, workload, seconds)

    @property
    def _load_timeout(self) -> float:
        reading = self._model.config.n_parameters / LOADED_PER_SECOND
        return self._plan.load_timeout + self.peer.compile_timeout + reading

    def _started(self) -> Worker:
        """Return the process, starting a new one if an earlier cell ended it."""
        if self._worker is None or not self._worker.alive:
            self._worker = contender_process(self._scratch)
            check = Workload("decode", min(CHECKED_TOKENS, self._model.config.seq_len))
            room = [self.workloads[kind] for kind in self.running]
            if "train" not in self.running:
                room.append(check)
            job = self.peer, self._model, self._scratch, self.threads, self.setting, room
            try:
                seconds = self._worker.call(self._load_timeout, tasks.start, *job)
            except (Failure, Unsupported):
                self.close()
                raise
            for cell in self.cells.values():
                cell.load_s = cell.load_s or seconds
        return self._worker

    @contextmanager
    def _guard(self, *kinds: Kind) -> Iterator[None]:
        """End these cells as failed or skipped if the block raises."""
        try:
            yield
        except (Failure, Unsupported) as error:
            status: Status = "failed" if isinstance(error, Failure) else "skipped"
            for kind in kinds:
                self.cells[kind].end(status, str(error))


def contender_process(scratch: Path) -> Worker:
    return Worker(scratch, quiet=True, passed_on=(Unsupported,))


def shortest(workload: Workload) -> Workload:
    """Return the workload at the least length that still measures the same thing."""
    if workload.kind == "train":  # a shorter step is other work: the update weighs more in it
        return workload
    fewest = SHORTEST_PROMPT if workload.kind == "prefill" else 1
    return replace(workload, length=min(workload.length, fewest))


def _too_slow(seconds: float) -> Unsupported:
    return Unsupported(f"too slow for --budget: one sample would take about {seconds:,.1f} s")
