"""A server that is running already, as a peer."""

from __future__ import annotations

import os
from collections.abc import Sequence

from harness.bench.contracts import Peer, Session, Subject, Workload
from harness.bench.peers.files import GgufPeer
from harness.bench.serving import Clients
from harness.checkpoint import Config


class RunningServer(Peer):
    """Its model and threads are whatever it was started with, so its output is not checked."""

    kinds = ("serve",)
    features = GgufPeer.features

    def __init__(self, name: str, base_url: str) -> None:
        self.name, self._base_url = name, base_url

    def memory(self, config: Config) -> int:
        return 0

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        return Clients(self._base_url, os.environ.get("HARNESS_PEER_API_KEY"))
