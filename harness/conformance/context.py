"""What a case uses to drive a backend, and the likely causes that a failure can point at."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum

import numpy as np

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint
from harness.conformance.golden_models import GoldenModel
from harness.conformance.tolerances import Rows, first_wrong_row
from harness.contracts import Backend, Cache, CacheType, Engine, Options, TrainingPrecision, Wanted
from harness.encoder import Encoder
from harness.errors import UsageError
from harness.plugins import open_encoder, open_engine, open_trainer
from harness.system.machine import thread_count
from harness.trainer import Trainer

# One sequence's part of a forward call: its KV cache takes this many more of the model's tokens.
Part = tuple[Cache, GoldenModel, int, Wanted]


class Mismatch(Exception):
    """The backend did something other than what the case expects."""


class NotOffered(Exception):
    """The engine lacks an optional part, so the case counts neither as passed nor as failed."""


class CaseContext(ExitStack):
    """Opens engines and trainers for one case, and closes them when it is left."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend, self.precision = backend, backend.precision
        self._cache: CacheType = "float32"  # of the latest engine

    def load(self, model: GoldenModel, threads: int = 2, cache: CacheType = "float32") -> Engine:
        options = Options(threads=thread_count(threads), cache=cache)
        self._cache = cache
        return self.enter_context(open_engine(self._backend, model.checkpoint(), options))

    def encoder(self, model: GoldenModel) -> Encoder:
        options = Options(threads=thread_count(2))
        return self.enter_context(open_encoder(self._backend, model.checkpoint(), options))

    def trainer(
        self,
        checkpoint: Checkpoint,
        precision: TrainingPrecision = "float32",
        adapters: Adapters | None = None,
    ) -> Trainer:
        options = Options(threads=thread_count(2), training_precision=precision, adapters=adapters)
        return self.enter_context(open_trainer(self._backend, checkpoint, options))

    def feed(self, engine: Engine, *parts: Part, rescale: bool = False) -> Rows:
        """Make one forward call, and compare its logits with the golden ones.

        With ``rescale``, the logits are first brought to the golden ones' size.
        """
        feeds, rows = [], []
        for cache, model, count, wanted in parts:
            stop = cache.length + count
            feeds.append((cache, model.tokens()[cache.length : stop], wanted))
            rows.append(range(stop - {"none": 0, "last": 1, "all": count}[wanted], stop))
        logits = rest = engine.forward(feeds)
        for index, ((_, model, _, _), positions) in enumerate(zip(parts, rows, strict=True)):
            actual, rest = rest[: len(positions)], rest[len(positions) :]
            expected = model.logits()[positions.start : positions.stop]
            if rescale:
                sizes = np.linalg.norm([expected, actual], axis=2, keepdims=True)
                actual = actual / sizes[1].clip(1e-30) * sizes[0]
            if wrong := first_wrong_row(expected, actual, self.precision, self._cache):
                row, error = wrong
                sequence = f" of sequence {index}" if len(parts) > 1 else ""
                raise Mismatch(f"first wrong at position {positions[row]}{sequence}: {error}")
        return logits


def require_refusal(what: str, action: Callable[[], object]) -> None:
    try:
        action()
    except UsageError:
        return
    raise Mismatch(f"{what} did not raise UsageError")


class Cause(Enum):
    NOT_FINITE = (
        "a softmax over no positions, or uninitialised memory. The mask must keep a token's own "
        "position. Nothing in this model overflows."
    )
    MATMUL = (
        "the classifier, or the matmul itself. Multiply by checkpoint.classifier, which is "
        "(vocab_size, dim), row-major, and need not be the embedding."
    )
    FINAL_NORM = (
        "the final RMSNorm, or RMSNorm itself. "
        "It is gains * x / sqrt(mean(x * x) + eps), with the gains as they are given."
    )
    RESIDUAL = (
        "a residual connection. Add each block's output, once, to the stream as it was before "
        "that block's norm."
    )
    EMBEDDING = "the embedding lookup, or the order of the logits' rows. Token t reads row t."
    NORM_STATISTIC = "RMSNorm's mean square. Take it over each token alone, and subtract no mean."
    DOWN = "the FFN's down projection. Its matrix is (dim, hidden_dim), row-major."
    UP = "the FFN's up projection, or its product with the gate. It is (hidden_dim, dim)."
    GATE = (
        "the FFN's gate projection, or an activation that does not keep large inputs as they are."
    )
    ACTIVATION = "the FFN's activation. SiLU is x * sigmoid(x), and applies to the gate alone."
    GATE_AND_UP = "gate and up, swapped. The hidden layer is silu(gate(x)) * up(x)."
    FFN_NORM = "the FFN's norm. Its input is the stream, normalised with the gains ffn_norm."
    OUTPUT_PROJECTION = "attention's output projection. wo is (dim, n_heads * head_dim), row-major."
    VALUES = (
        "the V projection, or the heads' layout. Values are not rotated, and here head i reads "
        "KV head i and writes columns from i * head_dim on."
    )
    MASK = (
        "the causal mask, or the softmax's axis. "
        "A token averages the values of its own position and of all earlier ones."
    )
    SOFTMAX = "the softmax's sum, or attention's residual add. A head's weights add up to 1."
    SCORES = (
        "the Q or K projection, or a softmax that overflows. A score is this token's query times "
        "an earlier token's key, and the largest is subtracted before exp."
    )
    SCORE_SCALE = "the attention scores' scale. Multiply them by 1 / sqrt(head_dim)."
    ROPE = "RoPE. Rotate adjacent pairs (2i, 2i + 1) of each query and key head by its position."
    ATTENTION_NORM = "attention's norm. Q, K and V read the stream, normalised with attention_norm."
    BLOCK_ORDER = "the blocks' order. The FFN reads the stream after attention was added to it."
    LAYERS = "a layer's offset. One layer is right, so check that each runs, with its own weights."
    TIED = "a tied classifier. With config.tied, the embedding is also the classifier."
    MANY_TOKENS = (
        "a tile of tokens. The same model is right for 8 tokens in a call, and not for 24."
    )
    ROPE_POSITION = "RoPE's position. A step's first token is at step.position, and not at 0."
    LAYER_CACHE = "a layer's offset in the KV cache. Each layer keeps keys and values of its own."
    CHUNK = "a chunk after cached tokens. Its mask and its RoPE count from step.position."
    ROPE_TABLES = "RoPE's base or scaling. Take the angles from checkpoint.rope_tables()."
    GROUPED_HEADS = "grouped heads. Query head i reads KV head i // (n_heads // n_kv_heads)."
    HEAD_SIZE = "the head size. Use config.head_dim, which need not be dim / n_heads."
    VECTOR_TAIL = "a vector tail. Look for a loop that drops a last, partial vector, tile or group."
    CLASSIFIER = "the classifier. Use checkpoint.classifier, which need not be the embedding."
    EPSILON = "the norm's epsilon. Add config.norm_eps to the mean square, under the root."
    ZEROS = "a group of zeros. Look for a division by a scale of 0."
    STORED_TYPE = "a tensor's stored type. Check its dtype, group_size and the type of its scales."
    BLOCKS = "a GGUF block type. Compare your reading of tensor.packed with tensor.float32()."
    MIXED_BLOCKS = "mixed types. A layer's Q, K and V may each have their own."
    BIAS = "the biases. Add wq_bias, wk_bias and wv_bias to q, k and v, before RoPE."
    WINDOW = "a window. In config.layer_spec(i), it counts the token's own position too."
    LAYER_ROPE = "a layer's RoPE. config.layer_spec(i).rope names its tables, or None for no RoPE."
    LONG_WINDOW = "a window over a long context. Look at the block in which it starts."
    QK_NORM = "the heads' norms. Normalise each query and key head alone, before RoPE."
    GELU = "the gate. With config.gelu, its activation is GELU's tanh form."
    POST_NORMS = "the post-norms. Normalise each block's output before adding it to the stream."
    EMBEDDING_SCALE = "the embedding's scale. It multiplies the input, and not a tied classifier."
    ATTENTION_SCALE = "the scores' scale. Use config.score_scale, not 1 / sqrt(head_dim)."
    RESIDUAL_SCALE = "the residual scale. It multiplies each block's output, and not the stream."
    LOGIT_DIVISOR = "the logits' divisor. Divide them by config.logit_divisor."
    CONV = (
        "the short convolution. conv_in gives B, C and x, the result is C * conv(B * x), and the "
        "last tap meets the current token."
    )
    CONV_SIZES = "the convolution's sizes. Use config.conv_taps, and look for a vector tail."
    DELTA = (
        "the gated delta rule. Decay the state, update it, and then read it with the query. "
        "`harness diff` can find the step."
    )
    DELTA_HEADS = (
        "the delta rule's heads. Value head j reads key head j % n_key_heads, the two may differ "
        "in size, and each layer has its own state."
    )
    EXPERTS = "the experts. Choose the highest logits, and weight by the softmax of those alone."
    SIGMOID_ROUTING = (
        "sigmoid routing. Choose by sigmoid + expert_bias, and weight by the sigmoids alone, "
        "divided by their sum and multiplied by the scale."
    )
    EXPERT_GROUPS = "the grouping of tokens by expert. An expert may get one token, or none."
    LAYER_SIZES = "a layer's sizes. Take head_dim and hidden_dim from config.layer_kind(i)."
    SHARED_KV = "a shared KV cache. Read that of layer config.layer_kind(i).kv_from."
    SKIPPED_LAYERS = "skipped layers. Every token whose logits are wanted needs all the layers."
    V_NORM = "the values' norm. Normalise each value head alone, with no gains."
    ATTENTION_GATE = (
        "attention's gate. The sigmoid of wg multiplies each element or each head, before wo."
    )
    PER_LAYER_EMBEDDINGS = (
        "the per-layer embeddings, or their block after the FFN. `harness diff` can find the step."
    )
    LAYER_SCALE = "the layer's scale. It multiplies the whole stream, at the end of the layer."
    LOGIT_SOFTCAP = "the logits' cap. With c = config.logit_softcap, they are c * tanh(logit / c)."
    LAYER_STATE = (
        "a layer's state between steps. Keep the convolution's latest inputs, and any delta "
        "rule's matrices."
    )
    LAYER_REWIND = (
        "a layer's state after truncating or copying. It must be that of the tokens that are kept."
    )
    CACHE_TYPE = "the float16 KV cache. Round keys and values to nearest, and sum in float32."
    CHUNKS = "the order of a sum. Keep it fixed, or leave chunk_invariant False."
    THREADS = "the thread count. The plainest model fails on one thread alone."
    CACHE = (
        "the KV cache. Write at the step's position, read nothing after it, "
        "and share no storage with a copy."
    )
    BATCHING = "batching. Keep sequences apart, and return each step's last n_logits rows in order."
    LONG_CONTEXT = "a long context. Look for a fixed buffer or a block boundary in attention."
    HIDDEN_STATES = "the hidden states. Store each layer's input, then the final norm's output."
    ENCODER = (
        "the encoder's pass. It has no causal mask, every matrix has a bias, GELU is the erf form, "
        "and a LayerNorm follows each residual sum."
    )
    TOKEN_TYPES = "the token types. Add each token's row of token_type_embedding."
    PACKED_TEXTS = "packed texts. Each starts at position 0, and attends only to itself."
    FIRST_TOKENS = "first_only. Return one row for each text: that of its first token."
    LIFETIME = "shared or freed memory. Keep state in the engine, and return a fresh buffer."
    LOSS = "the trainer's forward pass. Return the sum of the losses, and leave gradients alone."
    BACKWARD = "the backward pass. Start at the tensor named, and compare with pure_python."
    TIED_GRADIENT = "a tied classifier. The embedding gets the gradients of both of its uses."
    GROUPED_GRADIENT = "grouped heads in training. A KV head gets the sum of its group's gradients."
    ODD_GRADIENT = "a vector tail in training, or a head size taken to be dim / n_heads."
    TRAINING_CONFIG = "a constant in training. Use config.norm_eps and checkpoint.rope_tables()."
    TRAINING_BATCH = "a batch in training. Keep sequences apart, and look at block boundaries."
    IGNORED_TARGETS = "ignored targets. They add no loss, but later tokens still attend to theirs."
    ACCUMULATION = "accumulation. Add `weight` times the gradient to what the buffer holds."
    ADAPTERS = "the adapters. Add scale * B A x to each frozen matmul, and train only A and B."
    UPDATE = "the update or the gradient's norm. Follow AdamStep, and clear the gradient."
    BF16 = "the bf16 matmuls: rounding, or how numbers are paired when the depth is odd."
    STALE_WEIGHTS = "a stale copy of the weights. Read trainer.parameters afresh in every call."
    ERROR = "an error, not the arithmetic. The case stops before anything can be compared."
