"""Record transformers' chat prompts and replies: python tests/make_chat_golden.py DATA_FOLDER"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.sources import locate_model
from support.chats import CHATS, QUESTIONS, RECORDED, TEMPLATES, chat, write_llama2_folder


def prompt(tokenizer, messages, template=None):
    return tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False
    )


def greedy_replies(folder, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    turns = []
    for question in QUESTIONS:
        turns.append(question)
        ids = prompt(tokenizer, chat(*turns))
        output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=100)
        *tokens, last = output[0, len(ids) :].tolist()
        assert last == tokenizer.eos_token_id, "the reply should end by itself"
        turns.append(tokenizer.decode(tokens))
        yield {"prompt_tokens": ids, "tokens": tokens, "text": turns[-1]}


def record(data):
    folder = locate_model("smollm2-135m").weights
    smollm2 = AutoTokenizer.from_pretrained(folder)
    yield "smollm2", [prompt(smollm2, messages) for messages in CHATS]
    yield "replies", list(greedy_replies(folder, smollm2))
    with tempfile.TemporaryDirectory() as scratch:
        llama2 = AutoTokenizer.from_pretrained(write_llama2_folder(Path(scratch), data))
    for name, template in TEMPLATES.items():
        yield name, [prompt(llama2, messages, template) for messages in CHATS]


if __name__ == "__main__":
    lines = (f'"{name}": {json.dumps(value)}' for name, value in record(Path(sys.argv[1])))
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
