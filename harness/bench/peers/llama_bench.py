"""The llama-bench program of llama.cpp or ik_llama.cpp, as a peer.

It times itself on random tokens, chooses none and prints none, so its answers cannot be checked.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

from harness.bench.contracts import Peer, Session, Subject, Timing, Unsupported, Workload
from harness.bench.peers.command import Command, failure, require_success
from harness.bench.peers.files import gguf_file
from harness.checkpoint import Config
from harness.contracts import Precision


class LlamaBench(Peer):
    def __init__(self, name: str, precision: Precision, command: Command) -> None:
        self.name, self.precision, self.command = name, precision, command

    @functools.cached_property
    def _flags(self) -> set[str]:
        """The options that this build offers."""
        usage = self.command.run("--help")
        return set((usage.stdout + usage.stderr).replace(",", " ").split())

    def settings(self) -> Sequence[str]:
        repack = " -rtr 1" if "-rtr" in self._flags else ""
        return [f"-fa 1{repack}", f"-fa 0{repack}"]

    def refuses(self, config: Config, workload: Workload) -> str | None:
        try:
            self.workload_flags(workload)
        except Unsupported as reason:
            return str(reason)
        return None

    def workload_flags(self, workload: Workload) -> str:
        if workload.kind == "batch":
            raise Unsupported("llama-bench runs one sequence at a time")
        length, depth, decode = workload.length, workload.depth, workload.kind == "decode"
        flags = f"-p 0 -n {length}" if decode else f"-p {length} -n 0"
        if not depth:
            return flags
        if "-d" in self._flags:
            return f"{flags} -d {depth}"
        if decode and "-gp" in self._flags:
            return f"-p 0 -n 0 -gp {depth},{length}"
        raise Unsupported(f"this llama-bench cannot {workload.kind} at a depth")

    def prepare(self, subject: Subject) -> None:
        gguf_file(subject, self.precision)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        model = str(gguf_file(subject, self.precision))
        return _Runs(self, ["-m", model, "-t", str(threads), "-ngl", "0", *setting.split()])


class _Runs(Session):
    def __init__(self, peer: LlamaBench, arguments: list[str]) -> None:
        self._peer, self._arguments = peer, arguments

    def run(self, workload: Workload) -> Timing:
        # Two repeats, of which the first is the warm-up: its own may be a single token.
        flags = f"{self._peer.workload_flags(workload)} -r 2 -o json".split()
        done = self._peer.command.run(*self._arguments, *flags)
        require_success(done.returncode, done.stderr)
        return Timing(workload.length, _last_sample(done.stdout))


def _last_sample(stdout: str) -> float:
    """Seconds. ik_llama.cpp prints notes amid its JSON, so only the samples are parsed."""
    _, *reports = stdout.split('"samples_ns":')
    if len(reports) != 1:
        raise failure(f"reported {len(reports)} tests, not one; give each option one value", "")
    samples, _ = json.JSONDecoder().raw_decode(reports[0].lstrip())
    return float(samples[-1]) / 1e9
