"""Published weights of Llama's relatives. Each needs 6 GB of disk, and 13 GB for transformers."""

import gc

import pytest

import harness
from harness.chat.template import ChatTemplate
from harness.sources import load_catalogue, locate_model
from support.chats import chat

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
ASKED = chat("Hi", "Hello.", "Name the capital of Peru, and 2 rivers.\n\n1.", system="Be brief.")


@pytest.mark.needs_c
@pytest.mark.parametrize(
    ("name", "variable"), [("smollm3-3b", "enable_thinking"), ("granite-3.3-2b", "thinking")]
)
def test_prompts_and_greedy_replies_are_those_of_transformers(name, variable):
    transformers, folder = pytest.importorskip("transformers"), locate_model(name).weights
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def prompt(messages, **keywords):
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", **keywords
        )

    with harness.load(name, "c_ref") as model:
        assert model.config == load_catalogue().find(name).config
        for tools, thinks in [(None, True), (None, False), (TOOLS, False)]:
            ours = ChatTemplate(model.tokenizer, None, {variable: thinks}).ids(
                chat("Hi"), tools=tools
            )
            assert (
                ours
                == prompt(chat("Hi"), tools=tools, **{variable: thinks})["input_ids"][0].tolist()
            )
        reply = model.chat(ASKED, variables={variable: False}, temperature=0, max_tokens=24)
        print("".join(reply))
    gc.collect()
    inputs = prompt(ASKED, **{variable: False})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    [ids] = theirs.generate(**inputs, do_sample=False, max_new_tokens=24, use_cache=True).tolist()
    stop = [tokenizer.eos_token_id] * (reply.finish_reason == "stop")
    assert reply.prompt_tokens + reply.tokens + stop == ids


@pytest.mark.needs_c
@pytest.mark.parametrize("name", ["granite-4.0-350m", "granite-3.1-1b-a400m-instruct"])
def test_granite_4_and_granite_moe_reply_as_in_transformers(name):
    transformers = pytest.importorskip("transformers")
    folder = locate_model(f"ibm-granite/{name}").weights
    asked = chat("Hi", "Hello.", "Explain why the sky is blue.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with harness.load(folder, "c_ref") as model:
        reply = model.chat(asked, temperature=0, max_tokens=40)
        print("".join(reply))
    gc.collect()
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    [ids] = theirs.generate(**inputs, do_sample=False, max_new_tokens=40, use_cache=True).tolist()
    stop = [tokenizer.eos_token_id] * (reply.finish_reason == "stop")
    assert reply.prompt_tokens + reply.tokens + stop == ids
