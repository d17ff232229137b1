import dataclasses

import numpy as np
import pytest

import harness
from harness import plugins
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from support.backends import INT8, select_backend


@pytest.fixture(params=INT8)
def backend(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


def relative_error(logits, expected):
    return np.linalg.norm(logits - expected.reshape(logits.shape)) / np.linalg.norm(expected)


def all_logits(backend, checkpoint, tokens):
    with backend.load(checkpoint, Options()) as engine:
        return engine.forward([(engine.new_cache(), tokens, "all")])


def as_int8(name, values, scales):
    group = values.shape[1] // scales.shape[1]
    return Tensor(
        name, values.shape, "int8", lambda a, b: values[a:b], group, lambda a, b: scales[a:b]
    )


@pytest.mark.parametrize(("version", "key"), [(0, "logits"), (2, "logits_v2")])
def test_the_toy_model_whose_groups_straddle_rows(backend, data, version, key):
    expected = np.load(data / "toy" / "toy_expected.npz")
    with harness.load(data / "toy" / f"toy_v{version}.bin", backend.name) as model:
        assert relative_error(model.logits(expected["tokens"].ravel()), expected[key]) < 0.08


@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
@pytest.mark.parametrize("group", [4, 32, 96])
def test_stored_values_are_kept_and_extreme_products_do_not_saturate(backend, group, scale_type):
    """With empty layers and inputs of +-1, quantising loses nothing: logits are a plain product."""
    config = Config(96, 96, 1, 2, 2, vocab_size=40, seq_len=8, tied=False, norm_eps=1e-12)
    random = np.random.default_rng(0)
    arrays = {n: np.full(s, len(s) == 1, np.float32) for n, s in config.tensor_shapes().items()}
    arrays["embedding"] = signs = random.choice(np.float32([-1, 1]), (40, 96))
    signs[0], signs[1] = 1, -1
    values = random.integers(-128, 128, (40, 96), np.int8)
    values[0], values[1] = 127, -128
    scales = random.uniform(0.01, 0.02, (40, 96 // group)).astype(scale_type)
    tensors = {name: Tensor.from_array(name, array) for name, array in arrays.items()}
    tensors["classifier"] = as_int8("classifier", values, scales)

    expected = signs[:7] @ (values * scales.astype(np.float64).repeat(group, axis=1)).T
    logits = all_logits(backend, Checkpoint(config, tensors), range(7))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


def test_groups_of_zeros_and_groups_too_small_for_the_kernels(backend):
    config = Config(36, 1376, 1, 2, 2, vocab_size=50, seq_len=8)
    tensors = dict(seeded_checkpoint(config).tensors)
    up, down = (tensors[f"layers.0.{name}"].float32() for name in ("up", "down"))
    up[:64] = down[:, 64:128] = 0  # so groups of the hidden activations are zero too
    tensors["layers.0.down"] = Tensor.from_array("down", down)
    scales = np.full((1376, 6), 0.003, np.float32)
    tensors["layers.0.up"] = as_int8("up", np.round(up / 0.003).astype(np.int8), scales)
    checkpoint = Checkpoint(config, tensors)
    expected = all_logits(plugins.installed().backend("pure_python"), checkpoint, range(8))
    assert relative_error(all_logits(backend, checkpoint, range(8)), expected) < 0.08


def test_a_large_tensor_is_quantised_a_block_at_a_time(backend):
    checkpoint = seeded_checkpoint(Config(64, 64, 1, 2, 2, vocab_size=50_000, seq_len=8))
    embedding, sizes = checkpoint.tensors["embedding"], []

    def read_rows(start, stop):
        sizes.append(stop - start)
        return embedding.read_rows(start, stop)

    watched = {"embedding": dataclasses.replace(embedding, read_rows=read_rows)}
    backend.load(Checkpoint(checkpoint.config, checkpoint.tensors | watched), Options()).close()
    assert (sum(sizes), max(sizes) < 5000) == (50_000, True)
