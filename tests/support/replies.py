"""Making a model say chosen text in a chat, through its real constraint and parser."""

import json
import re
from dataclasses import replace

import numpy as np
import tokenizers

import harness
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_llama2c
from support.scripted import TINY

END = "<|im_end|>"


def load_chat_model(folder, template, control_tokens=(), stop_tokens=(), other_templates=None):
    """A random model with a byte-level tokenizer, this template and these special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # These tokens straddle the edges of tags, as a real vocabulary's do.
    merges = [(">", "Ċ"), ("{", '"'), ('"', ":"), ('"', "}"), ("<", "/"), (">", "{"), ("Ċ", "Ċ")]
    vocabulary = {piece: at for at, piece in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", END, *stop_tokens, *control_tokens])
    (words := folder / "tokenizer").mkdir()
    tokenizer.save(str(words / "tokenizer.json"))
    config = {"chat_template": template, "bos_token": "<s>", "eos_token": [*stop_tokens, END][0]}
    (words / "tokenizer_config.json").write_text(json.dumps(config))
    ends = list(map(tokenizer.token_to_id, [END, *stop_tokens]))
    (words / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    for name, source in (other_templates or {}).items():
        (words / "additional_chat_templates").mkdir(exist_ok=True)
        (words / "additional_chat_templates" / f"{name}.jinja").write_text(source)
    shape = replace(TINY, n_layers=1, vocab_size=tokenizer.get_vocab_size(), seq_len=8192)
    weights = write_llama2c(folder / "model.bin", seeded_checkpoint(shape))
    return harness.load(weights, tokenizer=words, threads=1)


class RuledOut(Exception):
    """The constraint does not let the model say the text. The argument is what it had said."""


def saying(tokenizer, text):
    """A sampler that makes the model write ``text``, and then stop."""
    ids = tokenizer.encode(text, bos=False) if isinstance(text, str) else text
    script, said = iter([*ids, tokenizer.control_tokens[END]]), []

    def next_token(logits, _):
        if logits[token := next(script)] == -np.inf:
            raise RuledOut(tokenizer.decode(said))
        said.append(token)
        return np.where(np.arange(len(logits)) == token, 0, -np.inf)

    return next_token


def say(model, text, messages=({"role": "user", "content": "Hi"},), **keywords):
    """The finished stream of a reply in which the model writes ``text``, and then stops."""
    stream = model.chat(list(messages), samplers=[saying(model.tokenizer, text)], **keywords)
    list(stream)
    return stream


def calls_of(message):
    """Names and arguments, from a stream or an API's message."""
    calls = message.get("tool_calls", []) if isinstance(message, dict) else message.tool_calls
    return [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls]


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": f"The {name} tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def assistant(*calls, content="", **fields):
    """A message that makes these (name, arguments) calls."""
    made = [
        {"id": f"callid00{at}", "type": "function", "function": {"name": name, "arguments": values}}
        for at, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, **fields} | (
        {"tool_calls": made} if made else {}
    )


def tags_in(template):
    """What a real tokenizer for this template would probably hold as special tokens."""
    found = re.findall(
        r"<\|[^\s<>]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_\w+>|<escape>", template
    )
    return sorted(set(found))
