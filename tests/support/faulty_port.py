"""A port that dumps its tensors, with faults to plant. It shares no code with the reference."""

import ml_dtypes
import numpy as np

from harness.checkpoint import Config, LayerSpec
from harness.formats.seeded import seeded_checkpoint
from support.hybrids import HYBRIDS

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
    return seeded_checkpoint((FAMILIES | HYBRIDS)[family], seed)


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
            heads, end = w.reshape(-1, size, *w.shape[1:]), c.rope_dim or size
            parts = heads[:, 0:end:2], heads[:, 1:end:2], heads[:, end:]
            w = np.concatenate(parts, 1).reshape(w.shape)
        if halves and c.delta and name.startswith(("delta_", "conv")) and name != "delta_norm":
            start = 2 * c.delta.n_key_heads * c.delta.key_dim * (name in ("delta_qkv", "conv"))
            w = np.concatenate([w[:start], by_key_head(w[start:])])
        if halves and name == "wo" and c.layer_kind(index).mixer == "delta":
            w = by_key_head(w.T).T
        return rounded(w)

    def by_key_head(w):
        groups = w.reshape(c.delta.n_value_heads // c.delta.n_key_heads, c.delta.n_key_heads, -1)
        return groups.swapaxes(0, 1).reshape(w.shape)

    def project(x, name):
        w = weights(name)
        if has("q_proj in two") and name in ("wq", "wg"):
            fused = np.hstack([weights(it).reshape(c.n_heads, -1) for it in ("wq", "wg")])
            w = fused.reshape(2, *w.shape)[int(name == "wg")]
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
        gains = np.ones(size) if name == "v_norm" else weights(name) - has("gains less one")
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
        end = size if has("whole head") else c.rope_dim or size
        turning = size // 4 if c.rope_scaling and table == 0 and not has("whole head") else end
        end = turning if has("partial RoPE") else end
        frequencies = base ** (-np.arange(0, end, 2) / end) * (np.arange(0, end, 2) < turning)
        angles = (positions[:, None] * frequencies)[:, None]
        if has("exponent over dim"):
            angles = (positions[:, None] * base ** (-np.arange(0, size, 2) / c.dim))[:, None]
        angles = angles * 0.9 if has("slow angles") else angles
        cos, sin, x = rounded(np.cos(angles)), rounded(np.sin(angles)), x.reshape(n, -1, size)
        in_halves = halves != has("pairing")
        a, b = np.s_[: end // 2, end // 2 : end] if in_halves else np.s_[0:end:2, 1:end:2]
        y = x.copy()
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

    def sigmoid(x):
        return 1 / (1 + np.exp(np.minimum(-x, 80)))

    def attention(h):
        q, source = keep("q", project(h, "wq")), c.layer_kind(index).kv_from
        q = keep("q_norm", norm(q, "q_norm")) if c.qk_norm else q
        q = q * c.score_scale if has("scale twice") else q
        if source is None:
            k, v = (keep(name, project(h, f"w{name}")) for name in "kv")
            k = keep("k_norm", norm(k, "k_norm")) if c.qk_norm else k
            v = keep("v_norm", norm(v, "v_norm")) if c.v_norm else v
            caches[source := index] = keep("k_rope", rotate(k)), v
        elif has("first cache") and size == c.head_dim:
            source = 0
        y = keep("attention", attend(keep("q_rope", rotate(q)), *caches[source]))
        if not c.attention_gate:
            return y
        g = keep("attention_gate", project(h, "wg"))[:, :, None]
        g = 1 + 0 * g if has("no gate") else sigmoid(g) * (g if has("SiLU gate") else 1)
        return keep("attention_gated", y.reshape(n, g.shape[1], -1) * g)

    def convolve(u):
        taps = weights("conv")[:, ::-1] if has("taps reversed") else weights("conv")
        taps = taps.reshape(c.conv_taps, -1).T if has("taps transposed") else taps
        past = np.vstack([np.zeros((c.conv_taps - 1 + has("taps late"), u.shape[1])), u])
        if has("no conv state"):
            return u * taps[:, -1]
        return np.array([(past[at : at + c.conv_taps].T * taps).sum(1) for at in range(n)])

    def short_convolution(h):
        b, gate, u = np.split(keep("conv_in", project(h, "conv_in")), 3, axis=1)
        b, gate = (gate, b) if has("C before B") else (b, gate)
        y = convolve(rounded(b * u))
        return keep("conv", gate * y * (sigmoid(y) if has("conv activation") else 1))

    def delta_rule(h):
        d, names = c.delta, ("delta_qkv", "delta_z", "delta_alpha", "delta_beta")
        u, z, a, b = (keep(name, project(h, name)) for name in names)
        u = convolve(u)
        u = keep("delta_conv", u * (1 if has("conv activation") else sigmoid(u)))
        qk, v = np.split(u, [2 * d.n_key_heads * d.key_dim], axis=1)
        qk, v = qk.reshape(n, 2, -1, d.key_dim), v.reshape(n, -1, d.value_dim)
        qk = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6) if not has("long keys") else qk
        rate = -np.exp(weights("delta_rate")) if has("exp twice") else weights("delta_rate")
        a = a if has("no dt_bias") else a + weights("delta_alpha_bias")
        decay, y = np.exp(rate * np.log1p(np.exp(a))), np.zeros_like(v)
        for head in range(d.n_value_heads):
            is_grouped = halves != has("key head")
            key = head * d.n_key_heads // d.n_value_heads if is_grouped else head % d.n_key_heads
            state = np.zeros((d.value_dim, d.key_dim))
            for at in range(n):
                (q, k), g = qk[at, :, key], decay[at, head]
                before, state = state, state if has("decay last") else g * state
                recalled = (before if has("recall first") else state) @ k * (not has("no recall"))
                state = state + np.outer(sigmoid(b[at, head]) * (v[at, head] - recalled), k)
                state = g * state if has("decay last") else state
                y[at, head] = state @ q / (has("no query scale") or d.key_dim**0.5)
        y, z = keep("delta", y), z * sigmoid(z)
        if has("gate before norm"):
            return keep("delta_gated", norm(y * z, "delta_norm"))
        return keep("delta_gated", norm(y, "delta_norm").reshape(n, -1) * z)

    def feed_forward(h):
        names = ("up", "gate") if has("w1 and w3") else ("gate", "up")
        gate, up = keep("gate", project(h, names[0])), keep("up", project(h, names[1]))
        gate, up = (up, gate) if has("activated up") else (gate, up)
        gate, up = (gate * up, 1) if has("activated product") else (gate, up)
        return project(keep("ffn_hidden", rounded(activate(gate)) * up), "down")

    def experts(h):
        e, logits = c.experts, keep("router", h @ weights("router").T)
        scores = np.exp(logits) if e.scoring == "softmax" else sigmoid(logits)
        bias = weights("expert_bias") if e.biased and not has("no expert bias") else 0
        shares, y = np.zeros_like(scores), 0
        for at, best in enumerate(np.argsort(scores + bias)[:, -e.n_used :]):
            shares[at, best] = (scores + bias * has("bias in weights"))[at, best]
        total = (scores if has("softmax first") else shares).sum(1, keepdims=True)
        shares = shares / (has("no renormalising") or total + 1e-6 * e.normalised)
        shares = keep("expert_weights", shares * (has("no routed scale") or e.scale))
        for expert in range(e.n_experts):
            gate, up = (project(h, f"experts.{expert}.{it}") for it in ("gate", "up"))
            gate, up = (up, gate) if has("activated up") else (gate, up)
            y = y + project(activate(gate) * up, f"experts.{expert}.down") * shares[:, [expert]]
        return y

    def per_layer_inputs(x):
        looked_up = weights("ple_embedding")[tokens] * (has("no ple scale") or c.ple_dim**0.5)
        projected = keep("ple_projection", project(x, "ple_projection") / c.dim**0.5)
        both = keep("ple_embedding", looked_up) + keep("ple_norm", norm(projected, "ple_norm"))
        return keep("ple_inputs", both / (has("no root 2") or 2**0.5)).reshape(n, -1, c.ple_dim)

    x = weights("embedding")[np.array(tokens) - has("ids from 1")]
    x = as_int8(x) if precision == "int8" else x
    x = x * c.dim**0.5 if has("scaled embedding") else x
    x = keep("embedding", x * (has("no embedding scale") or c.embedding_scale))
    inputs, caches = per_layer_inputs(x) if c.ple_dim else None, {}
    mixers = {"attention": attention, "conv": short_convolution, "delta": delta_rule}
    for index in range(c.n_layers):
        kind, size = c.layer_kind(index), c.layer_kind(index).head_dim
        h = mixers[kind.mixer](keep("attention_norm", norm(x, "attention_norm")))
        h = keep("attention_out", project(h, "wo"))
        x = keep("attention_residual", add(x, h, "attention_post_norm"))
        h = keep("ffn_norm", norm(x, "ffn_norm"))
        x = add(x, keep("ffn_out", experts(h) if kind.routed else feed_forward(h)), "ffn_post_norm")
        if c.ple_dim:  # The one model that has these also has the layers' scales.
            x, own = keep("ffn_residual", x), inputs[:, 0 if has("first input") else index]
            h = keep("ple_hidden", activate(keep("ple_gate", project(x, "ple_gate"))) * own)
            x = keep(
                "ple_residual", add(x, keep("ple_out", project(h, "ple_down")), "ple_post_norm")
            )
            x = x * (has("no layer scale") or weights("layer_scale"))
        x = keep("out", x)
    index = None
    x = keep("final_norm", norm(x, "final_norm"))
    logits = project(x, "embedding" if c.tied or has("tied") else "classifier")
    if c.logit_softcap and not has("no softcap"):
        logits = c.logit_softcap * np.tanh(logits / c.logit_softcap)
    keep("logits", logits / (has("no logit divisor") or c.logit_divisor))
    return out


def write_dump(folder, tokens, tensors, kinds=None):
    folder.mkdir(exist_ok=True)
    np.array(tokens, "<i4").tofile(folder / "tokens.i32")
    for name, values in tensors.items():
        if kinds is None or name.rpartition(".")[2] in kinds:
            values.astype("<f4").tofile(folder / f"{name}.f32")
    return folder
