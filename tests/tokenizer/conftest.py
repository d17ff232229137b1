import io
import json
import shutil
from pydoc_data.topics import topics

import pytest
import sentencepiece

from support.vocabularies import write_records


@pytest.fixture(scope="session")
def llama2(data):
    return data / "llama2_tokenizer"


@pytest.fixture(scope="session", params=[True, False], ids=["words", "pieces-span-words"])
def trained(request, tmp_path_factory):
    """A folder with a small SentencePiece model, and the same as llama2.c would export it."""
    folder = tmp_path_factory.mktemp("naïve vocabulary")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines() + ["naïve 東京"] * 50),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_by_whitespace=request.param,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    write_records(folder / "tokenizer.bin", exported(oracle))
    return folder


def exported(oracle):
    for token in range(oracle.get_piece_size()):
        piece = oracle.id_to_piece(token).replace("▁", " ")
        yield f"\n{piece}\n" if oracle.is_control(token) else piece, oracle.get_score(token)


@pytest.fixture(scope="session")
def tinyllama(llama2, tmp_path_factory):
    """Llama 2's vocabulary with TinyLlama-Chat-v0.2's added tokens, in every format."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tinyllama")
    shutil.copy(llama2 / "tokenizer.model", folder)
    oracle = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    added = ["[PAD]", "<|im_start|>", "<|im_end|>"]
    oracle.add_tokens(added, special_tokens=True)
    oracle.save_pretrained(folder)
    (folder / "added_tokens.json").write_text(
        json.dumps({p: 32000 + i for i, p in enumerate(added)})
    )

    base = list(exported(sentencepiece.SentencePieceProcessor(str(llama2 / "tokenizer.model"))))
    write_records(folder / "plain.bin", base + [(piece, 0) for piece in added])
    write_records(folder / "newlines.bin", base + [(f"\n{piece}\n", -1e9) for piece in added])

    # As transformers 4 saved Llama tokenizers.
    spec = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    spec |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    (folder / "older.json").write_text(json.dumps(spec))
    return oracle, folder
