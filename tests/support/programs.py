"""Greedy replies from other programs, to text or to messages. None unless a stop ends it."""

import pytest

LONGEST = 40


def transformers_reply(folder, asked):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if isinstance(asked, str):
        inputs = tokenizer(asked, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            asked, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=LONGEST)
    new = output[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True) if len(new) < LONGEST else None


def llama_cpp_reply(file, asked):
    model = pytest.importorskip("llama_cpp").Llama(str(file), n_ctx=128, n_threads=1, verbose=False)
    ask = model.create_completion if isinstance(asked, str) else model.create_chat_completion
    [choice] = ask(asked, temperature=0, max_tokens=LONGEST)["choices"]
    text = choice["text"] if isinstance(asked, str) else choice["message"]["content"]
    return text if choice["finish_reason"] == "stop" else None
