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
    assert not worth_verifying(likely, cost.per_draft, cost.plain)
    for _ in range(300):
        cost.record(1, 0.01)
    assert worth_verifying(likely, cost.per_draft, cost.plain) == likely


@pytest.mark.parametrize(("row_seconds", "count"), [(0.05, 4), (0.2, 2), (0.3, 1), (0.6, 0)])
def test_a_draft_is_verified_while_its_chance_outweighs_its_row(row_seconds, count):
    drafts = [draft(0.5)] * 9  # They are reached with 1/2, 1/4, 1/8...
    assert len(worth_verifying(drafts, row_seconds, 1.0)) == count


def test_a_compute_bound_batch_verifies_no_draft():
    cost = timed(0.08, 0.01, batch_size=8)
    assert not worth_verifying([draft(0.9)], cost.per_draft, cost.per_request)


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
