"""Special tokens and Hugging Face folders behave as in transformers."""

import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from harness.system.terminal import expand_escapes
from harness.tokenizer.loading import load_tokenizer

CHATML = r"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"  # as typed in a shell
# No runs of spaces: transformers' conversion of a .model merges them unlike SentencePiece itself.
PROMPTS = [
    "",
    "naïve 東京 🦙\tand more",
    expand_escapes(CHATML),
    "Hi <|im_end|> there<|im_end|><|im_end|> you<|im_start|>",
    "<|im_end| <|other|> {{ 1 + 1 }} <0x0A>",
]


@pytest.mark.parametrize(
    "name", ["plain.bin", "newlines.bin", "tokenizer.model", "tokenizer.json", "older.json"]
)
def test_tinyllama_special_tokens_follow_transformers_in_every_format(tinyllama, name):
    oracle, folder = tinyllama
    tokenizer = load_tokenizer(folder / name, 32003)
    for prompt in PROMPTS:
        assert tokenizer.encode(prompt) == oracle.encode(prompt)
        assert tokenizer.decode(tokenizer.encode(prompt)) == prompt
    assert tokenizer.stop_ids == ({1, 2, 32002} if name.endswith(".bin") else {2, 32002})

    as_text = oracle.encode("<s>a</s><unk>", split_special_tokens=True)
    assert tokenizer.encode("<s>a</s><unk>") == as_text
    as_text = oracle.encode("a<|im_end|>", split_special_tokens=True)
    assert [1, *tokenizer.encode_parts(["a<|im_end|>"])] == as_text
    space = " " * name.endswith(".bin")  # llama2.c starts a new text after BOS
    template = oracle.encode(f"<s>{space}a</s>{space}\nb", add_special_tokens=False)
    assert tokenizer.encode_parts([1, "a", 2, "\nb"]) == template


@pytest.fixture(scope="module")
def smollm2():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    files = ["tokenizer.json", "*config.json"]
    try:
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    # This class follows the file. AutoTokenizer drops its rule for digits, so "  1" differs.
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return oracle, load_tokenizer(Path(folder), 49152)


def test_smollm2_ids_equal_transformers(smollm2):
    oracle, tokenizer = smollm2
    assert (tokenizer.adds_bos, tokenizer.bos_id, tokenizer.stop_ids) == (False, 1, {2})
    fragments = [*PROMPTS, " ", "\n\n", "  1234", "<s>", "<repo_name>", "<|endoftext|>"]

    @given(st.lists(st.sampled_from(fragments) | st.text(), max_size=5).map("".join))
    def check(text):
        assert tokenizer.encode(text) == oracle.encode(text)

    check()


def test_smollm2_text_equals_transformers(smollm2):
    oracle, tokenizer = smollm2
    assert tokenizer.decode(range(49152)) == oracle.decode(list(range(49152)))

    @given(st.lists(st.integers(0, 400) | st.integers(0, 49151)))
    def check(ids):
        assert tokenizer.decode(ids) == oracle.decode(ids)

    check()


@pytest.fixture
def folder(tmp_path):
    """A byte-level tokenizer with Llama 3's habits, that also truncates and pads."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    library = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = tokenizers.decoders.ByteLevel()
    library.add_special_tokens(["<|begin|>", "<|end|>", "<|turn|>"])
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 256)]
    )
    library.enable_truncation(4)
    library.enable_padding(length=64)
    library.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_truncation_and_padding_in_the_file_leave_a_prompt_alone(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode(" naïve prompt")
    assert len(ids) == 1 + len(" naïve prompt".encode())
    assert tokenizer.decode(ids) == " naïve prompt"


def test_a_prompt_that_holds_bos_gets_one_bos(folder):
    assert load_tokenizer(folder).encode("<|begin|><|turn|>") == [256, 258]


def test_the_folder_gives_the_bos_rule_and_every_end_token(folder):
    settings = {"add_bos_token": False, "eos_token": {"content": "<|end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": [258, 7]}')
    tokenizer = load_tokenizer(folder)
    assert tokenizer.stop_ids == {7, 257, 258}
    assert (tokenizer.encode(""), tokenizer.encode("", bos=True)) == ([], [256])


def test_tokenizer_json_wins_over_tokenizer_model(folder):
    (folder / "tokenizer.model").write_bytes(b"never read")
    assert load_tokenizer(folder).vocab_size == 259


def test_a_padded_embedding_fits_and_its_spare_ids_decode_to_nothing(folder):
    assert load_tokenizer(folder, 320).decode([259, 319]) == ""
