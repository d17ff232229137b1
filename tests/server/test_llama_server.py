"""Published chat templates, with llama-server as the oracle for what a reply means.

`.ci/install-llama-cpp` puts the server and llama.cpp's copies of the templates in the environment.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from support.call_templates import CALLS, FORMATS, TOOLS
from support.chats import chat
from support.llama_server import llama_server
from support.replies import calls_of, load_chat_model, say, tags_in

pytestmark = pytest.mark.lengthy

TEMPLATES = Path(sys.prefix, "share", "llama.cpp", "templates")
HERMES, XML = FORMATS["hermes"].spelt, FORMATS["xml"].spelt
THOUGHT = "<think>\nLet me see.\n</think>\n\n"
GEMMA_4 = (
    FORMATS["gemma"]
    .spelt.replace("<escape>", '<|"|>')
    .replace("<start_function_call>", "<|tool_call>")
    .replace("<end_function_call>", "<tool_call|>")
)
NO_IDS = FORMATS["name, id, arguments"].spelt.replace("[CALL_ID]callid000", "")
NO_IDS = NO_IDS.replace("[CALL_ID]callid001", "")
# For each template: its calls as it writes them, and then other replies.
REPLIES = {
    "Qwen-Qwen2.5-7B-Instruct": [HERMES, f"On it.\n{HERMES}", "Use <tool> tags."],
    "Qwen-Qwen3-0.6B": [HERMES, THOUGHT + HERMES, THOUGHT + "Yes."],
    "Qwen3-Coder": [XML, f"On it.\n\n{XML}"],
    "Qwen3.5-4B": ["Hm.\n</think>\n\n" + XML, "Hm.\n</think>\n\nYes."],
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": [HERMES],
    "ibm-granite-granite-4.0": [HERMES, "Yes."],
    "meta-llama-Llama-3.1-8B-Instruct": [FORMATS["bare json"].spelt, "It is 2."],
    "meta-llama-Llama-3.2-3B-Instruct": [FORMATS["bare json"].spelt],
    "mistralai-Mistral-Nemo-Instruct-2407": [FORMATS["list with ids"].spelt],
    "mistralai-Ministral-3-14B-Reasoning-2512": [NO_IDS, f"[THINK]Hm.[/THINK]{NO_IDS}"],
    "google-gemma-4-31B-it": [GEMMA_4, "Yes."],
}
# llama-server 9222 rules out the calls that these write, so they get the round trip alone.
ROUND_TRIPS = {name: replies[0] for name, replies in REPLIES.items()} | {
    "Mistral-Small-3.2-24B-Instruct-2506": FORMATS["name, id, arguments"].spelt,
    "LFM2.5-8B-A1B": "<|tool_call_start|>[note(tags=['a, b', 'ü'], text='12', urgent=True, "
    'where={"unit": "km", "x": 1.5}), note_all()]<|tool_call_end|>',
    "ibm-granite-granite-3.3-2B-Instruct": FORMATS["described, not written"].spelt,
    "HuggingFaceTB-SmolLM3-3B": HERMES,
    "google-gemma-2-2b-it": HERMES,
}
STOP_TOKENS = ("<|eot_id|>", "<|end_of_text|>", "<turn|>", "<end_of_turn>")
# llama-server takes JSON keys only in the schema's order, so the schema lists them as CALLS does.
ORDERED = json.loads(json.dumps(TOOLS, sort_keys=True))
ORDERED[0]["function"]["parameters"]["required"] = list(CALLS[0][1])
for schema in ORDERED[0]["function"]["parameters"]["properties"].values():
    schema["description"] = "Some templates need this."


def write_parrot(path, replies):
    """A GGUF with each reply as one token, which EOS follows. A logit bias picks the reply."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    first, dim = len(pieces), 32
    pieces += [reply.replace(" ", "▁") for reply in replies]
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"context_length": 8192, "embedding_length": dim, "block_count": 1}.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_feed_forward_length(dim)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([0.0] * len(pieces))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(replies)])
    embedding, classifier = np.zeros((2, len(pieces), dim), np.float32)
    embedding[first:, 0], classifier[2, 0] = 1, 20
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", classifier)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(dim, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((dim, dim), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def template_path(name):
    if not (path := TEMPLATES / f"{name}.jinja").exists():
        pytest.skip("llama.cpp's templates are not installed")
    return path


def our_model(name, folder):
    source = template_path(name).read_text()
    stops = [token for token in STOP_TOKENS if token in source]
    return load_chat_model(folder, source, tags_in(source), stops)


@pytest.mark.parametrize("name", REPLIES)
def test_replies_mean_what_they_do_in_llama_server(name, tmp_path):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not installed")
    replies = [it.replace("\nTrue", "\ntrue") for it in REPLIES[name]]  # it takes only JSON's
    first = write_parrot(tmp_path / "parrot.gguf", replies)
    with (
        our_model(name, tmp_path) as model,
        llama_server(tmp_path / "parrot.gguf", template_path(name)) as server,
    ):
        for token, text in enumerate(replies, first):
            asked = {"messages": chat("Hi"), "tools": ORDERED, "temperature": 0, "max_tokens": 4}
            asked |= {"logit_bias": [[token, 20]], "parallel_tool_calls": True}
            response = server.ask("/v1/chat/completions", asked)
            assert response.status == 200, response.body
            theirs = response.body["choices"][0]["message"]
            ours = say(model, text, tools=ORDERED)
            assert calls_of(ours) == calls_of(theirs), theirs
            assert ours.text == theirs["content"].strip()
            assert ours.reasoning == theirs.get("reasoning_content", "").strip()


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_parsed_calls_render_as_they_were_written_and_take_their_results(name, tmp_path):
    with our_model(name, tmp_path) as model:
        made = say(model, ROUND_TRIPS[name], tools=ORDERED).tool_calls
        assert calls_of({"tool_calls": made}) == CALLS[: 1 if name.startswith("meta-llama") else 2]
        results = [{"role": "tool", "tool_call_id": it["id"], "content": "Done"} for it in made]
        messages = [*chat("Hi"), {"role": "assistant", "content": "", "tool_calls": made}, *results]
        prompt = model.tokenizer.decode(model.chat(messages, tools=ORDERED).prompt_tokens)
        assert ROUND_TRIPS[name].rpartition("</think>")[2].strip() in prompt and "Done" in prompt
