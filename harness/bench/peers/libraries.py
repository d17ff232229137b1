"""The peers that are Python packages. Each is imported only when it is started."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import metadata

from harness.bench.contracts import Peer, Session, Subject, Workload
from harness.bench.peers.files import GgufPeer, gguf_file
from harness.checkpoint import Config
from harness.contracts import Precision, TrainingPrecision


class Library(Peer):
    distributions: tuple[str, ...]

    def unavailable(self) -> str | None:
        return None if self.version() else f"pip install {' '.join(self.distributions)}"

    def version(self) -> str | None:
        try:
            return ", ".join(f"{name} {metadata.version(name)}" for name in self.distributions)
        except metadata.PackageNotFoundError:
            return None


class LlamaCpp(Library, GgufPeer):
    distributions = ("llama-cpp-python",)
    SETTINGS = {  # noqa: RUF012 - flash attention, and the KV cache's type
        "flash attention, f16 cache": (True, "F16"),
        "plain attention, f16 cache": (False, "F16"),
        "plain attention, f32 cache": (False, "F32"),
    }

    def __init__(self, name: str, precision: Precision) -> None:
        self.name, self.precision = name, precision

    def settings(self) -> Sequence[str]:
        return list(self.SETTINGS)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        from harness.bench.peers.llama_cpp_session import LlamaCppSession

        path, config = gguf_file(subject, self.precision), subject.checkpoint.config
        return LlamaCppSession(path, config, threads, *self.SETTINGS[setting])


class Transformers(Library):
    name = "transformers"
    distributions = ("transformers", "torch")

    def settings(self) -> Sequence[str]:
        return ["sdpa", "eager"]  # its attention implementations

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        from harness.bench.peers.torch_sessions import TransformersSession

        return TransformersSession(subject.checkpoint, threads, setting)


class PyTorch(Library):
    name = "pytorch"
    distributions: tuple[str, ...] = ("torch",)
    kinds = ("train",)
    compile_timeout = 900.0

    def settings(self) -> Sequence[str]:
        return ["eager", "compiled"]

    def training_precisions(self) -> Sequence[TrainingPrecision]:
        return ["float32", "bf16"]

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        from harness.bench.peers.torch_sessions import PyTorchSession, tune_process

        tune_process(threads)
        bf16 = workloads[0].training_precision == "bf16"
        return PyTorchSession(subject.checkpoint, compiled=setting == "compiled", bf16=bf16)


class Peft(PyTorch):
    name = "peft"
    distributions = ("peft", "transformers", "torch")
    training_features = frozenset({"lora"})

    def refuses(self, config: Config, workload: Workload) -> str | None:
        return None if workload.rank else "it trains only adapters; add --lora"

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        from harness.bench.peers.torch_sessions import PeftSession, tune_process

        tune_process(threads)
        adapters, bf16 = workloads[0].adapters, workloads[0].training_precision == "bf16"
        assert adapters
        return PeftSession(subject.checkpoint, adapters, setting == "compiled", bf16)
