"""The roofline: the speed that this machine's measured memory bandwidth and FLOPS allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from harness.bench.contracts import Probe, Workload
from harness.bench.plan import BenchModel
from harness.bench.results import MeasuredLimit
from harness.checkpoint import Checkpoint, Config, TensorSpec
from harness.contracts import Precision
from harness.errors import HarnessError
from harness.system.machine import available_bytes

LARGEST_BUFFER = 1 << 31  # far beyond any cache, so a larger one would read no differently


class Limits:
    """Keeps the highest reading of each limit: on a shared machine, any one may be too low."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes
        self._bandwidth: dict[tuple[int, int], float] = {}
        self._flops: dict[int, float] = {}

    def measure(
        self, model: BenchModel, precision: Precision, threads: int
    ) -> MeasuredLimit | None:
        checkpoint = model.open()
        # The fewest bytes that a contender could keep, so that the limit is a true ceiling.
        halved = checkpoint.layer(0, "wo").dtype in ("float16", "bfloat16")
        size = _weights_read(checkpoint.config) * (1 if precision == "int8" else 2 if halved else 4)
        if precision == "int8" and any(tensor.packed for tensor in checkpoint.tensors.values()):
            size = _stored_bytes(checkpoint)
        buffer = min(size, LARGEST_BUFFER, available_bytes() // 2)
        bandwidth = self._bandwidth[size, threads] = max(
            self._bandwidth.get((size, threads), 0),
            self._best(lambda probe: probe.read_bandwidth(buffer, threads)),
        )
        flops = self._flops[threads] = max(
            self._flops.get(threads, 0), self._best(lambda probe: probe.peak_flops(threads))
        )
        if not (bandwidth and flops):
            return None
        return MeasuredLimit(
            model=model.name,
            precision=precision,
            threads=threads,
            weight_bytes=size,
            bytes_per_s=bandwidth,
            flops=flops if precision == "float32" else None,  # the peak says nothing about int8
        )

    def _best(self, read: Callable[[Probe], float]) -> float:
        readings = [0.0]
        for probe in self._probes:
            with suppress(HarnessError, MemoryError):  # the cells are then shown without shares
                readings.append(read(probe))
        return max(readings)


def ceiling(limit: MeasuredLimit, config: Config, workload: Workload) -> float:
    """Return the tokens a second that the limit allows, if only the matmuls took time."""
    flops, prefill = limit["flops"], workload.kind == "prefill"
    if workload.kind == "train" and flops:
        share = 2 / 3 if workload.rank else 1  # frozen weights need no gradient
        return flops / (share * training_operations(config, workload.length))
    weights = _weights_read(config)
    states = workload.batch * config.state_bytes  # Every pass reads any recurrent states too.
    by_memory = limit["bytes_per_s"] / (limit["weight_bytes"] + states)
    by_memory *= workload.length if prefill else workload.batch
    if flops is None:
        return by_memory
    if prefill:
        weights -= round(_last_token_weights(config) * (1 - 1 / workload.length))
    return min(by_memory, flops / (2 * weights))


def training_operations(config: Config, length: int) -> int:
    """Return the FLOPs to train on one token: one forward matmul and two backward ones."""
    projections = config.dim * (2 * config.q_dim + 2 * config.kv_dim + 3 * config.hidden_dim)
    attention = config.q_dim * (length + 1)  # scores and values, of (length + 1) / 2 positions each
    return 6 * (config.n_layers * (projections + attention) + config.vocab_size * config.dim)


def _weights_read(config: Config) -> int:
    """Return the weights that one token reads. A batch may read more experts, but never fewer."""
    return config.active_parameters - (0 if config.tied else config.vocab_size * config.dim)


def _last_token_weights(config: Config) -> int:
    """Return the weights that a prompt needs only for its last token.

    They are the classifier's, and those of any final layers that add nothing to the KV cache.
    """
    layers = reversed(range(config.n_layers))
    skipped = set(takewhile(lambda at: config.layer_kind(at).kv_from is not None, layers))
    specs = (spec for spec in _specs_read(config).values() if spec.layer in skipped)
    return config.vocab_size * config.dim + sum(math.prod(spec.shape) for spec in specs)


def _specs_read(config: Config) -> dict[str, TensorSpec]:
    """Return the tensors of the model, with only as many experts as a token uses."""
    experts = config.experts and config.experts._replace(n_experts=config.experts.n_used)
    return replace(config, experts=experts).tensor_specs()


def _stored_bytes(checkpoint: Checkpoint) -> int:
    """Return the bytes of the matrices that a token reads. An unpacked weight counts as one."""
    specs = _specs_read(checkpoint.config)
    matrices = [checkpoint.tensors[name] for name in specs if specs[name].role == "matrix"]
    return sum(
        it.shape[0] * (it.packed.read_rows(0, 1).size if it.packed else it.shape[1])
        for it in [*matrices, checkpoint.classifier]
    )
