"""Tiny BERT models with random weights, written as transformers and llama.cpp lay them out."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [*string.ascii_lowercase, *"привет你好"]
PIECES = [*SPECIALS, *LETTERS, *(f"##{it}" for it in LETTERS), *".,:?[]", "the", "cat", "##ing"]
DIM, HIDDEN, LAYERS, HEADS, CONTEXT = 32, 64, 2, 2, 48
TEXTS = ["The cat.", "", " \n", "Привет, 你好 🦙 café", "a [SEP] b", "the cat, eating? " * 30]

# A module in transformers: its name in GGUF, and the shape of its weight.
OUTER = {
    "embeddings.word_embeddings": ("token_embd", (len(PIECES), DIM)),
    "embeddings.position_embeddings": ("position_embd", (CONTEXT, DIM)),
    "embeddings.token_type_embeddings": ("token_types", (2, DIM)),
    "embeddings.LayerNorm": ("token_embd_norm", (DIM,)),
    "pooler.dense": ("cls", (DIM, DIM)),
    "classifier": ("cls.output", (1, DIM)),
}
LAYER = {
    "attention.self.query": ("attn_q", (DIM, DIM)),
    "attention.self.key": ("attn_k", (DIM, DIM)),
    "attention.self.value": ("attn_v", (DIM, DIM)),
    "attention.output.dense": ("attn_output", (DIM, DIM)),
    "attention.output.LayerNorm": ("attn_output_norm", (DIM,)),
    "intermediate.dense": ("ffn_up", (HIDDEN, DIM)),
    "output.dense": ("ffn_down", (DIM, HIDDEN)),
    "output.LayerNorm": ("layer_output_norm", (DIM,)),
}


def weights():
    """Yield each tensor's name in transformers, its name in GGUF, and its values."""
    rng, modules = np.random.default_rng(0), dict(OUTER)
    for n in range(LAYERS):
        modules |= {f"encoder.layer.{n}.{k}": (f"blk.{n}.{g}", s) for k, (g, s) in LAYER.items()}
    for module, (in_gguf, shape) in modules.items():
        values = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        yield f"{module}.weight", f"{in_gguf}.weight", values
        if not module.endswith("_embeddings"):
            bias = rng.normal(0, 0.2, shape[0]).astype(np.float32)
            yield f"{module}.bias", f"{in_gguf}.bias", bias


def write_json(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents))


def write_modules(folder, pooling, dim=DIM, after=("Normalize",)):
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": dim, **pooling})


def write_bert(folder, reranker=False, rename=lambda name: name, **settings):
    """A reranker, or else a model that gives the mean of its rows at unit length."""
    from tokenizers.implementations import BertWordPieceTokenizer

    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": len(PIECES)}
    config |= {"hidden_size": DIM, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "max_position_embeddings": CONTEXT}
    tensors = {name: values for name, _, values in weights() if "classifier" not in name}
    tensors["embeddings.position_ids"] = np.arange(CONTEXT)[None]
    if reranker:
        config |= {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
        tensors = {f"bert.{name}": values for name, values in tensors.items()}
        tensors |= {name: values for name, _, values in weights() if "classifier" in name}
    else:
        write_modules(folder, {"pooling_mode_mean_tokens": True})
    write_json(folder / "config.json", config | settings)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    save_file({rename(name): it for name, it in tensors.items()}, folder / "model.safetensors")
    tokenizer = BertWordPieceTokenizer({piece: token for token, piece in enumerate(PIECES)})
    tokenizer.enable_truncation(8)  # Published files often store these, and they must be ignored.
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_bert_gguf(path, pooling=1, head=(), fused=False, quantised=None):
    """``head`` lists which of the modules "cls" and "cls.output" are written."""
    import gguf

    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(LAYERS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(DIM)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType(pooling))
    writer.add_tokenizer_model("bert")
    marked = [it[2:] if it.startswith("##") else f"▁{it}" for it in PIECES[len(SPECIALS) :]]
    writer.add_token_list([*SPECIALS, *marked])
    writer.add_token_types([3] * len(SPECIALS) + [1] * len(marked))
    tensors = {name: values for _, name, values in weights()}
    for name in [it for it in tensors if ".attn_q." in it and fused]:
        parts = [tensors.pop(name.replace("_q.", f"_{letter}.")) for letter in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts)
    for name, values in tensors.items():
        if quantised and values.ndim == 2 and name.startswith(("blk", "token_embd")):
            kind = gguf.GGMLQuantizationType[quantised]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        elif not name.startswith("cls") or name.rpartition(".")[0] in head:
            writer.add_tensor(name, values[0] if name == "cls.output.weight" else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
