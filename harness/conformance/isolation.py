"""Running cases in another process, so that a backend that dies or hangs fails one case only."""

from __future__ import annotations

import multiprocessing
import signal
from collections import deque
from collections.abc import Generator, Iterable
from multiprocessing.connection import Connection

from harness.conformance.suite import Outcome, resolve, run_case

CASE_SECONDS = 300.0  # a case may have to compile the backend's kernels first


def isolated_outcomes(backend_name: str, cases: Iterable[str]) -> Generator[Outcome, None, None]:
    """Each case's outcome on an installed backend. After a crash a new process takes the rest."""
    context, waiting = multiprocessing.get_context("spawn"), deque(cases)
    while waiting:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(backend_name, list(waiting), sender))
        worker.start()
        sender.close()
        try:
            while waiting and receiver.poll(CASE_SECONDS):
                yield receiver.recv()
                waiting.popleft()
            failure = f"no answer in {CASE_SECONDS:g} seconds"
        except EOFError:
            worker.join(5)
            status = worker.exitcode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            failure = f"the process died ({how})"
        finally:
            worker.kill()
            worker.join()
            receiver.close()
        if waiting:
            yield Outcome(waiting.popleft(), failure, crashed=True)


def _work(backend_name: str, cases: list[str], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends this process
    backend = resolve(backend_name)
    for case in cases:
        sender.send(run_case(backend, case))
