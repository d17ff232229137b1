import subprocess
import sys

import numpy as np
import pytest

from harness import plugins
from harness.bench.contracts import Subject, Workload, prompt_tokens
from harness.bench.peers import parse_peer
from harness.checkpoint import Config
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness.rope import LinearScaling

CONFIG = Config(128, 160, 2, 8, 2, 300, 64, rope_base=500.0, rope_scaling=LinearScaling(2.0))
CHECKPOINT = seeded_checkpoint(CONFIG)
WORKLOADS = [Workload("decode", 6), Workload("prefill", 9, 4), Workload("batch", 5, 7, 3)]


def our_logits(tokens):
    with plugins.installed().backend("c_ref").load(CHECKPOINT, Options(threads=1)) as engine:
        return engine.forward([(engine.new_cache(), tokens, "all")])


def last_logits(workload, sequence):
    """What a sequence's final pass must give, if the workload is really done."""
    if workload.kind == "prefill":
        return our_logits(prompt_tokens(CONFIG, workload.depth + workload.length))[-1]
    tokens = prompt_tokens(CONFIG, workload.depth)
    tokens.append(prompt_tokens(CONFIG, workload.depth + 1, sequence)[-1])
    for _ in range(workload.length - 1):
        tokens.append(int(our_logits(tokens)[-1].argmax()))
    return our_logits(tokens)[-1]


def start(name, folder, setting=None):
    peer = parse_peer(name)[0]
    if reason := peer.unavailable():
        pytest.skip(reason)
    subject = Subject(CHECKPOINT, folder)
    peer.prepare(subject)
    return peer.start(subject, 1, setting or peer.settings()[0], WORKLOADS)


@pytest.mark.needs_c
@pytest.mark.parametrize(
    ("name", "tolerance"), [("llama.cpp", 0.02), ("llama.cpp-int8", 0.15), ("transformers", 1e-4)]
)
def test_a_library_gives_our_logits(tmp_path, name, tolerance):
    tokens = prompt_tokens(CONFIG, 12)
    theirs = start(name, tmp_path).logits(tokens)
    np.testing.assert_allclose(theirs, our_logits(tokens), atol=tolerance)


@pytest.mark.needs_c
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.kind)
def test_llama_cpp_does_the_whole_workload_each_time(tmp_path, workload):
    session = start("llama.cpp", tmp_path, "plain attention, f32 cache")
    expected = [last_logits(workload, sequence) for sequence in range(workload.batch)]
    for _ in range(2):
        session.ready(workload)
        session.run(workload)
        theirs = session._contexts[workload.depth, workload.batch].logits(workload.batch)
        np.testing.assert_allclose(theirs, expected, atol=1e-4)


@pytest.mark.needs_c
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.kind)
def test_transformers_does_the_whole_workload_each_time(tmp_path, workload):
    session, passes = start("transformers", tmp_path), []
    session._model.lm_head.register_forward_hook(lambda *call: passes.append(call[-1]))
    expected = [last_logits(workload, sequence) for sequence in range(workload.batch)]
    for _ in range(2):
        session.ready(workload)
        session.run(workload)
        np.testing.assert_allclose(passes[-1][:, -1].numpy(), expected, atol=1e-4)


def test_listing_the_peers_imports_none_of_them():
    code = (
        "import sys, harness.plugins as plugins;"
        "assert [peer.unavailable() for peer in plugins.installed().peers()];"
        "assert not {'torch', 'transformers', 'llama_cpp', 'gguf', 'openvino'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
