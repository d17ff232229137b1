import numpy as np
import pytest

from harness.bench.contracts import Subject, Unsupported, Workload
from harness.bench.output_check import OutputCheck
from harness.bench.peers import parse_peer
from harness.checkpoint import Config
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_hf

CHECKPOINT = seeded_checkpoint(Config(128, 256, 2, 4, 2, 300, 64, tied=False))
FLOATS, INT8 = parse_peer("openvino")


@pytest.fixture
def subject(tmp_path):
    (folder := tmp_path / "model").mkdir()
    return Subject(read_checkpoint(write_hf(folder, CHECKPOINT, "bfloat16")), tmp_path)


def test_bf16_weights_are_given_as_the_same_values_in_float16(subject):
    FLOATS.prepare(subject)
    written = read_checkpoint(subject.scratch / "float32-openvino.gguf")
    assert written.classifier.dtype == "float16"
    for name, tensor in subject.checkpoint.tensors.items():
        np.testing.assert_allclose(written.tensors[name].float32(), tensor.float32(), 0, 2**-25)


def test_float32_weights_are_skipped_and_not_narrowed(tmp_path):
    with pytest.raises(Unsupported, match="no float32"):
        FLOATS.prepare(Subject(CHECKPOINT, tmp_path))


def test_prompt_lookup_is_tried_only_on_whole_replies():
    assert "prompt lookup" in FLOATS.settings_for(["generate"])
    assert not any("lookup" in setting for setting in INT8.settings_for(["decode", "prefill"]))


@pytest.mark.lengthy
@pytest.mark.parametrize(("peer", "setting"), [(FLOATS, "SDPA"), (INT8, "paged attention")])
def test_it_gives_the_references_tokens_and_counts_its_decoding(subject, peer, setting):
    if reason := peer.unavailable():
        pytest.skip(reason)
    session, check = peer.start(subject, 1, setting, []), OutputCheck(subject.checkpoint)
    tokens = session.greedy(15)
    assert (len(tokens), check.error(tokens, peer.arithmetic(subject.checkpoint))) == (15, None)
    assert session.run(Workload("decode", 9, depth=5)).tokens == 9
