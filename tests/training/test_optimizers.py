import json

import numpy as np
import pytest

from harness import plugins
from harness.checkpoint import Config
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness.training import chuck as noise
from harness.training.chuck import Chuck
from harness.training.optimizers import AdamW, learning_rate
from harness.training.setup import initial_checkpoint
from support.oracle import transformers_model


def loose_tensors(backend, sizes):
    """A real trainer, whose buffers are relabelled as vectors of these sizes."""
    trainer = backend.trainer(seeded_checkpoint(Config(8, 8, 1, 2, 2, 8, 4)), Options())
    trainer.spans = {k: slice(16 * k, 16 * k + 16) for k in range(len(sizes))}
    trainer._shapes = {k: (size,) for k, size in enumerate(sizes)}
    trainer.parameters[:] = 0
    for k, weights in trainer.named(trainer.parameters).items():
        weights[:] = ((5 * np.arange(sizes[k]) + 3 * k) % 11 - 5) / 8
    return trainer


def follow(scenario, backend, both_flags=True):
    """Yield the optimizer at each of the scenario's snapshots."""
    t = np.arange(scenario["steps"] + 1)[:, None]

    def curve(knots):
        return np.interp(t, *np.transpose(knots))

    gradients = []
    for k, size in enumerate(scenario["sizes"]):
        j = np.arange(size)
        sign = 1 - 2 * ((j + k + t // 50) % 2)
        gradients.append(curve(scenario["amp"][k]) * sign * (1 + (7 * t + 5 * j + 3 * k) % 4 / 8))
    rates, losses = (np.float32(curve(scenario[name])).ravel().tolist() for name in ("lr", "loss"))

    trainer = loose_tensors(backend, scenario["sizes"])
    chuck = Chuck(trainer, scenario["clip"] or 0, both_flags, both_flags)
    views, step = trainer.named(trainer.gradients), 0
    for snapshot in scenario["snapshots"]:
        while step < snapshot["step"]:
            step += 1
            for k, view in views.items():
                view += gradients[k][step]
            chuck.step(rates[step], losses[step])
        chuck.restore(chuck.state())
        yield chuck, snapshot


@pytest.fixture(scope="module")
def scenarios(data):
    trace = json.loads((data / "notorch" / "chuck_trace.json").read_bytes())
    return {scenario["name"]: scenario for scenario in trace["scenarios"]}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("no_noise", "pure_python"),
        ("no_noise", "numba"),
        *[
            pytest.param(name, "c_ref", marks=pytest.mark.needs_c)
            for name in ("no_noise", "full", "macro_floor")
        ],
    ],
)
@pytest.mark.lengthy
def test_chuck_follows_the_trace_of_the_original(scenarios, name, backend):
    for chuck, expected in follow(scenarios[name], plugins.installed().backend(backend)):
        state, trainer = chuck.state(), chuck.trainer
        for key in ("step", "flat_count", "macro_strikes", "rng"):
            assert state["shared"][key] == expected[key], (key, expected["step"])
        for key in ("loss_ema", "gain", "macro_ema", "macro_best", "macro_scale"):
            assert state["shared"][key] == pytest.approx(expected[key], abs=5e-4)
        assert state["shared"]["noise"] == pytest.approx(expected["noise"], rel=5e-4, abs=1e-30)
        for k, tensor in enumerate(expected["tensors"]):
            for key in ("quiet_count", "frozen", "updates", "gain"):
                assert state["tensors"][k][key] == pytest.approx(tensor[key], abs=5e-4)
            for key, buffer, tolerance in [
                ("theta", trainer.parameters, 2e-5),
                ("m", trainer.first_moments, 5e-4),
                ("v", trainer.second_moments, 5e-4),
            ]:
                np.testing.assert_allclose(trainer.named(buffer)[k], tensor[key], 0, tolerance)


@pytest.mark.needs_c
def test_chuck_neither_freezes_nor_adds_noise_unless_asked(scenarios):
    *_, (chuck, original) = follow(scenarios["full"], plugins.installed().backend("c_ref"), False)
    assert any(tensor["frozen"] for tensor in original["tensors"])
    assert not any(tensor["frozen"] for tensor in chuck.state()["tensors"].values())
    assert chuck.state()["shared"]["rng"] == noise.FIRST_STATE != original["rng"]


@pytest.mark.parametrize("size", [1, 3, 8, 1000])
def test_noise_made_by_doubling_equals_the_generator_run_in_a_loop(size):
    states = [noise.FIRST_STATE]
    for _ in range(size):
        x = states[-1]
        x ^= x << 13 & 0xFFFFFFFF
        x ^= x >> 17
        states.append(x ^ x << 5 & 0xFFFFFFFF)
    assert states[1] == 723471715
    weights = np.zeros(size, np.float32)
    assert (
        noise.add_noise(weights, 1e-40, states[0])
        == noise.add_noise(weights, 1, states[0])
        == states[-1]
    )
    np.testing.assert_allclose(weights, 1 - np.array(states[1:]) / 2**31, atol=2e-7)


@pytest.mark.needs_c
def test_fifty_adamw_steps_follow_pytorch():
    torch = pytest.importorskip("torch")
    checkpoint = initial_checkpoint(Config(48, 100, 2, 6, 2, 30, 20, tied=False), seed=1)
    trainer = plugins.installed().backend("c_ref").trainer(checkpoint, Options())
    ours, model = AdamW(trainer, clip=1.0, weight_decay=0.1), transformers_model(checkpoint)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((1, 0), (2, 0.1))
    ]
    theirs, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(50):
        text = (np.arange(21) * np.array([[1], [7], [11]]) + step) % 30
        rate = learning_rate(step, 50, 5e-3, None)
        loss = trainer.backward(text[:, :-1], text[:, 1:])
        ours.step(rate, loss)

        logits = model(torch.tensor(text[:, :-1])).logits.transpose(1, 2)
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(text[:, 1:]))
        theirs.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in theirs.param_groups:
            group["lr"] = rate
        theirs.step()
        losses.append((loss, expected.item()))
    np.testing.assert_allclose(*np.transpose(losses), rtol=0, atol=1e-3)
    assert losses[-1][0] < losses[0][0] / 2


def test_the_schedule_warms_up_from_zero_and_ends_at_a_tenth():
    rates = [learning_rate(step, 1000, 2.0, None) for step in (0, 50, 100, 550, 1000)]
    assert rates == pytest.approx([0, 1, 2, 1.1, 0.2])
