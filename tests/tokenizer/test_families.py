"""The tokenizers of Gemma 4, Qwen3.5, LFM2 and Granite 4, on small vocabularies of their kinds."""

import json
import random
import shutil
import subprocess

import pytest
import tokenizers

from harness.chat.template import chat_ids
from harness.formats.gguf_writer import write_gguf
from harness.formats.tokenizer_export import gguf_differences, gguf_metadata
from harness.tokenizer.base import BYTE_PIECES, BYTE_TO_UNICODE
from harness.tokenizer.loading import load_tokenizer
from harness.tokenizer.saving import save_tokenizer
from support.chats import chat
from support.tokenizer_sources import byte_gguf, tiny, write_json

transformers = pytest.importorskip("transformers")

ALPHABET = [*"aZs1 \n'!<>/", "é", "क", "\N{DEVANAGARI VOWEL SIGN I}"]
PARTS = [*ALPHABET, "1234", "'s", "'S", "  ", "\n\n", "\t", "東"]
TEXT = "".join(random.Random(3).choices(PARTS, k=1500))
GEMMA4_TAGS = ["<|turn>", "<turn|>", "<|tool_call>", "<|tool_response>", '<|"|>', "<|channel>"]
# Every pair of these bytes merges unless it is split.
_BYTES = sorted({BYTE_TO_UNICODE[byte] for byte in "".join(ALPHABET).encode()})
PAIRS = random.Random(4).sample([(a, b) for a in _BYTES for b in _BYTES], len(_BYTES) ** 2)
BYTE_VOCAB = [*BYTE_TO_UNICODE.values(), *map("".join, PAIRS), "<s>", "</s>"]


def llama_cpp_ids(path, text):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama.cpp's llama-tokenize is the oracle")
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


def numbered(pieces):
    return {piece: token for token, piece in enumerate(pieces)}


def gemma4(folder):
    letters = [it.replace(" ", "▁") for it in ALPHABET]
    merges = [(a, b) for a in letters for b in letters if (a == "\n") == (b == "\n")]
    random.Random(5).shuffle(merges)
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *GEMMA4_TAGS, "<s>", "</s>"]
    pieces += [*BYTE_PIECES, *letters, *map("".join, merges)]
    oracle = transformers.GemmaTokenizer(
        numbered(pieces), merges, extra_special_tokens=GEMMA4_TAGS, add_bos_token=True
    )
    oracle.chat_template = "{{ bos_token }}<|turn>{{ messages[0].content }}<turn|>"
    oracle.save_pretrained(folder)


def qwen35(folder):
    transformers.Qwen3_5Tokenizer(numbered(BYTE_VOCAB), PAIRS).save_pretrained(folder)


def split_by(pattern):
    def save(folder):
        steps = tokenizers.pre_tokenizers
        library = tokenizers.Tokenizer(tokenizers.models.BPE(numbered(BYTE_VOCAB), PAIRS))
        split = steps.Split(tokenizers.Regex(pattern), "isolated")
        library.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(False, use_regex=False)])
        library.decoder = tokenizers.decoders.ByteLevel()
        oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=library, eos_token="<|end|>")
        oracle.save_pretrained(folder)

    return save


_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
FAMILIES = {
    "gemma4": gemma4,
    "qwen35": qwen35,
    "granite4": split_by(rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_WORDS}|\s*[\r\n]+|\s+(?!\S)|\s+"),
    "lfm2.5": split_by(rf"'(?i:[sdmt]|ll|ve|re)|{_WORDS}|\s*[\r\n]|\s+(?!\S)|\s"),
}


def as_gguf(folder):
    tokenizer = load_tokenizer(folder)
    metadata = gguf_metadata(tokenizer, tokenizer.vocab_size)
    write_gguf(path := folder / "m.gguf", tiny(tokenizer.vocab_size), vocabulary=metadata)
    return path, metadata


@pytest.mark.lengthy
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_same_in_transformers_here_and_in_llama_cpp(tmp_path, family):
    FAMILIES[family](tmp_path)
    text = TEXT.replace("</s>", "") + " ".join(GEMMA4_TAGS)  # llama.cpp makes Qwen's </s> special.
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    path, _ = as_gguf(tmp_path)
    for tokenizer in map(load_tokenizer, (tmp_path, path)):
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == text
    (back := tmp_path / "back").mkdir()
    save_tokenizer(back, load_tokenizer(path))
    assert transformers.AutoTokenizer.from_pretrained(back).encode(text) == expected
    assert llama_cpp_ids(path, text) == expected


@pytest.mark.lengthy
def test_lfm2s_pre_tokenizer_splits_as_in_llama_cpp(tmp_path):
    path = byte_gguf(tmp_path / "m.gguf", list(map(" ".join, PAIRS)), pre="lfm2")
    assert load_tokenizer(path).encode(TEXT) == llama_cpp_ids(path, TEXT)


def test_gemma_4_stops_and_keeps_its_tags_special_in_both_kinds_of_file(tmp_path):
    gemma4(tmp_path)
    path, metadata = as_gguf(tmp_path)
    types = dict(
        zip(*(metadata[f"tokenizer.ggml.{it}"] for it in ("tokens", "token_type")), strict=True)
    )
    assert metadata["tokenizer.ggml.model"] == "gemma4"
    assert [types[it] for it in GEMMA4_TAGS] == [3, 3, 4, 4, 4, 4]  # as llama.cpp's converter has
    for source, more in ((tmp_path, set()), (path, {"<|tool_response>"})):
        tokenizer = load_tokenizer(source)
        assert set(map(tokenizer.piece, tokenizer.stop_ids)) == {"<eos>", "<turn|>", *more}
        pieces = map(tokenizer.piece, chat_ids(tokenizer, chat("".join(GEMMA4_TAGS))))
        assert [it for it in pieces if it in GEMMA4_TAGS] == ["<|turn>", "<turn|>"]


@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
def test_htmls_s_tags_are_text(tmp_path, family):
    FAMILIES[family](tmp_path)
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(oracle.convert_tokens_to_ids(["<s>", "a", "</s>"])) == "<s>a</s>"
    assert tokenizer.bos_id == oracle.bos_token_id


def test_losing_qwens_normaliser_gets_a_warning(tmp_path):
    qwen35(tmp_path)
    [warning] = gguf_differences(load_tokenizer(tmp_path), as_gguf(tmp_path)[1])
    assert warning.startswith(r"'e\u0301' is ")


def test_a_multimodal_folder_stops_at_its_text_models_eos(tmp_path):
    qwen35(tmp_path)
    before = load_tokenizer(tmp_path).stop_ids
    write_json(tmp_path / "config.json", {"text_config": {"eos_token_id": 7}})
    assert load_tokenizer(tmp_path).stop_ids - before == {7}
