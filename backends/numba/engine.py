"""The numba Engine. It lays out weights and steps as arrays, for a pool that runs ``forward``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import Engine, Floats, Options, Step
from harness_backends import RopeTables
from harness_backends.numba.forward import Scratch, Weights, forward
from harness_backends.numba.intrinsics import LANES
from harness_backends.numba.jit import Array, compile_for
from harness_backends.numba.kernels import TILE_ROWS, pack, padded, zeros
from harness_backends.numba.thread_pool import ThreadPool, workers

SMALL_MODEL = 1_000_000  # parameters: below this, a token is done before a helper has woken


class NumbaEngine(Engine):
    gives_hidden_states = True

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        config = checkpoint.config
        super().__init__(config)
        self._rope = RopeTables(config)
        self._weights = load_weights(checkpoint, self._rope)
        self._pool = ThreadPool(options.threads if config.n_parameters >= SMALL_MODEL else 1)
        self._scratch = new_scratch(config, 1, self._pool.size)
        # Every model and batch has these types. Compiling now keeps it out of the first token.
        row, table = np.empty(0, np.int64), np.empty((0, 0), np.int64)
        examples = workers(1)[0], self._weights, self._scratch, row, table, row, self._scratch.x
        self._no_states = np.empty((0, 0, 0), np.float32)
        self._forward = compile_for(forward, *examples, self._no_states)

    def allocate(self, capacity: int) -> KVCache:
        return KVCache(self.config, capacity)

    def copy_prefix(self, source: KVCache, target: KVCache, length: int) -> None:
        panels = padded(length) // LANES
        target.keys[:, :panels] = source.keys[:, :panels]
        target.values[:, :, :length] = source.values[:, :, :length]

    def compute(self, steps: Sequence[Step]) -> Floats:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, buffers = [], []
        for step in steps:
            cache, position, new, n_logits = step.state, step.position, step.tokens, step.n_logits
            for start in range(0, len(new), TILE_ROWS):
                row, length = len(tokens) + start, min(TILE_ROWS, len(new) - start)
                spans.append((cache.address, cache.capacity, row, position + start, length))
            self._rope.extend_to(position + len(new))
            tokens += new
            wanted += range(len(tokens) - n_logits, len(tokens))
            if step.hidden_states is not None:
                buffers.append((step.hidden_states, len(tokens)))
        if len(tokens) > len(self._scratch.x):
            self._scratch = new_scratch(self.config, len(tokens), self._pool.size)

        vocab_size = self.config.vocab_size
        logits = np.empty((len(wanted), padded(vocab_size)), np.float32)
        batch = [np.array(numbers, np.int64) for numbers in (tokens, spans, wanted)]
        states = self._no_states
        if buffers:
            states = np.empty((self.config.n_layers + 1, len(tokens), self.config.dim), np.float32)
        self._pool.run(self._forward, self._weights, self._scratch, *batch, logits, states)
        for buffer, stop in buffers:
            buffer[:] = states[:, stop - len(buffer) : stop].swapaxes(0, 1)
            buffer[:, -1] *= self.config.logit_divisor  # The final gains were divided by it.
        return logits[:, :vocab_size].ravel()

    def release(self) -> None:
        del self._pool, self._rope, self._weights, self._scratch


class KVCache:
    """One sequence's keys and values. Kernels get its address, so one call can take many."""

    def __init__(self, config: Config, capacity: int) -> None:
        self.capacity = capacity = padded(capacity)
        heads, size = config.n_layers * config.n_kv_heads, padded(config.head_dim)
        memory = zeros(heads, 2, capacity * size)
        self.address = memory.ctypes.data
        self.keys = memory[:, 0].reshape(heads, capacity // LANES, size, LANES)
        self.values = memory[:, 1].reshape(heads, size // LANES, capacity, LANES)


def load_weights(checkpoint: Checkpoint, rope: RopeTables) -> Weights:
    config = checkpoint.config
    layers = range(config.n_layers)
    specs = [config.layer_spec(index) for index in layers]

    def vectors(name: str) -> Array:
        if f"layers.0.{name}" not in checkpoint.tensors:
            return np.empty((config.n_layers, 0), np.float32)
        return np.stack([checkpoint.layer(index, name).float32() for index in layers])

    def matrices(*names: str) -> Array:
        return _packed([[checkpoint.layer(index, name) for name in names] for index in layers])

    embedding = _packed([[checkpoint.tensors["embedding"]]])[0]
    return Weights(
        n_heads=config.n_heads,
        n_kv_heads=config.n_kv_heads,
        head_dim=config.head_dim,
        norm_eps=float(config.norm_eps),
        gelu=config.gelu,
        embedding_scale=np.float32(config.embedding_scale),
        score_scale=np.float32(config.score_scale),
        residual_scale=np.float32(config.residual_scale),
        windows=np.array([config.window(index) for index in layers]),
        ropes=np.array([-1 if it.rope is None else it.rope for it in specs]),
        cos=rope.cos,
        sin=rope.sin,
        embedding=embedding,
        attention_norm=vectors("attention_norm"),
        qkv=matrices("wq", "wk", "wv"),
        q_bias=vectors("wq_bias"),
        k_bias=vectors("wk_bias"),
        v_bias=vectors("wv_bias"),
        q_norm=vectors("q_norm"),
        k_norm=vectors("k_norm"),
        wo=matrices("wo"),
        attention_post_norm=vectors("attention_post_norm"),
        ffn_norm=vectors("ffn_norm"),
        gate=matrices("gate"),
        up=matrices("up"),
        down=matrices("down"),
        ffn_post_norm=vectors("ffn_post_norm"),
        final_norm=checkpoint.tensors["final_norm"].float32() / np.float32(config.logit_divisor),
        classifier=embedding if config.tied else _packed([[checkpoint.classifier]])[0],
    )


def _packed(layers: list[list[Tensor]]) -> Array:
    """Pack tensors as (layers, panels, inputs, 16). Each of a layer's tensors starts a panel."""
    outputs = sum(padded(tensor.shape[0]) for tensor in layers[0])
    packed = zeros(len(layers), outputs // LANES, layers[0][0].shape[1], LANES, huge=True)
    for panels, tensors in zip(packed, layers, strict=True):
        for tensor in tensors:
            for start, stop in tensor.blocks():
                pack(panels[start // LANES :], tensor.float32(start, stop))
            panels = panels[padded(tensor.shape[0]) // LANES :]
    return packed


def new_scratch(config: Config, rows: int, pool_size: int) -> Scratch:
    return Scratch(
        x=zeros(rows, config.dim),
        block_out=zeros(rows, padded(config.dim)),
        normed=zeros(rows, config.dim),
        qkv=zeros(rows, padded(config.q_dim) + 2 * padded(config.kv_dim)),
        attn_out=zeros(rows, config.q_dim),
        gate=zeros(rows, padded(config.hidden_dim)),
        up=zeros(rows, padded(config.hidden_dim)),
        scores=zeros(pool_size, TILE_ROWS, padded(config.seq_len)),
        head=zeros(pool_size, TILE_ROWS, padded(config.head_dim)),
    )
