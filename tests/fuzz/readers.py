"""Each reader, with the sound files that its cases start from and how they are damaged."""

import contextlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fuzz import binary_files as binary
from fuzz import uses
from fuzz.binary_files import as_json
from fuzz.mutations import INTEGERS, damage_json, damage_text

from harness.chat import template
from harness.checkpoint import Config
from harness.formats.labels import LABELS_FILE, LabelRecord
from harness.formats.seeded import seeded_checkpoint
from harness.tokenizer.base import BYTE_PIECES, BYTE_TO_UNICODE, TokenType, Vocabulary
from harness.tokenizer.config import TokenizerConfig
from harness.tokenizer.gguf import PRE_TOKENIZERS, byte_level_pipeline
from harness.tokenizer.loading import load_tokenizer
from harness.tokenizer.saving import byte_files
from harness.training.data.corpus import Corpus
from harness.training.settings import DataSettings
from support import encoders
from support.checkpoints import write_hf

TESTS = Path(__file__).parents[1]


class Seed(NamedTuple):
    path: Path  # the file to damage
    damage: Callable  # (rng, its bytes) -> other bytes
    use: Callable  # (rng)


def _write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def _model(path, damage, opened=None):
    return Seed(path, damage, lambda rng: uses.model(opened or path))


def _tokenizer(path, damage, opened=None):
    return Seed(path, damage, partial(uses.tokenizer, opened or path))


def llama2c(folder, version):
    _write(folder, {"model.bin": binary.llama2c(version)})
    return [_model(folder / "model.bin", partial(binary.damage_llama2c, version=version))]


def notorch(folder):
    weights = folder / "model.bin"
    _write(folder, {weights.name: binary.notorch(), "model.bin.meta": binary.NOTORCH_META})
    numbers = [*map(str, INTEGERS), "nan", "1e3", "٨", "\r", "9" * 4400]
    return [
        _model(weights, lambda rng, data: binary.notorch(rng)),
        _model(folder / "model.bin.meta", partial(damage_text, words=numbers), weights),
    ]


def _hugging_face(folder, **options):
    return write_hf(folder, seeded_checkpoint(Config(8, 12, 1, 2, 1, 16, 8)), **options)


def safetensors(folder):
    folders = [_hugging_face(folder / dtype, dtype=dtype) for dtype in ("float32", "bfloat16")]
    return [_model(each / "model.safetensors", binary.damage_safetensors) for each in folders]


def sharded_index(folder):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2, 3)]
    words = [*shards, ".safetensors", "x" * 300 + ".safetensors", "config.json"]
    index = _hugging_face(folder, shards=2) / "model.safetensors.index.json"
    return [_model(index, partial(damage_json, words=words))]


def config(folder):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8}
    extras = {
        "rope_scaling": llama3,
        "rope_parameters": {"type": "linear", "factor": 2.0, "rope_theta": 500.0},
        "quantization_config": {"quant_method": "gptq"},
        "hidden_act": "silu",
        "attention_bias": False,
        "partial_rotary_factor": 1.0,
        "llama_harness_format": 1,
    }
    damage = partial(damage_json, extras=extras, words=["llama", "linear", "llama3", "yarn"])
    return [_model(_hugging_face(folder) / "config.json", damage)]


def labels(folder):
    LabelRecord(("yes", "no"), "text", "label", "Sort.").write(_hugging_face(folder))
    return [_model(folder / LABELS_FILE, damage_json, folder)]


def gguf_weights(folder):
    shape = {"embedding_length": 32, "feed_forward_length": 32, "block_count": 1}
    shape |= {"attention.head_count": 2, "attention.head_count_kv": 1, "context_length": 8}
    shape |= {"attention.layer_norm_rms_epsilon": 1e-5}
    settings = {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in shape.items()}
    optional = {"rope.freq_base": 500.0, "rope.scaling.type": "linear", "rope.scaling.factor": 2.0}
    optional |= {"attention.key_length": 16, "attention.value_length": 16, "vocab_size": 16}
    optional |= {"rope.dimension_count": 16, "rope.scale_linear": 2.0, "expert_count": 0}
    extras = {f"llama.{key}": value for key, value in optional.items()}
    extras |= {"general.alignment": 32, "split.count": 1}
    # Each one's extents and type: F32, F16, Q4_0, Q8_0 and BF16 all occur.
    layer = {"attn_norm": [32, 0], "ffn_norm": [32, 0], "attn_q": [32, 32, 8]}
    layer |= {"attn_k": [32, 16, 1], "attn_v": [32, 16, 30], "attn_output": [32, 32, 0]}
    layer |= {"ffn_gate": [32, 32, 8], "ffn_up": [32, 32, 2], "ffn_down": [32, 32, 1]}
    named = {f"blk.0.{name}": entry for name, entry in layer.items()}
    named |= {"token_embd": [32, 16, 8], "output_norm": [32, 0]}
    seeds = []
    for name, scaling in [("plain.gguf", {}), ("scaled.gguf", {"rope_freqs": [8, 0]})]:
        entries = enumerate((named | scaling).items())
        tensors = {f"{key}.weight": [*entry, 4096 * at] for at, (key, entry) in entries}
        data = binary.gguf(settings, tensors)
        file = {"settings": settings, "tensors": tensors, "extras": extras}
        damage = partial(binary.damage_gguf, **file, words=["none", "yarn", "llama"])
        seeds.append(_model(_write(folder, {name: data}) / name, damage))
    return seeds


def _encoder(path, damage, opened):
    return Seed(path, damage, lambda rng: uses.encoder(opened))


def bert_folder(folder):
    embedder = encoders.write_bert(folder / "embedder")
    reranker = encoders.write_bert(folder / "reranker", reranker=True)
    extras = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2}
    extras |= {"position_embedding_type": "absolute", "num_labels": 1, "is_decoder": False}
    config = partial(damage_json, extras=extras, words=["llama", "BertModel", "BertForMaskedLM"])
    extras = {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}
    extras |= {"model_max_length": 8, "truncation_side": "right"}
    damages = {"config.json": config, "tokenizer_config.json": partial(damage_json, extras=extras)}
    damages |= {"tokenizer.json": damage_json, "model.safetensors": binary.damage_safetensors}
    return [
        _encoder(each / name, damage, each)
        for name, damage in damages.items()
        for each in (embedder, reranker)
    ]


def sentence_transformers(folder):
    pooling = {"pooling_mode": ["cls", "max"], "include_prompt": False}
    prompts = {"prompts": {"query": "the "}, "default_prompt_name": "query", "truncate_dim": 8}
    files = {"1_Pooling/config.json": pooling, "config_sentence_transformers.json": prompts}
    files["sentence_bert_config.json"] = {"max_seq_length": 16, "do_lower_case": True}
    _write(encoders.write_bert(folder), {name: as_json(it) for name, it in files.items()})
    extras = {"pooling_mode_mean_tokens": True, "modality_config": {"text": {}}}
    words = ["weightedmean", "lasttoken", "document", "sentence_transformers.models.Pooling"]
    damage = partial(damage_json, extras=extras, words=words)
    return [_encoder(folder / name, damage, folder) for name in ["modules.json", *files]]


def bert_gguf(folder):
    shape = {"embedding_length": 32, "feed_forward_length": 32, "block_count": 1}
    shape |= {"attention.head_count": 2, "context_length": 8, "attention.layer_norm_epsilon": 1e-5}
    settings = {"general.architecture": "bert"} | {f"bert.{k}": v for k, v in shape.items()}
    pieces = [*encoders.SPECIALS, "▁a", "b", "▁ab"]
    fields = {"model": "bert", "tokens": pieces, "token_type": [3] * 5 + [1] * 3}
    settings |= {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    extras = {"bert.pooling_type": 2, "bert.attention.causal": False}
    extras |= {f"tokenizer.ggml.normalizer.{key}": True for key in ("lowercase", "strip_accents")}
    # Each one's extents and type. All but the three tables have a bias.
    tables = {"token_embd": [32, 8, 8], "position_embd": [32, 8, 0], "token_types": [32, 2, 0]}
    layer = {"attn_qkv": [32, 96, 8], "attn_output": [32, 32, 1], "attn_output_norm": [32, 0]}
    layer |= {"ffn_up": [32, 32, 2], "ffn_down": [32, 32, 1], "layer_output_norm": [32, 0]}
    body = {f"blk.0.{name}": entry for name, entry in layer.items()} | {"token_embd_norm": [32, 0]}
    head = {"cls": [32, 32, 1], "cls.output": [32, 1, 0]}
    seeds = []
    for name, modules in {"embedder.gguf": body, "reranker.gguf": body | head}.items():
        named = {f"{key}.weight": entry for key, entry in (tables | modules).items()}
        named |= {f"{key}.bias": [entry[-2], 0] for key, entry in modules.items()}
        tensors, offset = {}, 0
        for key, entry in named.items():
            tensors[key] = [*entry, offset]
            offset += 4096 if len(entry) == 3 else 384
        path = _write(folder, {name: binary.gguf(settings, tensors)}) / name
        file = {"settings": settings, "tensors": tensors, "extras": extras}
        damage = partial(binary.damage_gguf, **file, words=["llama", "gpt2", "[CLS]", "A"])
        seeds.append(_encoder(path, damage, path))
    return seeds


MARKERS = ["<|im_start|>", "<|im_end|>"]
WORDS = [*"▁abc12東.,xyz", "ab", "▁a", "▁ab", "abc", "▁abc", "▁▁", "12"]
PIECES = [
    *[("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3)],
    *((piece, 0.0, 6) for piece in BYTE_PIECES),
    *((piece, -float(rank), 1) for rank, piece in enumerate(WORDS)),
    *((piece, 0.0, 4) for piece in MARKERS),
]
BYTE_LEVEL = [*BYTE_TO_UNICODE.values(), "ab", "Ġa", "abc", *MARKERS]
BYTE_MERGES = ["a b", "Ġ a", "ab c"]
BYTE_KINDS = [TokenType.NORMAL] * 259 + [TokenType.CONTROL] * 2


def gguf_tokenizer(folder):
    pieces, scores, kinds = map(list, zip(*PIECES, strict=True))
    scored = {"model": "llama", "tokens": pieces, "scores": scores, "token_type": kinds}
    byte_level = {"model": "gpt2", "pre": "smollm", "tokens": BYTE_LEVEL, "merges": BYTE_MERGES}
    byte_level["token_type"] = list(map(int, BYTE_KINDS))
    optional = {"bos_token_id": 1, "eos_token_id": 2, "eot_token_id": 260}
    optional |= {"add_bos_token": True, "add_space_prefix": False}
    extras = {f"tokenizer.ggml.{key}": value for key, value in optional.items()}
    extras["tokenizer.chat_template"] = template.CHATML
    words = ["llama", "gpt2", "llama-bpe", "gpt-2", "a b c", "a z"]
    seeds = []
    for name, fields in {"scored.gguf": scored, "bytes.gguf": byte_level}.items():
        settings = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
        path = _write(folder, {name: binary.gguf(settings, {})}) / name
        file = {"settings": settings, "tensors": {}, "extras": extras, "words": words}
        seeds.append(_tokenizer(path, partial(binary.damage_gguf, **file)))
    return seeds


def tokenizer_bin(folder):
    scored = [(piece.replace("▁", " "), score) for piece, score, _ in PIECES]
    path = _write(folder, {"tokenizer.bin": binary.scored_records(scored)}) / "tokenizer.bin"
    return [_tokenizer(path, partial(binary.damage_scored_records, records=scored))]


def sentencepiece(folder):
    path = _write(folder, {"tokenizer.model": binary.sentencepiece(PIECES)}) / "tokenizer.model"
    return [_tokenizer(path, partial(binary.damage_sentencepiece, pieces=PIECES))]


def tokenizer_json(folder):
    scored = load_tokenizer(tokenizer_bin(folder)[0].path)
    merges = [merge.split() for merge in BYTE_MERGES]
    added = Vocabulary(BYTE_LEVEL, [], BYTE_KINDS).added()
    llama3 = PRE_TOKENIZERS["llama-bpe"]
    files = [
        scored.files["tokenizer.json"],
        scored.with_config(TokenizerConfig()).files["tokenizer.json"],
        as_json(byte_level_pipeline(BYTE_LEVEL, added, merges, llama3, 259)),
    ]
    extras = {
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="},
        "pre_tokenizer": {"type": "FixedLength", "length": 1},
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["a", -1.0]]},
    }
    words = ["Sequence", "ByteLevel", "Metaspace", "WordLevel", "NFKC", "B", "unk_token"]
    words += ["dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    damage = partial(damage_json, extras=extras, words=words)
    folders = [_write(folder / str(n), {"tokenizer.json": data}) for n, data in enumerate(files)]
    return [_tokenizer(each / "tokenizer.json", damage) for each in folders]


def _beside_tokenizers(folder, name, contents, extras):
    """A settings file, in a folder of each kind of tokenizer."""
    mains = [tokenizer_json(folder / "json")[0].path, sentencepiece(folder / "model")[0].path]
    damage = partial(damage_json, extras=extras, words=["LlamaTokenizer", "default"])
    folders = [_write(main.parent, {name: as_json(contents)}) for main in mains]
    return [_tokenizer(each / name, damage, each) for each in folders]


def generation_config(folder):
    contents = {"bos_token_id": 1, "eos_token_id": [2, len(PIECES) - 1]}
    return _beside_tokenizers(folder, "generation_config.json", contents, {"eos_token_id": 2})


def tokenizer_config(folder):
    contents = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    contents |= {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    contents["added_tokens_decoder"] = {str(len(PIECES)): {"content": "<|pad|>"}}
    extras = {"add_prefix_space": False}
    extras["chat_template"] = [{"name": "default", "template": template.CHATML}]
    own = _write(folder / "own", byte_files(bytes(range(256)), TokenizerConfig()))
    added = {"[PAD]": len(PIECES)}
    return [
        *_beside_tokenizers(folder, "tokenizer_config.json", contents, extras),
        _beside_tokenizers(folder / "added", "added_tokens.json", added, None)[1],
        _tokenizer(own / "tokenizer_config.json", damage_json, own),
    ]


JINJA = [
    *("{{", "}}", "{%", "%}", "{#", "'", "(", "[", "|", ".", "*", "-", "0", "99999", "none"),
    *("{% endfor %}", "{% endif %}", "{% break %}", "{% raw %}", "{% generation %}", "\0", "\r"),
    *("{% for message in messages %}", "{% include 'a' %}", "{% extends 'a' %}", "messages"),
    *("{{ messages | tojson(indent=2) }}", "{{ strftime_now('%Y') }}", "{{ '\\ud800' }}"),
    *("{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ 1 / 0 }}", "{{ self }}"),
    *("{{ 'x' * 10 ** 10 }}", "{{ range(10 ** 9) }}", "{{ '%c' % 0xF0000 }}", "{{ lipsum(1) }}"),
    *("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ raise_exception('\\ud800') }}"),
]


def chat_template(folder):
    plain = load_tokenizer(tokenizer_bin(folder)[0].path)
    _write(folder, {name: source.encode() for name, source in template.BUILT_IN.items()})
    damage = partial(damage_text, words=JINJA)
    paths = [folder / name for name in template.BUILT_IN]
    return [Seed(path, damage, lambda rng, path=path: uses.template(path, plain)) for path in paths]


def bench_results(folder):
    stored = (TESTS / "bench" / "results_v1.json").read_bytes()
    path = _write(folder, {"results.json": stored}) / "results.json"
    damage = partial(damage_json, words=["ok", "failed", "decode", "prefill", "train", "batch"])
    return [Seed(path, damage, partial(uses.results, path))]


def run_record(folder):
    stored = TESTS / "training" / "run_v1"
    shutil.copytree(stored, folder)

    def use(rng):
        # A resume tidies away what the record does not name.
        if not all((folder / path.relative_to(stored)).exists() for path in stored.glob("*/*")):
            shutil.copytree(stored, folder, dirs_exist_ok=True, ignore=lambda *_: ["run.json"])
        shutil.copyfile(stored / "metrics.jsonl", folder / "metrics.jsonl")
        with contextlib.chdir(folder):
            uses.run(folder)

    return [Seed(folder / "run.json", partial(damage_json, words=["adamw", "line"]), use)]


def records(folder):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "loss": True}]
    rows = [{"messages": turns}, {"instruction": "a", "output": "b", "history": [["c", "d"]]}]
    rows += [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]
    table = b'Title\nprompt,completion,system\n"a\n""b""",c,d\ne,f,\n'
    files = {"a.csv": table, "a.tsv": table.replace(b",", b"\t"), "a.json": as_json(rows)}
    files["a.txt"] = b"\n".join(map(as_json, rows))
    words = ['"', '""', ",", ";", "\t", "\n", "\r", "[", "]", "{", "}", "text", "null", "sep="]
    extras = {"system": "s", "tools": [], "text": "t", "completion": turns, "prompt": turns}
    roles = ["system", "developer", "tool", "function_call"]

    def seed(path):
        def use(rng):
            corpus = Corpus(str(path), DataSettings())
            list(corpus.conversations() if corpus.holds_chats() else corpus.texts())

        if path.suffix == ".json":
            return Seed(path, partial(damage_json, extras=extras, words=roles), use)
        return Seed(path, partial(damage_text, words=words), use)

    return [seed(_write(folder, files) / name) for name in files]


READERS = {
    **{f"llama2c-v{version}": partial(llama2c, version=version) for version in range(3)},
    **{
        reader.__name__.replace("_", "-"): reader
        for reader in (
            *(notorch, safetensors, sharded_index, config, gguf_weights, gguf_tokenizer),
            *(tokenizer_bin, sentencepiece, tokenizer_json, generation_config, tokenizer_config),
            *(chat_template, bench_results, run_record, records, labels),
            *(bert_folder, bert_gguf, sentence_transformers),
        )
    },
}
