import dataclasses

import numpy as np
import pytest

from harness import plugins
from harness.conformance.golden_models import GOLDEN_ENCODERS
from harness.conformance.suite import run_case
from harness.contracts import Options
from harness.encoder import EncoderInput
from harness.errors import BackendError, UsageError
from harness_backends.pure_python import PurePython, bert, llama

MODEL = GOLDEN_ENCODERS["encoder_odd_sizes"]


def opened(name, threads=1):
    config = dataclasses.replace(MODEL.config, seq_len=200)
    checkpoint = dataclasses.replace(MODEL, config=config).checkpoint()
    return plugins.open_encoder(
        plugins.installed().backend(name), checkpoint, Options(threads=threads)
    )


@pytest.mark.needs_c
@pytest.mark.parametrize("name", ["c_ref", "quant_int8"])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_no_bit_depends_on_the_threads_or_the_batch(name, threads):
    rng = np.random.default_rng(threads)
    lengths = [200, *rng.integers(1, 40, 60), 199, 1]  # The long ones leave micro-batches empty.
    texts = [EncoderInput(rng.integers(64, size=n), rng.integers(2, size=n)) for n in lengths]
    with opened(name) as single, opened(name, threads) as encoder:
        alone = [single.encode([text]) for text in texts]
        for part in slice(None), slice(1, 30), slice(0, 3):
            assert np.array_equal(encoder.encode(texts[part]), np.concatenate(alone[part]))
            firsts = [rows[0] for rows in alone[part]]
            assert np.array_equal(encoder.encode(texts[part], first_only=True), firsts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EncoderInput([]), "from 1 to 200 tokens"),
        (EncoderInput([0] * 201), "from 1 to 200 tokens"),
        (EncoderInput([64]), "Token 64 is not"),
        (EncoderInput([-1]), "Token -1 is not"),
        (EncoderInput([1], [2]), "Token type 2 is not"),
        (EncoderInput([1, 2], [0]), "one token type for each"),
    ],
)
def test_a_text_is_checked_before_the_backend_sees_it(text, message):
    with opened("pure_python") as encoder, pytest.raises(UsageError, match=message):
        encoder.encode([EncoderInput([1]), text])


def test_a_backend_without_the_feature_is_refused_with_one_that_has_it():
    with pytest.raises(BackendError, match=r"cannot run a model with encoder.*pure_python"):
        opened("numba")


@pytest.mark.parametrize(
    ("name", "mistake"), [("gelu_erf", llama.gelu_tanh), ("attend", lambda q, k, v, _: v[0])]
)
def test_the_first_encoder_case_catches_a_mistake(monkeypatch, name, mistake):
    monkeypatch.setattr(bert, name, mistake)
    assert "first wrong at token" in run_case(PurePython(), "encoder").failure


def test_only_the_case_of_token_types_fails_if_they_are_ignored(monkeypatch):
    right = bert.Bert.encode_text
    monkeypatch.setattr(
        bert.Bert, "encode_text", lambda self, ids, _: right(self, ids, [0] * len(ids))
    )
    assert run_case(PurePython(), "encoder").failure is None
    assert "first wrong" in run_case(PurePython(), "encoder_types").failure
