import numpy as np
import pytest

from harness.bench.contracts import Subject, Workload
from harness.bench.embedding import reference_encoding
from harness.bench.peers import parse_peer
from harness.bench.results import Results
from harness.formats import read_checkpoint
from support.commands import harness
from support.encoders import TEXTS, write_bert


@pytest.mark.lengthy
def test_onnx_runtime_and_the_reference_match_sentence_transformers(tmp_path):
    oracle = pytest.importorskip("sentence_transformers")
    peer = parse_peer("onnxruntime")[0]
    if reason := peer.unavailable():
        pytest.skip(reason)
    folder = write_bert(tmp_path / "bert")
    model, checkpoint = oracle.SentenceTransformer(str(folder)), read_checkpoint(folder)
    subject = Subject(checkpoint, tmp_path, path=folder, tokenizer_path=folder)
    session = peer.start(subject, 1, "batches of 4", [Workload("embed", 64, task="sentences")])
    np.testing.assert_allclose(session.embed(TEXTS), model.encode(TEXTS), atol=1e-5)

    rows = model.encode(TEXTS[0], output_value="token_embeddings")
    tokens = model.tokenizer(TEXTS[0])["input_ids"]
    np.testing.assert_allclose(reference_encoding(checkpoint, tokens), rows, atol=1e-5)


@pytest.mark.lengthy
@pytest.mark.needs_c
def test_each_kind_of_text_gets_a_checked_cell(tmp_path):
    folder, saved = write_bert(tmp_path / "bert"), tmp_path / "results.json"
    options = "--workload", "embed", "--backend", "c_ref", "--length", "200", "--repeats", "3"
    result = harness("bench", folder, *options, "-j", "1", "--json", saved)
    assert result.exit_code == 0, result.output
    cells = Results.load(saved).cells
    assert [cell.task for cell in cells] == ["sentences", "paragraphs"]
    assert all(cell.samples and cell.checked for cell in cells)
