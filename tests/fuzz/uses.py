"""What a user does with a file once it opens. Each raises HarnessError or sees it work."""

from contextlib import ExitStack, suppress
from functools import cache, partial

import numpy as np

import harness
from harness.bench import tables
from harness.bench import tables as compare
from harness.bench.results import Results
from harness.chat.template import chat_ids
from harness.errors import HarnessError
from harness.formats import tokenizer_export
from harness.sources import locate_model
from harness.sources.model_files import ModelFiles
from harness.tokenizer import saving
from harness.tokenizer.loading import load_tokenizer
from harness.training.mpi import ProcessGroup, Rank
from harness.training.setup import RunBuilder

TEXTS = ["", "a", " ab  abc\n東京 🦙 12<s>", "<|im_start|>ab<|im_end|> a"]
MESSAGES = [{"role": "system", "content": "ab"}, {"role": "user", "content": " a <|im_end|>"}]


def model(path):
    with harness.load(path, "c_ref", threads=1) as loaded:
        assert loaded.logits([0]).shape == (1, loaded.config.vocab_size)
        assert np.isfinite(ModelFiles(path).checkpoint.rope_tables()).all()


def encoder(path):
    with harness.load(path, "c_ref", threads=1) as loaded:
        use = partial(loaded.rerank, "ab") if loaded.task == "rerank" else loaded.embed
        assert len(use(TEXTS, truncate=True)) == len(TEXTS)


def tokenizer(path, rng):
    loaded = load_tokenizer(path)
    size = loaded.vocab_size
    ids = [token for text in TEXTS for token in loaded.encode(text, bos=True)]
    named = [*loaded.special_tokens.values(), loaded.eos_id or 0]
    assert all(type(token) is int and 0 <= token < size for token in [*ids, *named])
    loaded.decode([*ids, *named, *loaded.stop_ids, *range(min(size, 320))]).encode()
    # These cost the most, so a case gets only one of them, or none.
    with suppress(HarnessError):
        match rng.randrange(12):
            case 0 | 1:
                assert all(0 <= token < size for token in chat_ids(loaded, MESSAGES))
            case 2 if size < 2000:
                tokenizer_export.gguf_metadata(loaded, size)
            case 3 if size < 2000:
                tokenizer_export.llama2c_file(loaded, size)
            case 4:
                assert loaded.files and saving.as_json(saving.special_ids(loaded))


def template(path, plain):
    ids = chat_ids(plain, MESSAGES, str(path))
    assert ids and all(0 <= token < plain.vocab_size for token in ids)


def results(path, rng):
    loaded = Results.load(path)
    tables.render(loaded, rng.choice(["table", "markdown", "csv", "json"]))
    compare.comparison(loaded, loaded)


@cache
def alone():
    return ProcessGroup([Rank.here(1)])


def run(folder):
    """As ``harness run`` finds its model, and as ``harness train --resume`` begins."""
    locate_model(folder)
    with ExitStack() as stack:
        RunBuilder(stack, alone(), lambda done, total: None).resume({}, folder)
