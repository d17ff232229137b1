"""ONNX Runtime as a peer for embeddings, with texts sorted by length to keep padding low."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from harness.bench.contracts import Session, Subject, Workload
from harness.bench.embedding import QKV, EmbeddingSession, Floats
from harness.bench.peers.libraries import Library
from harness.checkpoint import Checkpoint
from harness.contracts import Precision
from harness.engine.embedder import POOLING

BATCH_SIZES = 1, 4, 16, 64
FLOAT_TYPE = 1  # onnx.TensorProto.FLOAT
# On a CPU these two fused operators are slower than their parts.
SLOWER_FUSIONS = ["SkipLayerNormFusion", "BiasGeluFusion"]


class OnnxRuntime(Library):
    distributions = ("onnxruntime", "onnx")
    kinds = ("embed",)
    features = frozenset({"encoder"})

    def __init__(self, name: str, precision: Precision) -> None:
        self.name, self.precision = name, precision

    def settings(self) -> Sequence[str]:
        return [f"batches of {size}" for size in BATCH_SIZES]

    def prepare(self, subject: Subject) -> None:
        self._file(subject)

    def start(
        self, subject: Subject, threads: int, setting: str, workloads: Sequence[Workload]
    ) -> Session:
        size = int(setting.split()[-1])
        return _Embedder(self._file(subject), subject, workloads[0], threads, size)

    def _file(self, subject: Subject) -> Path:
        floats = subject.file("model.onnx", lambda path: _write_graph(subject.checkpoint, path))
        if self.precision == "float32":
            return floats
        quantize = import_module("onnxruntime.quantization").quantize_dynamic
        # It cannot infer the type of the fused attention's output.
        settings = {"per_channel": True, "extra_options": {"DefaultTensorType": FLOAT_TYPE}}
        return subject.file("int8.onnx", lambda path: quantize(floats, path, **settings))


class _Embedder(EmbeddingSession):
    def __init__(
        self, path: Path, subject: Subject, workload: Workload, threads: int, batch_size: int
    ) -> None:
        super().__init__(subject, workload)
        runtime = import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, self._batch_size = threads, batch_size
        self._session = runtime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=SLOWER_FUSIONS
        )

    def embed(self, texts: list[str]) -> Floats:
        before, _, after, _ = self.tokenizer.special_frame(pair=False)
        room = self.limit - len(before) - len(after)
        ids = [before + it[:room] + after for it in self.tokenizer.encode_batch(texts)]
        order, pooled = sorted(range(len(ids)), key=lambda index: len(ids[index])), {}
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            for index, rows in zip(batch, self._encode([ids[it] for it in batch]), strict=True):
                pooled[index] = POOLING[self.spec.pooling[0]](rows[: len(ids[index])], 0)
        vectors = np.array([pooled[index] for index in range(len(ids))])
        return (
            vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            if self.spec.normalize
            else vectors
        )

    def logits(self, tokens: Sequence[int]) -> Floats:
        return np.asarray(self._encode([tokens])[0])

    def _encode(self, texts: Sequence[Sequence[int]]) -> Any:
        """Return the last layer's output, (texts, the longest's tokens, dim)."""
        lengths = np.array([len(tokens) for tokens in texts], np.int32)
        ids = np.zeros((len(texts), lengths.max()), np.int64)
        for row, tokens in enumerate(texts):
            ids[row, : len(tokens)] = tokens
        feed = {"ids": ids, "positions": np.arange(ids.shape[1]), "lengths": lengths}
        return self._session.run(None, feed)[0]


def _write_graph(checkpoint: Checkpoint, path: Path) -> None:
    """Write BERT with the runtime's fused attention. It fuses the other operators itself."""
    onnx, config = import_module("onnx"), checkpoint.config
    nodes, constants = list[Any](), list[Any]()

    def constant(values: Any, dtype: type = np.float32) -> str:
        constants.append(
            onnx.numpy_helper.from_array(np.array(values, dtype), f"c{len(constants)}")
        )
        return str(constants[-1].name)

    def weight(name: str) -> str:
        return constant(checkpoint.tensors[name].float32())

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [out := f"n{len(nodes)}"], **attributes))
        return out

    def linear(name: str, x: str) -> str:
        product = op("MatMul", x, constant(checkpoint.tensors[name].float32().T))
        return op("Add", product, weight(f"{name}_bias"))

    def norm(name: str, a: str, b: str) -> str:
        gains, bias = weight(name), weight(f"{name}_bias")
        return op("LayerNormalization", op("Add", a, b), gains, bias, epsilon=config.norm_eps)

    attention = {"domain": "com.microsoft", "num_heads": config.n_heads}
    tensors = checkpoint.tensors
    offsets = tensors["position_embedding"].float32() + tensors["token_type_embedding"].float32()[0]
    words = op("Gather", weight("embedding"), "ids")
    x = norm("embedding_norm", words, op("Gather", constant(offsets), "positions"))
    for layer in (f"layers.{index}." for index in range(config.n_layers)):
        q, k, v = (linear(layer + name, x) for name in QKV)
        heads = op("MultiHeadAttention", q, k, v, "", "lengths", **attention)
        x = norm(layer + "attention_out_norm", linear(layer + "wo", heads), x)
        up = linear(layer + "up", x)
        erf = op("Erf", op("Div", up, constant(2**0.5)))
        hidden = op("Mul", op("Mul", up, op("Add", erf, constant(1))), constant(0.5))
        x = norm(layer + "ffn_out_norm", linear(layer + "down", hidden), x)

    describe, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
    inputs = [
        describe("ids", types.INT64, ["texts", "tokens"]),
        describe("positions", types.INT64, ["tokens"]),
        describe("lengths", types.INT32, ["texts"]),
    ]
    output = describe(x, types.FLOAT, ["texts", "tokens", config.dim])
    graph = onnx.helper.make_graph(nodes, "bert", inputs, [output], constants)
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
