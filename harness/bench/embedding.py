"""The embed workload: its texts, its session, and the reference to which encoders are held."""

from __future__ import annotations

import math
import random
import re
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Session, Subject, Timing, Workload, prompts
from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Options
from harness.encoder import EncoderInput
from harness.formats import read_embedding_spec
from harness.formats.embedding_spec import EmbeddingSpec
from harness.model import Model
from harness.plugins import open_encoder
from harness.sampling import log_softmax

Floats = NDArray[np.float32]

SENTENCES_IN_A_TEXT = {"sentences": (1, 1), "paragraphs": (4, 12)}
QKV = "wq", "wk", "wv"


class EmbeddingSession(Session):
    """A sample turns about ``workload.length`` tokens of text into vectors, tokenising included."""

    def __init__(self, subject: Subject, workload: Workload) -> None:
        assert subject.path and workload.task
        self.tokenizer, config = subject.tokenizer(), subject.checkpoint.config
        self.spec = read_embedding_spec(subject.path, subject.checkpoint) or EmbeddingSpec()
        self.limit = min(self.spec.max_tokens or config.seq_len, config.seq_len)
        prose = [it for it in prompts()["questions"] + prompts()["copying"] if "```" not in it]
        sentences, draws = re.findall(r"[A-Z][^.?:{}]+[.?]", " ".join(prose)), random.Random(0)
        self._texts, self._tokens = list[str](), 0
        while self._tokens < workload.length:
            count = draws.randint(*SENTENCES_IN_A_TEXT[workload.task])
            self._texts.append(" ".join(draws.sample(sentences, count)))
            self._tokens += min(self.limit, len(self.tokenizer.encode(self._texts[-1])))

    @abstractmethod
    def embed(self, texts: list[str]) -> Floats:
        """Return a vector for each text, cutting those that are past the limit."""

    def run(self, workload: Workload) -> Timing:
        began = time.perf_counter()
        self.embed(self._texts)
        return Timing(self._tokens, time.perf_counter() - began, own_clock=False)


class ModelEmbeddingSession(EmbeddingSession):
    def __init__(
        self, backend: Backend, subject: Subject, options: Options, workload: Workload
    ) -> None:
        super().__init__(subject, workload)
        self._open = partial(open_encoder, backend, subject.checkpoint, options)
        self._model = Model(
            backend, subject.checkpoint, options, subject.tokenizer, embedding=self.spec
        )

    def embed(self, texts: list[str]) -> Floats:
        return self._model.embed(texts, truncate=True)

    def logits(self, tokens: Sequence[int]) -> Floats:
        with self._open() as encoder:
            return encoder.encode([EncoderInput(tokens)])


def reference_encoding(checkpoint: Checkpoint, tokens: Sequence[int]) -> Floats:
    """Return the last layer's output for one text, (tokens, dim), computed with NumPy."""
    config, erf = checkpoint.config, np.vectorize(math.erf)

    def weight(name: str) -> Floats:
        return checkpoint.tensors[name].float32()

    def linear(name: str, x: Floats) -> Floats:
        return x @ weight(name).T + weight(f"{name}_bias")

    def norm(name: str, x: Floats) -> Floats:
        spread = np.sqrt(x.var(axis=1, keepdims=True) + config.norm_eps)
        normed: Floats = (x - x.mean(axis=1, keepdims=True)) / spread
        return normed * weight(name) + weight(f"{name}_bias")

    x = weight("embedding")[list(tokens)] + weight("token_type_embedding")[0]
    x = norm("embedding_norm", x + weight("position_embedding")[: len(tokens)])
    for layer in (f"layers.{index}." for index in range(config.n_layers)):
        q, k, v = (linear(layer + w, x).reshape(len(x), config.n_heads, -1) for w in QKV)
        weights = np.exp(log_softmax(np.einsum("thd,shd->hts", q, k) * config.score_scale))
        attn_out = np.einsum("hts,shd->thd", weights, v).reshape(x.shape)
        x = norm(layer + "attention_out_norm", x + linear(layer + "wo", attn_out))
        up = linear(layer + "up", x)
        hidden = up * (1 + erf(up / math.sqrt(2))) / 2
        x = norm(layer + "ffn_out_norm", x + linear(layer + "down", hidden))
    return x.astype(np.float32)
