"""The cost model of speculative decoding, on made-up timings."""

import random

import pytest

from harness.engine.speculative.costs import (
    Draft,
    PassCost,
    seconds_per_token,
    worth_verifying,
)


def draft(rate):
    return Draft(7, rate, record=lambda accepted: None)


def timed(plain, per_draft, batch_size=1, noise=0.0, passes=600):
    """The cost that is learnt from passes with 0 to 8 drafts. One in ten is slowed by ``noise``."""
    cost, rng = PassCost(batch_size), random.Random(0)
    for _ in range(passes):
        drafts = rng.choice([0, 0, 1, 2, 4, 8])
        slowdown = 1 + noise * (rng.random() < 0.1)
        cost.record(batch_size + drafts, (plain + per_draft * drafts) * slowdown)
    return cost


@pytest.mark.parametrize(
    ("batch_size", "plain", "per_draft"),
    [(1, 0.01, 0.0004), (1, 0.01, 0.003), (1, 2.0, 0.2), (4, 0.02, 0.001), (8, 0.04, 0.005)],
)
@pytest.mark.parametrize("noise", [0, 20])
def test_the_costs_of_a_pass_are_learnt(batch_size, plain, per_draft, noise):
    cost = timed(plain, per_draft, batch_size, noise)
    assert cost.plain == pytest.approx(plain, rel=0.2)
    assert cost.per_draft == pytest.approx(per_draft, rel=0.35)


def test_plain_passes_undo_a_spell_in_which_drafts_were_slow():
    cost = timed(0.01, 0.02)
    likely = [draft(0.5)]
    assert not worth_verifying(likely, cost, cost.plain)
    for _ in range(300):
        cost.record(1, 0.01)
    assert worth_verifying(likely, cost, cost.plain) == likely


@pytest.mark.parametrize(("row_seconds", "count"), [(0.05, 4), (0.2, 2), (0.3, 1), (0.6, 0)])
def test_a_draft_is_verified_while_its_chance_outweighs_its_row(row_seconds, count):
    drafts = [draft(0.5)] * 9  # They are reached with 1/2, 1/4, 1/8...
    assert len(worth_verifying(drafts, timed(1.0, row_seconds), 1.0)) == count


@pytest.mark.parametrize(
    ("relative", "count"),
    [
        ([1, 1.3, 1.3, 1.3, 1.3, 1.3, 1.3, 2, 2], 6),  # Past the first draft, six rows are free.
        ([1, 1.02, 1.04, 1.06, 1.6, 1.62, 1.64, 1.66, 2.2], 3),  # Tiles have four rows.
    ],
)
def test_a_cost_that_is_not_linear_is_learnt_while_the_machine_changes_speed(relative, count):
    cost, rng, plain = PassCost(), random.Random(0), 0.01
    for number in range(900):
        plain = plain if number % 100 else rng.choice([0.005, 0.01, 0.02])
        drafts = rng.randrange(len(relative))
        cost.record(1 + drafts, plain * relative[drafts] * rng.lognormvariate(0, 0.03))
    learnt = [cost.seconds_with(n) / plain for n in range(len(relative))]
    assert learnt == pytest.approx(relative, rel=0.07)
    assert len(worth_verifying([draft(0.25)] + [draft(0.8)] * 7, cost, cost.plain)) == count


def test_a_compute_bound_batch_verifies_no_draft():
    cost = timed(0.08, 0.01, batch_size=8)
    assert not worth_verifying([draft(0.9)], cost, cost.per_request)


@pytest.mark.parametrize(("draft_seconds", "rate"), [(0.1, 0.9), (0.45, 0.8), (0.45, 0.3)])
def test_a_draft_model_is_priced_at_its_best_length(draft_seconds, rate):
    cost = PassCost()
    cost.record(1, 1.0)
    # Leviathan et al., 2023: n drafts give (1 - rate ** (n + 1)) / (1 - rate) tokens.
    expected = min(
        (1 + n * (draft_seconds + cost.per_draft)) * (1 - rate) / (1 - rate ** (n + 1))
        for n in range(24)
    )
    assert seconds_per_token(cost, draft_seconds, rate) == pytest.approx(expected)
