"""A plugin as the release allowed one to be written. Never edit it.

It takes the liberties that were open then: it unpacks Step, has its own ``duplicate``, and gives
its own meaning to names that the base classes did not yet use.
"""

import numpy as np

from harness import hookimpl
from harness.contracts import Backend, Engine


class Old(Engine):
    def __init__(self, checkpoint):
        super().__init__(checkpoint.config)
        self.tensors = {name: tensor.float32() for name, tensor in checkpoint.tensors.items()}
        self.classifier = checkpoint.classifier.float32()
        self.cos, self.sin = checkpoint.rope_tables()

    def allocate(self, capacity):
        c = self.config
        return np.zeros((capacity, c.n_layers, 2, c.n_kv_heads, c.head_dim))

    def duplicate(self, state, length):
        return state.copy()

    def compute(self, steps):
        rows = []
        for state, position, tokens, n_logits in steps:
            made = [self.token(state[: at + 1], t) for at, t in enumerate(tokens, position)]
            rows += made[len(made) - n_logits :]
        return np.array(rows, np.float32)

    def token(self, past, token):
        c, x = self.config, self.tensors["embedding"][token]
        for i in range(c.n_layers):
            w = {n.split(".")[2]: t for n, t in self.tensors.items() if f"layers.{i}." in n}
            normed = self.norm(x) * w["attention_norm"]
            q, k, v = ((w[name] @ normed).reshape(-1, c.head_dim) for name in ("wq", "wk", "wv"))
            past[-1, i] = self.turn(k, len(past) - 1), v
            keys, values = past[:, i].repeat(c.n_heads // c.n_kv_heads, axis=2).swapaxes(0, 1)
            scores = (keys * self.turn(q, len(past) - 1)).sum(2, keepdims=True) / c.head_dim**0.5
            shares = np.exp(scores - scores.max(0))
            x = x + w["wo"] @ ((shares * values).sum(0) / shares.sum(0)).ravel()
            gate, up = (w[name] @ (self.norm(x) * w["ffn_norm"]) for name in ("gate", "up"))
            x = x + w["down"] @ (gate / (1 + np.exp(-gate)) * up)
        return self.classifier @ (self.norm(x) * self.tensors["final_norm"])

    def norm(self, x):
        return x / np.sqrt(np.mean(x * x) + self.config.norm_eps)

    def turn(self, heads, position):
        a, b, cos, sin = heads[:, ::2], heads[:, 1::2], self.cos[position], self.sin[position]
        return np.stack([a * cos - b * sin, a * sin + b * cos], 2).reshape(heads.shape)


class OldBackend(Backend):
    name = "old"
    summary = "Written against the first release"

    def features(self):
        return "no vector instructions"

    def load(self, checkpoint, options):
        return Old(checkpoint)


@hookimpl
def harness_backends():
    return [OldBackend()]
