"""A folder's ids are those of transformers, and a GGUF file's those of llama.cpp."""

import json
import random
import re
from pathlib import Path

import pytest
import sentencepiece

from harness.chat.template import chat_ids
from harness.sources.model_files import ModelFiles
from harness.tokenizer.base import BYTE_TO_UNICODE
from harness.tokenizer.gguf import PRE_TOKENIZERS
from support.commands import harness
from support.tokenizer_sources import (
    ADDED,
    SIZE,
    byte_gguf,
    decoder,
    folder,
    scored_gguf,
    sentencepiece_model,
    write_json,
)

transformers = pytest.importorskip("transformers")
llama_cpp = pytest.importorskip("llama_cpp")

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n[INST]{{ m.content }}"
    "{{ eos_token }}a<|im_end|>{% endfor %}"
)
MERGES = ["' s", "1 2", "3 4", "12 3", "Ċ Ċ", "Ġ Ġ", "ĊĊ Ġ", "Ġ 12", "! ĊĊ", "Ġ o"]
WORDS = ["the", " of the", "a\nb", "naïve", "12", "."]
ROWS = SIZE + len(ADDED)


def as_json(path):
    """The same tokenizer as transformers saves it."""
    transformers.AutoTokenizer.from_pretrained(path).save_pretrained(path)
    (path / "tokenizer.model").unlink()
    return path


def json_with_tokens_in(path, name, contents):
    config = json.loads((as_json(folder(path, ROWS)) / "tokenizer_config.json").read_text())
    config |= {"chat_template": TEMPLATE, "additional_special_tokens": list(ADDED)[:3]}
    write_json(path / "tokenizer_config.json", config)
    write_json(path / name, config | contents if name == "tokenizer_config.json" else contents)
    return path


SOURCES = {
    "model": lambda it: folder(it, ROWS, chat_template=TEMPLATE, **decoder()),
    "legacy model": lambda it: folder(it, ROWS, chat_template=TEMPLATE, legacy=True, **decoder()),
    "json": lambda it: as_json(SOURCES["model"](it)),
    "json and config": lambda it: json_with_tokens_in(it, "tokenizer_config.json", decoder()),
    "json and added_tokens": lambda it: json_with_tokens_in(
        it, "added_tokens.json", {piece: SIZE + n for n, piece in enumerate(ADDED)}
    ),
    "scored gguf": lambda it: scored_gguf(it.with_suffix(".gguf"), chat_template=TEMPLATE),
    "unspaced gguf": lambda it: scored_gguf(
        it.with_suffix(".gguf"), chat_template=TEMPLATE, add_space_prefix=False
    ),
    "byte gguf": lambda it: byte_gguf(
        it.with_suffix(".gguf"), MERGES, ADDED, pre="llama-bpe", chat_template=TEMPLATE
    ),
}


def texts(pieces, count=25):
    draw = random.Random(1)
    return ["the" + "".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(count)]


RAW = texts([*WORDS, *ADDED, *ADDED])
CHATS = [[{"role": "user", "content": text}] for text in texts([*WORDS, "<think>"], 6)]


def llama_cpp_vocabulary(path):
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def theirs(path):
    if path.is_dir():
        oracle = transformers.AutoTokenizer.from_pretrained(path)
        chats = [oracle.apply_chat_template(chat, return_dict=False) for chat in CHATS]
        return [oracle.encode(text) for text in RAW] + chats
    oracle = llama_cpp_vocabulary(path)
    eos = oracle._model.token_get_text(oracle.token_eos())
    chats = [f"<|im_start|>user\n[INST]{chat[0]['content']}{eos}a<|im_end|>" for chat in CHATS]
    return [oracle.tokenize(text.encode(), add_bos=True, special=True) for text in RAW + chats]


def ours(path):
    tokenizer = ModelFiles(path).tokenizer
    return [tokenizer.encode(text) for text in RAW] + [chat_ids(tokenizer, chat) for chat in CHATS]


def without_prefix_spaces(ids):
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    text = "".join(model.id_to_piece(it) if 2 < it < SIZE else f"[{it}]" for it in ids)
    return re.sub("]▁+", "]", text)


@pytest.mark.parametrize("source", SOURCES)
def test_ids_are_the_other_programs_before_and_after_each_conversion(tmp_path, source):
    path = SOURCES[source](tmp_path / "source")
    assert (before := ours(path)) == theirs(path)
    for name in ("hf", "m.gguf"):
        warnings = harness("convert", path, tmp_path / name).stderr
        assert (after := ours(tmp_path / name)) == theirs(tmp_path / name)
        if name == "hf" or path.is_file():
            assert (after, warnings) == (before, "")
            continue
        # llama.cpp puts a space after every added token. Nothing else may change, and the
        # warning must give a true example.
        assert list(map(without_prefix_spaces, after)) == list(map(without_prefix_spaces, before))
        text, *quoted = re.search(r"'(.*)' is (.*) in the source, and (.*) in", warnings).groups()
        actual = [ModelFiles(it).tokenizer.encode(text) for it in (path, tmp_path / name)]
        assert list(map(json.loads, quoted)) == actual and actual[0] != actual[1]


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, name):
    """Every pair of these bytes merges unless it is split."""
    alphabet = [*"aZs1 \n'!/`$_", "\t", "é", "東", "，"]
    spelt = sorted({BYTE_TO_UNICODE[byte] for byte in "".join(alphabet).encode()})
    path = byte_gguf(tmp_path / "m.gguf", [f"{a} {b}" for a in spelt for b in spelt], pre=name)
    tokenizer, oracle, draw = (
        ModelFiles(path).tokenizer,
        llama_cpp_vocabulary(path),
        random.Random(2),
    )
    for _ in range(150):
        text = "".join(draw.choices([*alphabet, "1234", "'s", "  "], k=draw.randint(1, 8)))
        assert tokenizer.encode(text) == oracle.tokenize(text.encode()), text


@pytest.mark.parametrize(
    ("added", "settings"),
    [({"<end_of_turn>": True, "<EOT>": True}, {}), (ADDED, {"eos_token_id": SIZE + 1})],
)
def test_stop_tokens_are_llama_cpps_and_bos(tmp_path, added, settings):
    path = scored_gguf(tmp_path / "m.gguf", added, **settings)
    assert ModelFiles(path).tokenizer.stop_ids == {1} | llama_cpp_stops(path)


def llama_cpp_stops(path):
    oracle = llama_cpp_vocabulary(path)
    is_end = llama_cpp.llama_vocab_is_eog
    return {token for token in range(oracle.n_vocab()) if is_end(oracle._model.vocab, token)}


def test_llama_cpp_stops_at_bos_if_the_model_did(tmp_path):
    harness("convert", "demo", tmp_path / "m.gguf")
    assert llama_cpp_stops(tmp_path / "m.gguf") == {1, 2}


def test_special_tokens_are_written_as_control_tokens(tmp_path):
    for number, source in enumerate(["json", "scored gguf"]):
        harness(
            "convert", SOURCES[source](tmp_path / "source"), path := tmp_path / f"{number}.gguf"
        )
        oracle = llama_cpp_vocabulary(path)
        assert oracle.detokenize([SIZE, SIZE + 1, SIZE + 2, SIZE + 3]) == b"<think>"
        assert SIZE not in oracle.tokenize(b"<|im_start|>", special=False)


def test_transformers_prompts_a_saved_tokenizer_as_we_do(tmp_path):
    template = "{{ bos_token }} a{% for m in messages %}{{ m.content + eos_token }}b{% endfor %}"
    run = next((Path(__file__).parents[1] / "training/run_v1").glob("checkpoints/*"))
    for number, source in enumerate(["demo", run]):
        harness("convert", source, path := tmp_path / str(number))
        (path / "chat_template.jinja").write_text(template)
        oracle, tokenizer = (
            transformers.AutoTokenizer.from_pretrained(path),
            ModelFiles(path).tokenizer,
        )
        assert chat_ids(tokenizer, CHATS[0]) == oracle.apply_chat_template(
            CHATS[0], return_dict=False
        )
        assert tokenizer.encode(" a") == oracle.encode(" a")
