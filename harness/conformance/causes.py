"""What a failing case can point at, and where to look."""

from enum import Enum


class Cause(Enum):
    EVERYTHING = (
        "something that everything uses. Even the plainest model fails, with or without RoPE: "
        "check loading, the matrix product, the norms and attention against pure_python."
    )
    ROPE = (
        "RoPE. The plainest model is right only when nothing turns. "
        "Turn adjacent pairs (2i, 2i + 1) of each query and key head by the position's angles."
    )
    ROPE_TABLES = "RoPE's base or scaling. Take the angles from checkpoint.rope_tables()."
    GROUPED_HEADS = "grouped heads. Query head i reads KV head i // (n_heads // n_kv_heads)."
    HEAD_SIZE = "the head size. Use config.head_dim, which need not be dim / n_heads."
    VECTOR_TAIL = "a vector tail. Look for a loop that drops a last, partial vector, tile or group."
    CLASSIFIER = "the classifier. Use checkpoint.classifier, which need not be the embedding."
    EPSILON = "the norm's epsilon. Add config.norm_eps to the mean square, under the root."
    ZEROS = "a group of zeros. Look for a division by a scale of 0."
    STORED_TYPE = "a tensor's stored type. Check its dtype, group_size and the type of its scales."
    THREADS = "the thread count. The plainest model fails on one thread alone."
    CACHE = (
        "the cache. Write at the step's position, read nothing after it, "
        "and share no storage with a copy."
    )
    BATCHING = "batching. Keep sequences apart, and return each step's last n_logits rows in order."
    LONG_CONTEXT = "a long context. Look for a fixed buffer or a block boundary in attention."
    LIFETIME = "shared or freed memory. Keep state in the engine, and return a fresh buffer."
    ERROR = "an error, not the arithmetic. Every case stops before its logits can be compared."
