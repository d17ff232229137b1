"""Weights that C reads from their file itself, while the calling thread does other work."""

import os
import signal
import threading

import numpy as np
import pytest

import harness
from harness import plugins
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import Options
from harness.errors import CheckpointError
from harness.files import gguf_header
from harness.formats.gguf import BLOCK_TYPES, GGML_TYPES, Q8_0, block_tensor
from harness.formats.seeded import seeded_checkpoint
from harness.formats.transforms import cast, with_adjacent_pairs
from harness.formats.weights_file import WeightsFile

pytestmark = pytest.mark.needs_c

FLOATS = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2"}
BLOCKS = {kind.name: kind for kind in [*BLOCK_TYPES.values(), Q8_0]}
# Heads of 24 rows straddle panels, and the vocabulary ends inside one.
CONFIG = Config(256, 256, 1, 32, 4, vocab_size=75, seq_len=8, head_dim=24)


def stored_rows(kind, tensor):
    if kind in FLOATS:
        return cast(tensor, kind).stored()
    block, random = BLOCKS[kind], np.random.default_rng(tensor.shape)
    shape = tensor.shape[0] * tensor.shape[1] // block.weights, block.size
    blocks = random.integers(0, 256, shape, np.uint8)
    scales = blocks.view("<f2")[:, block.scales]
    scales[:] = random.uniform(-1e-3, 1e-3, scales.shape)
    return blocks.reshape(tensor.shape[0], -1)


def in_file(path, kind, damage=lambda rows: None):
    """Return a model whose matrices lie in a file, at odd offsets, and the same one in memory."""
    plain = seeded_checkpoint(CONFIG).tensors
    stored = {name: stored_rows(kind, it) for name, it in plain.items() if len(it.shape) == 2}
    damage(stored["embedding"])
    path.write_bytes(b"?" + b"".join(rows.tobytes() for rows in stored.values()))
    file, offset, models = WeightsFile(path), 1, (dict(plain), dict(plain))
    for name, rows in stored.items():
        readers = file.rows(offset, rows.shape, rows.dtype.str), lambda a, b, rows=rows: rows[a:b]
        for tensors, read in zip(models, readers, strict=True):
            if kind in FLOATS:
                tensors[name] = Tensor(name, plain[name].shape, kind, read)
            else:
                tensors[name] = block_tensor(name, plain[name].shape, GGML_TYPES[kind], read)
            if name.endswith(("wq", "wk")):
                tensors[name] = with_adjacent_pairs(tensors[name], CONFIG.head_dim)
        offset += rows.nbytes
    return [Checkpoint(CONFIG, tensors) for tensors in models]


def logits(checkpoint, backend=None):
    chosen = plugins.installed().backend_for(checkpoint, backend)
    with chosen.load(checkpoint, Options(threads=2)) as engine:
        return engine.forward([(engine.new_cache(), [3, 74, 20], "all")])


@pytest.fixture(autouse=True)
def loading(monkeypatch):
    from harness_backends.native import loading

    monkeypatch.setattr(loading, "CHUNK_BYTES", 10_000)  # Each matrix has several chunks.
    return loading


@pytest.mark.parametrize("kind", [*FLOATS, *BLOCKS])
def test_c_reads_the_weights_that_python_does(tmp_path, monkeypatch, loading, kind):
    from_file, from_memory = in_file(tmp_path / "m", kind)
    expected = logits(from_memory)
    assert np.isfinite(expected).all()
    monkeypatch.delattr(loading.Placement, "pack_rows")
    np.testing.assert_array_equal(logits(from_file), expected)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("float32", "quant_int8"), ("bfloat16", "quant_int8"), ("Q8_0", "c_ref"), ("Q4_0", "c_ref")],
)
def test_weights_that_a_backend_converts_are_not_taken_as_stored(tmp_path, kind, backend):
    from_file, from_memory = in_file(tmp_path / "m", kind)
    np.testing.assert_array_equal(logits(from_file, backend), logits(from_memory, backend))


@pytest.mark.parametrize("kind", [*FLOATS, *BLOCKS])
def test_infinity_in_the_last_weight_or_scale_is_an_error(tmp_path, kind):
    def damage(rows):
        if kind in FLOATS:
            rows[-1, -1] = 0xFF80 if kind == "bfloat16" else -np.inf
        else:
            block = rows[-1, -BLOCKS[kind].size :]
            block.view("<f2")[BLOCKS[kind].scales][-1] = -np.inf

    with pytest.raises(CheckpointError, match="embedding holds NaN or infinity"):
        logits(in_file(tmp_path / "m", kind, damage)[0])


def test_a_file_that_shrinks_before_c_reads_it_is_an_error(tmp_path):
    from_file, _ = in_file(path := tmp_path / "m", "Q4_0")
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(CheckpointError, match="shrank"):
        logits(from_file)


def test_a_file_that_is_written_after_it_is_opened_is_an_error(tmp_path):
    from_file, _ = in_file(path := tmp_path / "m", "Q4_0")
    with path.open("r+b") as file:
        file.write(bytes(100))
    os.utime(path, (0, 0))  # The clock may not have ticked since the file was made.
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        logits(from_file)


def test_ctrl_c_cancels_the_chunks_that_have_not_begun(tmp_path, monkeypatch, loading):
    interrupted, threads, run = threading.Event(), [], loading._FileLoader.run

    def run_late(thread):
        threads.append(thread)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(10)
        run(thread)

    monkeypatch.setattr(loading._FileLoader, "run", run_late)
    with pytest.raises(KeyboardInterrupt):
        logits(in_file(tmp_path / "m", "Q4_0")[0])
    interrupted.set()
    threads[0].join()
    load = threads[0]._load
    assert {chunk.packed for chunk in load.chunks[0 : load.n_chunks]} == {False}


def test_the_tokenizer_is_built_while_the_weights_load_from_one_reading_of_the_header(
    tmp_path, monkeypatch, loading
):
    from harness.tokenizer import gguf

    harness.convert("demo", tmp_path / "m.gguf")
    built, parsers, run = threading.Event(), [], loading._FileLoader.run
    build, parser = gguf.tokenizer_from_metadata, gguf_header._Parser
    monkeypatch.setattr(gguf, "tokenizer_from_metadata", lambda *it: built.set() or build(*it))
    monkeypatch.setattr(gguf_header, "_Parser", lambda *it: parsers.append(it) or parser(*it))
    waits = []
    monkeypatch.setattr(
        loading._FileLoader, "run", lambda it: waits.append(built.wait(10)) or run(it)
    )
    with harness.load(tmp_path / "m.gguf") as model:
        assert model.tokenizer.encode("Once")
    assert (waits, len(parsers)) == ([True], 1)
