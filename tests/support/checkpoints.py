"""Writers of checkpoints for tests. They share no table with the readers that they exercise."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from harness.adapters import Adapters
from harness.formats import read_checkpoint
from harness.formats.base_record import BaseRecord
from harness.formats.peft import write_adapter
from harness.rope import LinearScaling


def llama2c_header(config):
    vocab = config.vocab_size if config.tied else -config.vocab_size
    shape = (config.dim, config.hidden_dim, config.n_layers, config.n_heads, config.n_kv_heads)
    return struct.pack("<7i", *shape, vocab, config.seq_len)


def write_llama2c(path, checkpoint):
    """Write version 0, block by block, and return the path."""
    config = checkpoint.config
    assert (config.rope_base, config.rope_scaling, config.norm_eps) == (10000, None, 1e-5)
    assert config.q_dim == config.dim
    with Path(path).open("wb") as file:

        def write(tensor):
            for start, stop in tensor.blocks():
                file.write(tensor.float32(start, stop))

        file.write(llama2c_header(config))
        write(checkpoint.tensors["embedding"])
        for name in ("attention_norm", "wq", "wk", "wv", "wo", "ffn_norm", "gate", "down", "up"):
            for index in range(config.n_layers):
                write(checkpoint.layer(index, name))
        write(checkpoint.tensors["final_norm"])
        file.writelines(checkpoint.rope_tables())
        if not config.tied:
            write(checkpoint.classifier)
    return Path(path)


def write_hf(folder, checkpoint, dtype="float32", shards=1, **settings):
    """Write a Hugging Face folder and return it. ``settings`` override config.json's."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(hf_config(checkpoint.config) | settings))
    stored = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    arrays = {name: values.astype(stored) for name, values in hf_arrays(checkpoint).items()}
    if shards == 1:
        save_file(arrays, folder / "model.safetensors", {"format": "pt"})
        return folder
    weight_map = {}
    for shard in range(shards):
        file_name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(arrays)[shard::shards]
        save_file({name: arrays[name] for name in names}, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def hf_config(config):
    scaling = config.rope_scaling
    if isinstance(scaling, LinearScaling):
        scaling = {"rope_type": "linear", "factor": scaling.factor}
    elif scaling is not None:
        scaling = {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_context,
        }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": config.dim,
        "intermediate_size": config.hidden_dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.seq_len,
        "tie_word_embeddings": config.tied,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,
        "rope_scaling": scaling,
    }


def hf_arrays(checkpoint):
    """float32 weights under transformers' names, in its row order."""
    config = checkpoint.config
    modules = {"model.embed_tokens": "embedding", "model.norm": "final_norm"}
    if not config.tied:
        modules["lm_head"] = "classifier"
    layer = {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    layer |= {f"self_attn.{letter}_proj": f"w{letter}" for letter in "qkvo"}
    layer |= {f"mlp.{name}_proj": name for name in ("gate", "up", "down")}
    layer |= {f"self_attn.{name}": name for name in ("q_norm", "k_norm")}
    if config.post_norms:
        layer["post_attention_layernorm"] = "attention_post_norm"
        layer["pre_feedforward_layernorm"] = "ffn_norm"
        layer["post_feedforward_layernorm"] = "ffn_post_norm"
    for index in range(config.n_layers):
        for theirs, ours in layer.items():
            modules[f"model.layers.{index}.{theirs}"] = f"layers.{index}.{ours}"
    names = {f"{theirs}.weight": ours for theirs, ours in modules.items()}
    names |= {f"{theirs}.bias": f"{ours}_bias" for theirs, ours in modules.items()}
    arrays = {}
    for theirs, ours in names.items():
        if ours not in checkpoint.tensors:
            continue
        values = checkpoint.tensors[ours].float32()
        if ours.removesuffix("_bias").endswith((".wq", ".wk", ".q_norm", ".k_norm")):
            heads = values.reshape(-1, config.head_dim, *values.shape[1:])
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
        arrays[theirs] = values
    return arrays


def write_random_adapter(folder, base, seed, rank=4):
    """A LoRA adapter of random weights on every matrix of the model at the path ``base``."""
    config, adapters, draw = (
        read_checkpoint(base).config,
        Adapters(rank, rank),
        np.random.default_rng(seed),
    )
    specs = adapters.tensor_specs(config).items()
    values = {name: draw.normal(0, 0.1, it.shape).astype(np.float32) for name, it in specs}
    folder.mkdir()
    write_adapter(folder, config, str(base), adapters, values)
    BaseRecord.of(read_checkpoint(base), str(base)).write(folder)
    return folder
