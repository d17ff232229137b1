"""transformers as the judge of what a checkpoint computes."""

import numpy as np
import pytest

from harness.checkpoint import Checkpoint, Tensor
from harness.conformance import golden_training
from support.checkpoints import hf_arrays, hf_config

BERT_MODULES = {
    "embedding": "word_embeddings",
    "position_embedding": "position_embeddings",
    "token_type_embedding": "token_type_embeddings",
    "embedding_norm": "LayerNorm",
    "wq": "attention.self.query",
    "wk": "attention.self.key",
    "wv": "attention.self.value",
    "wo": "attention.output.dense",
    "attention_out_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "ffn_out_norm": "output.LayerNorm",
}


def transformers_model(checkpoint):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = _untrained(transformers, checkpoint.config)
    state = {name: torch.tensor(values) for name, values in hf_arrays(checkpoint).items()}
    if checkpoint.config.post_norms:  # Gemma stores its gains less 1
        state = {name: it - ("norm" in name) * 1.0 for name, it in state.items()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state)
    return model.eval()


def _untrained(transformers, config):
    """A Llama, or the relative that differs from one in the same features."""
    layers = [config.layer_spec(index) for index in range(config.n_layers)]
    settings = hf_config(config) | {"attn_implementation": "eager"}
    del settings["model_type"]
    if config.gelu:
        settings["hidden_act"] = "gelu_pytorch_tanh"
    if config.post_norms:
        settings |= {"hidden_activation": "silu", "query_pre_attn_scalar": config.head_dim}
        settings |= {"final_logit_softcapping": None, "attn_logit_softcapping": None}
        return transformers.Gemma2ForCausalLM(
            transformers.Gemma2Config(**settings, pad_token_id=None)
        )
    if config.qk_norm:
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))
    if any(name.endswith(("scale", "divisor")) for name in config.features):
        settings["embedding_multiplier"] = config.embedding_scale
        settings["attention_multiplier"] = config.attention_scale or config.head_dim**-0.5
        settings["residual_multiplier"] = config.residual_scale
        settings["logits_scaling"] = config.logit_divisor
        return transformers.GraniteForCausalLM(transformers.GraniteConfig(**settings))
    if config.features <= {"gelu"}:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    if config.features == {"qkv_bias"}:
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**settings))
    settings |= {
        "pad_token_id": None,
        "no_rope_layers": [int(layer.rope is not None) for layer in layers],
        "use_sliding_window": "window" in config.features,
        "sliding_window": max(layer.window or 0 for layer in layers) or None,
        "layer_types": ["sliding_attention" if it.window else "full_attention" for it in layers],
    }
    model = transformers.SmolLM3ForCausalLM(transformers.SmolLM3Config(**settings))
    if config.local_rope_base:  # no relative this close has two bases, so lend it a second
        local = hf_config(config) | {"rope_theta": config.local_rope_base, "rope_scaling": None}
        rotary = type(model.model.rotary_emb)(transformers.LlamaConfig(**local))

        def turn_locally(module, arguments, keywords):
            angles = rotary(keywords["hidden_states"], keywords["position_ids"])
            return arguments, keywords | {"position_embeddings": angles}

        for layer, block in zip(layers, model.model.layers, strict=True):
            if layer.rope == 1:
                block.self_attn.register_forward_pre_hook(turn_locally, with_kwargs=True)
    return model


def transformers_logits(checkpoint, tokens, dtype="float32"):
    torch = pytest.importorskip("torch")
    model = transformers_model(checkpoint).to(getattr(torch, dtype))
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def transformers_hidden_states(checkpoint, tokens):
    """(n_layers + 1, tokens, dim)"""
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        output = transformers_model(checkpoint)(torch.tensor([tokens]), output_hidden_states=True)
    return torch.cat(output.hidden_states).numpy()


def transformers_encoding(checkpoint, texts, dtype="float32"):
    """The last hidden state of transformers' BertModel for each text in turn, (tokens, dim)."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    config = checkpoint.config
    settings = transformers.BertConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.dim,
        intermediate_size=config.hidden_dim,
        num_hidden_layers=config.n_layers,
        num_attention_heads=config.n_heads,
        max_position_embeddings=config.seq_len,
        type_vocab_size=config.encoder.n_token_types,
        layer_norm_eps=config.norm_eps,
    )
    state = {}
    for name, tensor in checkpoint.tensors.items():
        layer, _, own = name.removesuffix("_bias").rpartition(".")
        prefix = "encoder." + layer.replace("layers", "layer") if layer else "embeddings"
        suffix = "bias" if name.endswith("_bias") else "weight"
        state[f"{prefix}.{BERT_MODULES[own]}.{suffix}"] = torch.tensor(tensor.float32())
    model = transformers.BertModel(settings, add_pooling_layer=False).eval()
    model.load_state_dict(state)
    model, outputs = model.to(getattr(torch, dtype)), []
    with torch.no_grad():
        for tokens, types in texts:
            types = torch.tensor([types or [0] * len(tokens)])
            outputs.append(model(torch.tensor([tokens]), token_type_ids=types).last_hidden_state[0])
    return torch.cat(outputs).numpy()


class Autograd:
    """A transformers model in training, with its tensors under our names and in our row order."""

    def __init__(self, checkpoint):
        self.torch = pytest.importorskip("torch")
        self.config, self.model = checkpoint.config, transformers_model(checkpoint)

    def backward(self, tokens, targets, scale=1.0):
        tokens, targets = (self.torch.tensor(ids).long() for ids in (tokens, targets))
        logits = self.model(tokens).logits.flatten(0, 1)
        loss = self.torch.nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=-1)
        (scale * loss).backward()
        return loss.item()

    def set_gradients(self, arrays):
        theirs = self._theirs(arrays)
        for name, parameter in self.model.named_parameters():
            parameter.grad = self.torch.tensor(theirs[name])

    def named(self, pick):
        """``pick(parameter)`` for each tensor. Numbered elements show where hf_arrays put them."""
        shapes = self.config.tensor_shapes()
        flat = np.arange(self.config.n_parameters, dtype=np.float32)
        assert len(flat) < 2**24
        parts = np.split(flat, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1])
        ours = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        places = {name: numbers.astype(int) for name, numbers in self._theirs(ours).items()}
        for name, parameter in self.model.named_parameters():
            flat[places[name]] = pick(parameter).detach().numpy()
        return ours

    def _theirs(self, arrays):
        tensors = {name: Tensor.from_array(name, values) for name, values in arrays.items()}
        return hf_arrays(Checkpoint(self.config, tensors))


class PeftAutograd(Autograd):
    """The same with PEFT's LoRA on every matrix of every layer."""

    def __init__(self, checkpoint, adapters, values):
        super().__init__(checkpoint)
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(
            r=adapters.rank, lora_alpha=adapters.alpha, target_modules="all-linear"
        )
        self.model = peft.get_peft_model(self.model, lora)
        self._parameters = {}
        for name, array in values.items():
            _, index, matrix, part = name.split(".")
            module = f"self_attn.{matrix[1]}" if matrix[0] == "w" else f"mlp.{matrix}"
            key = f"layers.{index}.{module}_proj.lora_{part[-1].upper()}.default.weight"
            rows = np.arange(len(array))
            if matrix in ("wq", "wk") and part == "lora_b":
                rows = rows.reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2).ravel()
            parameter = self.model.get_parameter(f"base_model.model.model.{key}")
            parameter.data = self.torch.tensor(array[rows])
            self._parameters[name] = parameter, np.argsort(rows)

    def named(self, pick):
        return {n: pick(it).detach().numpy()[rows] for n, (it, rows) in self._parameters.items()}


def pytorch_training(training):
    """What autograd and torch.optim.AdamW give for a training, by quantity, as it is stored."""
    oracle = Autograd(training.checkpoint())
    if training.adapters:
        oracle = PeftAutograd(training.checkpoint(), training.adapters, training.adapter_values())
    torch, parameters = oracle.torch, list(oracle.model.parameters())

    def sketches(pick):
        return np.concatenate(
            [golden_training.sketch(values) for values in oracle.named(pick).values()]
        )

    if not training.steps:
        losses = [oracle.backward(*training.batch(i), s) for i, s in enumerate(training.scales)]
        return {"loss": losses, "gradient": sketches(lambda p: p.grad)}

    before, losses = {p: p.detach().clone() for p in parameters}, []
    adamw = torch.optim.AdamW(
        parameters,
        golden_training.RATE,
        golden_training.BETAS,
        golden_training.EPSILON,
        golden_training.DECAY,
    )
    for step in range(training.steps):
        if training.name == "adamw":
            oracle.set_gradients(training.given_gradients(step))
        else:
            losses.append(oracle.backward(*training.batch(step)))
        torch.nn.utils.clip_grad_norm_(parameters, golden_training.MAX_NORM)
        adamw.step()
        adamw.zero_grad()
    movement = sketches(lambda p: p - before[p])
    if losses:
        return {"loss": losses, "movement": movement}
    return {
        "movement": movement,
        "first moment": sketches(lambda p: adamw.state[p]["exp_avg"]),
        "second moment": sketches(lambda p: adamw.state[p]["exp_avg_sq"]),
    }
