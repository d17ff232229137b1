import gc
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from harness.checkpoint import Config
from harness.errors import CheckpointError
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import llama2c_header, write_llama2c

CONFIG = Config(32, 44, 2, 8, 2, 50, 16, tied=False)
MODEL = seeded_checkpoint(CONFIG)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "mes modèles").mkdir()
    return write_llama2c(tmp_path / "mes modèles" / "été 1.bin", MODEL)


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        read_checkpoint(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def header(version, group_size=0):
    fields = struct.pack("<Ii7iBi", 0x616B3432, version, 32, 44, 2, 8, 2, 50, 16, 0, group_size)
    return fields.ljust(256, b"\0")


def test_a_name_with_spaces_and_accents_is_read(path):
    checkpoint = read_checkpoint(path)
    assert checkpoint.config == CONFIG
    for name, tensor in MODEL.tensors.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].float32(), tensor.float32())


def test_the_exporters_three_versions_hold_the_same_model(data):
    v0, v1, v2 = (read_checkpoint(data / "toy" / f"toy_v{version}.bin") for version in range(3))
    assert v0.config == v1.config == v2.config
    assert (v0.config.n_heads, v0.config.n_kv_heads, v0.config.tied) == (8, 2, False)
    group = struct.unpack_from("<i", (data / "toy" / "toy_v2.bin").read_bytes(), 37)[0]
    assert v0.config.hidden_dim % group, "the groups must straddle rows"
    for name, tensor in v0.tensors.items():
        exact = tensor.float32()
        np.testing.assert_array_equal(v1.tensors[name].float32(), exact)
        if exact.ndim == 2:  # the exporter's rule
            groups = exact.reshape(-1, group)
            scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
            exact = (np.round(groups / scales) * scales).reshape(exact.shape)
        np.testing.assert_array_equal(v2.tensors[name].float32(), exact)


def test_any_rows_of_straddling_groups_can_be_read_alone(data):
    down = read_checkpoint(data / "toy" / "toy_v2.bin").layer(1, "down")
    assert (down.dtype, down.group_size) == ("int8", 4)
    for start in range(down.shape[0] - 2):
        rows = down.float32(start, start + 3)
        np.testing.assert_array_equal(rows, down.float32()[start : start + 3])


def test_int8_groups_of_zeros_are_zeros(path):
    norms = 5 * 32
    path.write_bytes(header(2, 4) + bytes(4 * norms + 2 * (CONFIG.n_parameters - norms)))
    assert not read_checkpoint(path).layer(0, "down").float32().any()


@pytest.mark.parametrize("fraction, extra", [(0.5, 0), (1, -4), (1, 4)])
def test_a_wrong_size_is_refused_with_both_sizes(path, fraction, extra):
    expected = path.stat().st_size
    actual = int(expected * fraction) + extra
    os.truncate(path, actual)
    message = refusal(path)
    assert f"is {actual:,} bytes" in message and f"needs {expected:,}" in message
    assert ("too long" if extra > 0 else "cut short") in message


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is 0 bytes, but its header alone needs 28. The file is empty"),
        (header(1)[:100], "is 100 bytes, but its header alone needs 256"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 60816028\n", "LFS pointer of 57 bytes"),
        (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
        (header(99), "version 99"),
        (header(2, 0), "group size (0)"),
        (header(2, 5), "group size (5)"),
        (struct.pack("<7i", 32, 44, 2, 0, 2, 50, 16), "n_heads is 0"),
        (struct.pack("<7i", -32, 44, 2, 8, 2, 50, 16), "dim is -32"),
        (struct.pack("<7i", *[2**31 - 1] * 7), "dim is 2147483647"),
        (struct.pack("<7i", 2**16, 2**18, 1024, 512, 512, 2**21, 16), "cut short"),
        (b"GGUF\x03" + bytes(99), "GGUF"),
        (b"PK\x03\x04" + bytes(99), "pickled"),
        (pickle.dumps({"weights": [1.0] * 9}, protocol=2), "pickled"),
        (pickle.dumps({"weights": [1.0] * 9}, protocol=5), "pickled"),
        (struct.pack("<Q", 64) + b'{"a": 1}'.ljust(64), "holds safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_refused_by_name(path, content, cause):
    path.write_bytes(content)
    assert cause in refusal(path)


@pytest.mark.parametrize("name", ["ckpt.pt", "consolidated.00.pth", "pytorch_model.bin"])
def test_pickles_are_refused_by_file_name(path, name):
    assert "safetensors" in refusal(path.rename(path.with_name(name)))


def test_a_dim_of_640_is_not_mistaken_for_a_pickle(path):
    write_llama2c(path, seeded_checkpoint(Config(640, 4, 1, 10, 1, 4, 4)))
    assert read_checkpoint(path).config.dim == 640


def test_a_missing_file_and_a_pipe_are_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.bin")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


def test_a_tensor_beyond_4_gib_is_read(path):
    # tl-chat.bin's shape and published size, as a sparse file.
    config, size = Config(2048, 5632, 22, 32, 4, 32003, 2048, tied=False), 4_400_767_004
    last_row = np.arange(2048, dtype=np.float32)
    with path.open("wb") as file:
        file.write(llama2c_header(config))
        file.seek(size - last_row.nbytes)
        file.write(last_row)
    np.testing.assert_array_equal(read_checkpoint(path).classifier.float32(32002)[0], last_row)


def test_a_nan_among_the_weights_is_an_error(path):
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", np.nan))
    with pytest.raises(CheckpointError, match="classifier holds NaN"):
        read_checkpoint(path).classifier.float32()


def test_a_file_that_shrinks_while_open_is_an_error(path):
    checkpoint = read_checkpoint(path)
    os.truncate(path, 100)
    with pytest.raises(CheckpointError, match="shrank"):
        checkpoint.classifier.float32()


def test_the_file_closes_with_its_last_tensor(path):
    def descriptors():
        gc.collect()
        return len(list(Path("/dev/fd").iterdir()))

    before = descriptors()
    tensor = read_checkpoint(path).classifier
    assert descriptors() == before + 1
    del tensor
    assert descriptors() == before
