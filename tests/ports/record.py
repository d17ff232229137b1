"""Record transformers' greedy tokens for the maths cases: PYTHONPATH=tests python THIS_FILE

For each case it takes the first seed whose text is printable, varied and far from any tie.
"""

import itertools
import json

import torch

from harness.ports import maths
from support.oracle import transformers_model

MARGIN = 0.005  # between the two largest logits; float32 rounding moves them by about 1e-5


def greedy(model, start, length):
    """The next tokens, or None if one is unprintable or nearly tied."""
    tokens = []
    while len(tokens) < length:
        with torch.no_grad():
            output = model(torch.tensor([start + tokens]))
        (best, second), (token, _) = (part.tolist() for part in output.logits[0, -1].topk(2))
        if best - second < MARGIN or token < maths.FIRST_LABEL:
            return None
        tokens.append(token)
    return tokens


def texts(case, seed):
    model = transformers_model(case.checkpoint(seed))
    return [greedy(model, start, case.length) for start in case.starts]


def is_telling(case, text):
    """A text that is stuck in a short loop would survive small faults."""
    if case.name == "odd_vocabulary":
        return case.config.vocab_size - 1 in text
    return len(set(text[-48:])) >= min(20, case.length - 2)


def record(case):
    for seed in itertools.count():
        found = texts(case, seed)
        if all(text and is_telling(case, text) for text in found):
            return {"seed": seed, "tokens": found}


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [f'  "{case.name}": {json.dumps(record(case))}' for case in maths.CASES]
    maths.RECORDED.write_text('{"version": 1, "cases": {\n' + ",\n".join(lines) + "\n}}\n")
