"""A port that dumps its tensors, with faults to plant. It shares no code with the reference."""

import ml_dtypes
import numpy as np

from harness.checkpoint import Config, LayerSpec
from harness.formats.seeded import seeded_checkpoint

SHAPE = {"dim": 72, "hidden_dim": 150, "n_layers": 3, "n_heads": 6, "n_kv_heads": 2}
SHAPE |= {"vocab_size": 200, "seq_len": 64, "head_dim": 16}
FAMILIES = {
    "llama": Config(**SHAPE, rope_base=5e5, tied=False),
    "qwen2": Config(**SHAPE, qkv_bias=True),
    "qwen3": Config(**SHAPE, qk_norm=True, rope_base=1e6, norm_eps=1e-6),
    "gemma3": Config(
        **SHAPE,
        **dict.fromkeys(["qk_norm", "post_norms", "gelu"], True),
        layer_pattern=(LayerSpec(window=6, rope=1), LayerSpec()),
        rope_base=1e6,
        local_rope_base=1e4,
        embedding_scale=72**0.5,
        norm_eps=1e-6,
    ),
    "granite": Config(
        **SHAPE, embedding_scale=12, attention_scale=1 / 16, residual_scale=0.22, logit_divisor=8
    ),
}


def model_of(family, seed=0):
    return seeded_checkpoint(FAMILIES[family], seed)


def as_int8(x):
    """Rounded in groups of 32 along each row."""
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    step = np.maximum(np.abs(padded).max(-1, keepdims=True) / 127, 1e-30)
    return (np.round(padded / step) * step).reshape(len(x), -1)[:, : x.shape[1]]


def run_port(checkpoint, tokens, fault=None, precision="float32", halves=False, layer=None):
    """Every tensor by name. ``halves`` is Hugging Face's order. ``layer`` confines the fault."""
    c, out, n, size = checkpoint.config, {}, len(tokens), checkpoint.config.head_dim
    stored = {"bf16": ml_dtypes.bfloat16, "float16": np.float16}.get(precision, np.float32)
    index = None

    def has(name):
        return fault == name and layer in (None, index)

    def rounded(x):
        return x.astype(stored).astype(np.float32)

    def keep(name, x):
        out[name if index is None else f"layers.{index}.{name}"] = x = rounded(x).reshape(n, -1)
        return x

    def weights(name):
        at = 0 if has(f"{name} of layer 0") else index
        name = {"ffn_norm": "attention_norm"}.get(name, name) if has("one norm") else name
        name = {"wk": "wv", "wv": "wk"}.get(name, name) if has("wk and wv") else name
        w = checkpoint.tensors[name if index is None else f"layers.{at}.{name}"].float32()
        if halves and name.removesuffix("_bias") in ("wq", "wk", "q_norm", "k_norm"):
            heads = w.reshape(-1, size, *w.shape[1:])
            w = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(w.shape)
        return rounded(w)

    def project(x, name):
        w = weights(name)
        if has(f"{name} transposed"):
            w = w.reshape(w.shape[::-1]).T
        if has(f"{name} nibbles"):
            order = [j + half for j in range(16) for half in (0, 16)]
            w = w.reshape(-1, 32)[:, order].reshape(w.shape)
        if has(f"{name} tail"):
            x, w = (it[:, : w.shape[1] // 16 * 16] for it in (x, w))
        y = as_int8(x) @ as_int8(w).T if precision == "int8" else x @ w.T
        if c.qkv_bias and name in ("wq", "wk", "wv") and not has(f"no {name} bias"):
            y += weights(f"{name}_bias")
        if has(f"{name} last rows"):
            y[:, -3:] = 0
        return y

    def norm(x, name):
        if has(f"no {name}"):
            return x
        gains = weights(name) - has("gains less one")
        gains = np.resize(gains, x.shape[1]) if has("norm across heads") else gains
        x = x.reshape(n, -1, len(gains))
        x = x - x.mean(-1, keepdims=True) * has("layer norm")
        if has("sum of squares"):
            return x * ((x**2).sum(-1, keepdims=True) + c.norm_eps) ** -0.5 * gains
        epsilon = 1e-3 if has("epsilon") else c.norm_eps
        return rounded(x * ((x**2).mean(-1, keepdims=True) + epsilon) ** -0.5) * gains

    def rotate(x):
        table = 0 if has("global base everywhere") else c.layer_spec(index).rope
        base = 1e4 if has("base 10000") else c.rope_bases[table]
        base = 2.5e4 if has("base 25000") else 1 if has("integer exponent") else base
        positions = np.arange(n) + has("position from 1")
        angles = (positions[:, None] * base ** (-np.arange(0, size, 2) / size))[:, None]
        if has("exponent over dim"):
            angles = (positions[:, None] * base ** (-np.arange(0, size, 2) / c.dim))[:, None]
        angles = angles * 0.9 if has("slow angles") else angles
        cos, sin, x = rounded(np.cos(angles)), rounded(np.sin(angles)), x.reshape(n, -1, size)
        in_halves = halves != has("pairing")
        a, b = (np.s_[: size // 2], np.s_[size // 2 :]) if in_halves else (np.s_[::2], np.s_[1::2])
        y = np.empty_like(x)
        y[..., a] = rounded(x[..., a] * cos) - rounded(x[..., b] * sin)
        first = y[..., a] if has("rotated in place") else x[..., a]
        y[..., b] = rounded(first * sin) + rounded(x[..., b] * cos)
        if has("one head rotated"):
            y[:, 1:] = x[:, 1:]
        return y

    def attend(q, k, v):
        q, k, v = (it.reshape(n, -1, size) for it in (q, k, v))
        window, y = None if has("no window") else c.layer_spec(index).window, np.zeros_like(q)
        scale = 1 if has("no scale") else size**-0.5 if has("usual scale") else c.score_scale
        scale = scale * 1.2 if has("sharper") else scale
        window = 1 if has("no cache") else window
        for head in range(c.n_heads):
            kv = head % c.n_kv_heads if has("modulo") else head * c.n_kv_heads // c.n_heads
            for at in range(has("t < pos"), n):
                seen = slice(max(0, at + 1 - (window or n)), n if has("no mask") else at + 1)
                seen = slice(seen.start, seen.stop - has("t < pos"))
                scores = rounded(rounded(k[seen, kv] @ q[at, head]) * scale)
                p = np.exp(scores - scores.max())
                y[at, head] = rounded(p / p.sum()) @ v[seen, kv]
        if has("late head 4"):
            y[5:, 4] *= 0.5
        return y.swapaxes(0, 1) if has("heads first") else y

    def activate(x):
        if c.gelu != has("other activation"):
            return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        return x / (1 + np.exp(np.minimum(-x, 80)))

    def add(x, block, name):
        if has("norm in place"):
            x = norm(x, name.replace("_post", "")).reshape(n, -1)
        if has("scaled sum"):
            return (x + block) * c.residual_scale
        block = keep(name, norm(block, name)) if c.post_norms else block
        return x * (not has("no residual")) + block * (has("no residual scale") or c.residual_scale)

    x = weights("embedding")[np.array(tokens) - has("ids from 1")]
    x = as_int8(x) if precision == "int8" else x
    x = x * c.dim**0.5 if has("scaled embedding") else x
    x = keep("embedding", x * (has("no embedding scale") or c.embedding_scale))
    for index in range(c.n_layers):  # noqa: B007 - the functions above read it
        h = keep("attention_norm", norm(x, "attention_norm"))
        q, k, v = (keep(name, project(h, f"w{name}")) for name in "qkv")
        if c.qk_norm:
            q, k = keep("q_norm", norm(q, "q_norm")), keep("k_norm", norm(k, "k_norm"))
        q = q * c.score_scale if has("scale twice") else q
        h = keep("attention", attend(keep("q_rope", rotate(q)), keep("k_rope", rotate(k)), v))
        h = keep("attention_out", project(h, "wo"))
        x = keep("attention_residual", add(x, h, "attention_post_norm"))
        h = keep("ffn_norm", norm(x, "ffn_norm"))
        names = ("up", "gate") if has("w1 and w3") else ("gate", "up")
        gate, up = keep("gate", project(h, names[0])), keep("up", project(h, names[1]))
        gate, up = (up, gate) if has("activated up") else (gate, up)
        gate, up = (gate * up, 1) if has("activated product") else (gate, up)
        h = keep("ffn_out", project(keep("ffn_hidden", rounded(activate(gate)) * up), "down"))
        x = keep("out", add(x, h, "ffn_post_norm"))
    index = None
    x = keep("final_norm", norm(x, "final_norm"))
    logits = project(x, "embedding" if c.tied or has("tied") else "classifier")
    keep("logits", logits / (has("no logit divisor") or c.logit_divisor))
    return out


def write_dump(folder, tokens, tensors, kinds=None):
    folder.mkdir(exist_ok=True)
    np.array(tokens, "<i4").tofile(folder / "tokens.i32")
    for name, values in tensors.items():
        if kinds is None or name.rpartition(".")[2] in kinds:
            values.astype("<f4").tofile(folder / f"{name}.f32")
    return folder
