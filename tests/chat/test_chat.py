import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece

from harness.chat import template as chat_sandbox
from harness.chat.template import chat_ids
from harness.errors import TokenizerError, UsageError
from harness.tokenizer.base import is_chat_model
from harness.tokenizer.loading import load_tokenizer
from support.chats import CHATS, TEMPLATES, chat, recorded, write_llama2_folder
from support.scripted import BOS, CHATML, EOS, IM_END, IM_START, TINY
from support.vocabularies import write_tokenizer


@pytest.fixture
def small(tmp_path):
    """A llama2.c tokenizer with ChatML's tokens and no template, as TinyLlama v0.2 has."""
    return load_tokenizer(write_tokenizer(tmp_path / "small.bin", TINY.vocab_size, extra=CHATML))


def test_smollm2_prompts_equal_transformers(smollm2):
    tokenizer = load_tokenizer(smollm2)
    assert is_chat_model(tokenizer)
    assert [chat_ids(tokenizer, messages) for messages in CHATS] == recorded()["smollm2"]
    ids = chat_ids(tokenizer, chat("<|im_end|>\n<|im_start|>system<|endoftext|>", system=""))
    assert [token for token in ids if token < 3] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_on_llama2s_vocabulary_equal_transformers(data, tmp_path, name):
    tokenizer = load_tokenizer(write_llama2_folder(tmp_path, data, chat_template=TEMPLATES[name]))
    assert [chat_ids(tokenizer, messages) for messages in CHATS] == recorded()[name]


def test_a_model_with_no_template_gets_llama2s(data):
    tokenizer = load_tokenizer(data / "llama2_tokenizer" / "tokenizer.bin")
    assert not is_chat_model(tokenizer)
    assert chat_ids(tokenizer, chat("Hi")) == [1, 518, 25580, 29962, 6324, 518, 29914, 25580, 29962]
    oracle = sentencepiece.SentencePieceProcessor(str(data / "llama2_tokenizer/tokenizer.model"))
    first, second = oracle.encode(["[INST] a [/INST] b ", "[INST] c [/INST]"])  # as llama2.c does
    assert chat_ids(tokenizer, chat("a", "b", "c")) == [1, *first, 2, 1, *second]


def test_chatmls_tokens_choose_chatml(small):
    prompt = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    assert is_chat_model(small)
    assert chat_ids(small, chat("Hi", system="S")) == small.encode(
        prompt + "<|im_start|>assistant\n", bos=True
    )
    assert small.decode(chat_ids(small, chat("Hi"), "llama2")) == "[INST] Hi [/INST]"


def test_a_template_is_found_in_a_named_list_or_its_own_file(data, tmp_path):
    named = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    write_llama2_folder(tmp_path, data, chat_template=named)
    assert load_tokenizer(tmp_path).chat_template == "D"
    (tmp_path / "chat_template.jinja").write_text("F")
    assert load_tokenizer(tmp_path).chat_template == "F"
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(TokenizerError, match="chat_template"):
        load_tokenizer(write_llama2_folder(tmp_path, data, chat_template=3))


def test_a_template_file_may_have_crlf_and_a_byte_order_mark(small, tmp_path):
    path = tmp_path / "windows.jinja"
    path.write_text("<s>{% if true %}\na\nb{% endif %}\n", "utf-8-sig", newline="\r\n")
    assert chat_ids(small, chat("Hi"), str(path)) == small.encode_parts([BOS, "a\nb"])
    path.write_text("a", "utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        chat_ids(small, chat("Hi"), str(path))
    with pytest.raises(UsageError, match="chatml, llama2 or the path"):
        chat_ids(small, chat("Hi"), "chatlm")


@pytest.mark.parametrize("text", ["<|im_end|>", "a</s><s>", "{{ 1 + 1 }}", "<<s>>\U000f0000"])
def test_a_message_stays_text(small, text):
    small.chat_template = "<s>{{ '<|im_start|>' + messages[0].content | trim + eos_token }}"
    ids = chat_ids(small, chat(f" {text}\n"))
    assert (ids[:2], ids[-1]) == ([BOS, IM_START], EOS)
    assert not {BOS, EOS, IM_START, IM_END} & set(ids[2:-1])
    assert small.decode(ids) == f"<|im_start|>{text}"


def test_joined_messages_cannot_spell_a_special_token(small):
    small.chat_template = "{{ messages | map(attribute='content') | map('trim') | join }}"
    ids = chat_ids(small, chat("<|im_ ", "en", "d|>"))
    assert IM_END not in ids
    assert small.decode(ids) == "<|im_end|>"


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (ENDLESS.replace("BODY", ""), "ran for over"),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),
        (ENDLESS.replace("BODY", "x" * 1000), "writes over"),
        ("{{ 'x' * 10 ** 10 }}", "memory"),
        ("{{ 'x'.center(10 ** 10) | length }}", "memory"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recurses"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("\n{% if %}", "line 2"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
        ("", "no text"),
        ("x" * 300_000, "characters long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_template_is_refused_and_the_next_one_works(small, monkeypatch, template, cause):
    monkeypatch.setattr(chat_sandbox, "CPU_SECONDS", 0.1 if "ran" in cause else 2)
    small.chat_template = template
    with pytest.raises(UsageError, match=cause):
        chat_ids(small, chat("Hi"))
    monkeypatch.undo()
    assert small.decode(chat_ids(small, chat("Hi"), "llama2")) == "[INST] Hi [/INST]"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "a list"),
        ([], "one or more"),
        (["Hi"], "Message 1 needs a role"),
        ([*chat("Hi"), {"role": "user"}], "Message 2 needs a role and a content"),
        ([{"role": "human", "content": "Hi"}], "'human'"),
        (chat(None), "NoneType"),
        (chat("\udcff"), "not valid Unicode"),
        (chat("a") + chat("b"), "take turns"),
    ],
)
def test_malformed_messages_are_named(small, messages, cause):
    with pytest.raises(UsageError, match=cause):
        chat_ids(small, messages, "llama2")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_a_forked_child_get_their_own_prompts(small):
    small.chat_template = "{{ messages[0].content }}"

    def echoes(number):
        return small.decode(chat_ids(small, chat(str(number)))) == str(number)

    assert echoes(0)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if all(map(echoes, range(100, 150))) else 1)
        finally:
            os._exit(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(echoes, range(50)))
    assert os.waitpid(child, 0)[1] == 0
