"""Rewinding, forking, prefix caching, batching and speculating change no logit of a hybrid model.

The weights are random. The oracle is one straight pass over the same tokens, in a fresh cache.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import harness
from harness import plugins
from harness.contracts import Options, TreeFeed
from harness.engine import speculative
from harness.engine.speculative.costs import Draft
from harness.engine.speculative.drafter import Drafter
from harness.formats.seeded import seeded_checkpoint
from harness.model import Model
from harness.sources.resolve import demo_folder
from support.hybrids import odd_sized_hybrids

pytestmark = pytest.mark.needs_c

KINDS = [*odd_sized_hybrids(1, 1)]
CONTEXT = 400


@pytest.fixture(scope="module")
def demo():
    with harness.load(demo_folder(), threads=1) as model:
        yield model


class Checked:
    """A model in which every pass is compared with a straight one."""

    def __init__(self, kind, demo, backend="c_ref"):
        checkpoint = seeded_checkpoint(odd_sized_hybrids(demo.config.vocab_size, CONTEXT)[kind])
        backend = plugins.installed().backend(backend)
        self.model = Model(backend, checkpoint, Options(), lambda: demo.tokenizer)
        self._straight = backend.load(checkpoint, Options())
        self._forward, self.model._engine.forward = self.model._engine.forward, self.forward
        self.n_computed, self.wrong = 0, []

    def straight(self, tokens, n_logits=1):
        return self._straight.forward([(self._straight.new_cache(), tokens, n_logits)])

    def forward(self, feeds):
        before, logits, row = [[*feed[0].tokens] for feed in feeds], self._forward(feeds), 0
        for held, feed in zip(before, feeds, strict=True):
            self.n_computed += len(feed[1])
            rows, row = logits[row : row + feed[2]], row + feed[2]
            if not len(rows) or isinstance(feed, TreeFeed):
                continue
            if not np.array_equal(rows, self.straight(held + feed[1], len(rows))):
                self.wrong.append((held, feed[1]))
        return logits

    def greedy(self, prompt, n):
        """Plain decoding, one token at a time, with no stop token."""
        tokens, new = [], prompt
        with self.model.sequence() as sequence:
            while len(tokens) < n:
                logits = sequence.feed(new)
                logits[[*self.model.tokenizer.stop_ids]] = -np.inf
                tokens += (new := [int(logits.argmax())])
        return tokens

    def generate(self, prompt, n):
        banned = dict.fromkeys(self.model.tokenizer.stop_ids, -np.inf)
        stream = self.model.generate(prompt, temperature=0, max_tokens=n, logit_bias=banned)
        "".join(stream)
        return stream


@pytest.mark.parametrize("kind", KINDS)
def test_feeding_rewinding_forking_and_batching_change_no_logit(kind, demo):
    checked, rng = Checked(kind, demo), random.Random(kind)
    model = checked.model
    texts = {model.sequence(): []}
    for _ in range(250 if kind == "delta" else 50):
        sequence, action = rng.choice([*texts]), rng.random()
        if action < 0.3 or len(texts[sequence]) > 200:
            n = min(len(texts[sequence]), rng.choice([1, 2, 5, 15, 16, 17, 33, 90]))
            sequence.rewind(n)
            del texts[sequence][len(texts[sequence]) - n :]
        elif action < 0.45:
            texts[sequence.fork()] = [*texts[sequence]]
            if len(texts) > 4:
                del texts[rng.choice([*texts])]
        else:
            chosen = rng.sample([*texts], rng.randint(1, len(texts)))
            lengths = [rng.choice([1, 1, 1, 2, 7, 16, 31, 50]) for _ in chosen]
            feeds = [
                (it, [rng.randrange(3, 200) for _ in range(min(n, CONTEXT - len(texts[it])))])
                for it, n in zip(chosen, lengths, strict=True)
            ]
            for (it, tokens), logits in zip(feeds, model.step(feeds), strict=True):
                texts[it] += tokens
                np.testing.assert_array_equal(logits, checked.straight(texts[it])[0])
    assert not checked.wrong


@pytest.mark.parametrize("backend", ["c_ref", "quant_int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_accepted_and_rejected_drafts_change_no_logit(kind, backend, demo, monkeypatch):
    """Drafts are the true continuation with a random token spoilt, or the self-draft model's."""
    monkeypatch.setattr("harness.model.MIN_SPECULATION_PARAMETERS", 0)
    monkeypatch.setattr("harness.engine.speculative.drafter.PROPOSAL_SECONDS", 0)
    checked, rng, prompt = Checked(kind, demo, backend), random.Random(0), [*range(3, 40)]
    n_steps = 90 if kind == "delta" else 30
    expected = checked.greedy(prompt, n_steps)

    def best_drafts(drafter, cache, cost, budget):
        [self_draft] = drafter._models
        assert isinstance(self_draft, speculative.SelfDraft)
        if rng.random() < 0.4:
            return drafter._model_drafts(self_draft, cache, cost, budget, token_seconds=1e9)
        tokens = expected[len(drafter._request.output_ids) :][: rng.choice([1, 4, budget])][:budget]
        tokens[min(rng.choice([0, 1, 2, 9]), len(tokens) - 1)] = 3
        return [Draft(token, 1, lambda accepted: None) for token in tokens]

    monkeypatch.setattr(Drafter, "_best_drafts", best_drafts)
    checked.n_computed = 0
    stream = checked.generate(prompt, n_steps)
    request = stream._request
    assert stream.tokens == expected and not checked.wrong
    assert 0 < request.n_accepted < request.n_drafted
    # No rejected draft made it compute an earlier token again.
    assert checked.n_computed <= len(prompt) + n_steps + request.n_drafted - request.n_accepted


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("kind", ["conv", "shared kv", "delta"])
@pytest.mark.lengthy
def test_prompts_reuse_the_system_prompt_and_earlier_turns(kind, is_shared, demo):
    checked, [end] = Checked(kind, demo), sorted(demo.tokenizer.stop_ids)[-1:]
    if is_shared:
        checked.model.share()

    def computed(prompt):
        before = checked.n_computed
        checked.generate(prompt, 40)
        return checked.n_computed - before - 39

    system, question, other = ([*range(start, start + 100), end] for start in (3, 110, 220))
    assert computed([*system, *question, 5, 6, 7]) == 205
    # The template rewrites the start of the reply, as Qwen's does.
    assert computed([*system, *question, 5, 8, 9, end, 10]) <= 5 + 16
    assert computed([*system, *other]) == len(other)
    assert not checked.wrong


@pytest.mark.parametrize("secret_length", [3, 9, 14, 60])
def test_a_snapshot_does_not_reveal_the_length_of_another_clients_prompt(secret_length, demo):
    checked, [end] = Checked("delta", demo), sorted(demo.tokenizer.stop_ids)[-1:]
    checked.model.share()
    system, example = ([*range(start, start + 40), end] for start in (3, 50))
    checked.generate([*system, *example, *[100] * secret_length, end, 5], 40)
    probe = checked.generate([*system, *example, 200, 201, end, 5], 1)
    assert probe.cached_tokens == len(system) and not checked.wrong


def test_a_batch_computes_its_common_prefix_once(demo):
    checked, common = Checked("delta", demo), [*range(3, 150)]
    prompts = [[*common, *range(200 + row, 230 + row)] for row in range(6)]
    done = checked.model.generate_batch(prompts, temperature=0, max_tokens=1)
    assert [it.tokens for it in done] == [[checked.straight(it).argmax()] for it in prompts]
    assert checked.n_computed == len(common) + 6 * 30 and not checked.wrong


@pytest.mark.parametrize("kind", KINDS)
def test_choosing_gives_the_probabilities_of_scoring_each_option(kind, demo):
    model, prompt = Checked(kind, demo).model, "Once upon a time there was a little dog who " * 4
    options = ["ran", "sat down", "sat up and " + "ran and " * 12 + "fell", "sat up and slept"]
    logprobs = np.array([sum(model.score(prompt.strip(), " " + it)) for it in options])
    result = model.choose(prompt.strip(), [" " + it for it in options])
    found = np.log([*result.probabilities.values()])
    np.testing.assert_allclose(found, logprobs - np.logaddexp.reduce(logprobs), atol=1e-3)


def test_several_steps_in_one_call_give_the_tokens_of_single_steps(demo):
    for kind in ("delta", "shared kv"):
        checked, prompt = Checked(kind, demo), [*range(3, 40)]
        stream = checked.model.generate(prompt, temperature=0, max_tokens=40)
        "".join(stream)
        assert checked.n_computed < len(prompt) + 10 < len(prompt) + len(stream.tokens)
        assert stream.tokens == checked.greedy(prompt, len(stream.tokens))


def test_a_recurrent_draft_model_counts_the_tokens_that_it_must_compute_again(demo):
    engine, prompt = Checked("delta", demo).model._engine, [*range(3, 303)]
    draft = speculative.SmallerModel(engine, relative_cost=0.1)
    engine.forward([(draft._cache, prompt, 1)])
    # Both requests share all but their last token with the cache, but it has no state at 200.
    assert draft.can_draft(SimpleNamespace(token_ids=[*prompt[:295], 5], output_ids=[5]))
    assert not draft.can_draft(SimpleNamespace(token_ids=[*prompt[:200], 5], output_ids=[5]))


@pytest.mark.parametrize("kind", ["conv", "delta"])
def test_ctrl_c_after_a_pass_has_written_the_cache_changes_no_logit(kind, demo, monkeypatch):
    checked, tokens = Checked(kind, demo), [*range(3, 103)]
    engine = checked.model._engine
    run_pass = engine._run_tuned

    def interrupted(*arguments):
        run_pass(*arguments)
        raise KeyboardInterrupt

    with checked.model.sequence() as sequence:
        sequence.feed(tokens)
        for n_lost in (1, 20, 50):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(engine, "_run_tuned", interrupted)
                sequence.feed([7] * n_lost)
            tokens = [*sequence.tokens, 9]
            for it in (sequence.fork(), sequence):
                np.testing.assert_array_equal(it.feed([9]), checked.straight(tokens)[0])
