"""Speculation changes when text arrives, and nothing else. The oracle is plain decoding."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import harness
from harness import plugins
from harness.contracts import Options
from harness.engine import speculative
from harness.engine.speculative import draft_models, drafter
from harness.engine.speculative.corpus import CorpusTable, ensure_table
from harness.engine.speculative.costs import PassCost
from harness.engine.speculative.ngram_drafts import NgramDrafts
from harness.formats.seeded import seeded_checkpoint
from harness.samplers import Sampler
from harness.sources.resolve import demo_folder
from support.checkpoints import write_llama2c
from support.commands import harness as command
from support.scripted import CHATML, TINY
from support.vocabularies import write_tokenizer

pytestmark = pytest.mark.needs_c

STORY = "Once upon a time, there was a little dog. Once upon a time, there"


@pytest.fixture(autouse=True)
def always_pays(monkeypatch):
    """Small models speculate at once, and passes take made-up times, whatever they hold."""
    monkeypatch.setattr("harness.model.MIN_SPECULATION_PARAMETERS", 0)
    monkeypatch.setattr(speculative.SelfDraft, "BUILT_AFTER", 1)
    record = PassCost.record

    def record_made_up(cost, rows, seconds):
        if not cost.plain:
            record(cost, rows, getattr(cost, "fixed", 0.05))

    def record_one_second(speculator, batch_size, rows, seconds):
        if batch_size not in speculator.costs:
            record(speculator.costs.setdefault(batch_size, PassCost(batch_size)), rows, 1.0)

    monkeypatch.setattr(PassCost, "record", record_made_up)
    monkeypatch.setattr(speculative.Speculator, "record_pass", record_one_second)


def with_wrong_draft(model):
    """Random weights, and acceptance rates that no failure can spoil."""
    checkpoint = seeded_checkpoint(replace(model.config, n_layers=1, seq_len=50))
    draft = speculative.SmallerModel(
        plugins.installed().backend().load(checkpoint, Options()), 0.01
    )
    rates = draft_models.ModelRates(0)
    for rate in (rates.overall, *rates.by_margin):
        rate.value, rate.record = 0.99, lambda accepted: None
    draft.rates = lambda temperature: rates
    model._speculator.draft_models = [draft]
    return model


@pytest.fixture
def model():
    with harness.load(demo_folder()) as model:
        yield model


def outcome(stream):
    try:
        pieces = list(stream)
    except harness.UsageError as error:
        pieces = str(error)
    return pieces, stream.tokens, stream.logprobs, stream.finish_reason


def accepted(stream):
    return stream.draft_tokens[1]


def no_repeats(logits, tokens):
    logits[tokens[-1]] = -math.inf
    return logits


SAMPLING = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "max_tokens": st.integers(1, 90), "logprobs": st.integers(0, 2)},
    optional={
        "temperature": st.sampled_from([0, 0, 0.5, 0.8, 1.5]),
        "top_p": st.sampled_from([0.5, 1]),
        "top_k": st.just(5),
        "min_p": st.just(0.1),
        "mirostat": st.just(2.0),
        "repetition_penalty": st.just(1.3),
        "logit_bias": st.just({2: -math.inf, 300: 2.0}),
        "samplers": st.just([no_repeats]),
        "slide": st.booleans(),
    },
)
ENDINGS = st.sampled_from(
    [
        {},
        {},
        {"stop": [" was", "y."]},
        {"regex": r"( [a-z]{2,6}){3} and they lived happily( [a-z]+){1,4}\."},
        {"grammar": 'root ::= (" The cat said " [a-z] [a-z] "."){3}'},
        {"schema": {"type": "array", "items": {"enum": ["red apple", "blue sky"]}, "maxItems": 4}},
    ]
)


@pytest.mark.parametrize(
    ("backend", "source"),
    [
        ("c_ref", "copy"),
        pytest.param("c_ref", "wrong", marks=pytest.mark.lengthy),
        pytest.param("c_ref", "model", marks=pytest.mark.lengthy),
        ("quant_int8", "n-grams"),
        pytest.param("quant_int8", "copy", marks=pytest.mark.lengthy),
        ("quant_int8", "corpus"),
        pytest.param("c_ref", "corpus", marks=pytest.mark.lengthy),
    ],
)
def test_no_token_or_log_probability_differs(backend, source, request):
    model = harness.load(demo_folder(), backend, draft=demo_folder() if source == "model" else None)
    if source == "wrong":
        with_wrong_draft(model)
    draft = model._speculator.draft_models[0]
    draft.relative_cost, is_free = 0.05, backend == "quant_int8" and source != "copy"
    if is_free:
        model._speculator.draft_models = []
    if source == "corpus":
        request.getfixturevalue("story_corpus")
        ensure_table(model.tokenizer)
    counts = np.zeros(2, int)

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["", "Lily", STORY]), SAMPLING, ENDINGS, st.sampled_from([None, 40]))
    def compare(prompt, sampling, ending, capacity):
        plain, drafting = model.sequence(capacity), model.sequence(capacity)
        stream = drafting.generate(prompt, **sampling, **ending)
        expected = outcome(plain.generate(prompt, **sampling, **ending, speculate=False))
        assert outcome(stream) == expected
        if capacity is None:  # Without a sequence, the scheduler verifies the drafts itself.
            assert outcome(model.generate(prompt, **sampling, **ending)) == expected
        assert drafting.tokens == plain.tokens
        np.testing.assert_array_equal(drafting.logits, plain.logits)
        counts[:] += stream.draft_tokens

    compare()
    assert bool(model._speculator.corpus.get(model.tokenizer)) == (source == "corpus")
    assert bool(draft.cost.plain) != is_free  # Its passes were timed, so it ran.
    made, right = counts
    assert right > 50
    assert made - right > (1000 if source == "wrong" else 20)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {}, {"mirostat": 3.0}, {"repetition_penalty": 1.5}]
)
def test_the_self_draft_draws_the_random_numbers_of_the_request(model, sampling):
    stream = model.generate("Once", seed=1, max_tokens=80, **sampling)
    list(stream)
    assert accepted(stream) > 0.6 * len(stream.tokens) > 20


def test_tokens_that_a_grammar_forces_take_no_pass():
    stream = harness.load(demo_folder(), "quant_int8").generate(
        regex="A big red fox jumps over my wall"
    )
    list(stream)
    assert accepted(stream) == len(stream.tokens) - 2 > 10  # all but the first and the last


def test_a_users_sampler_is_called_once_for_each_token_as_it_is_read(model):
    calls = []

    class Watching(Sampler):
        def __call__(self, logits, tokens):
            calls.append(list(tokens))
            return logits

    stream = model.generate(STORY, temperature=0, max_tokens=40, samplers=[Watching()])
    for _ in stream:
        assert len(calls) == len(stream.tokens)
    assert calls == [stream.prompt_tokens + stream.tokens[:count] for count in range(40)]
    assert accepted(stream) > 20


def test_a_paused_sequence_holds_no_draft_token(model):
    def looks(speculate):
        sequence = model.sequence()
        stream = sequence.generate(STORY, temperature=0, max_tokens=40, speculate=speculate)
        for count, _ in enumerate(stream):
            fork = sequence.fork()
            yield sequence.tokens, fork.feed([5]).tolist(), fork.tokens
            if count % 7 == 6:
                yield sequence.logits.tolist()
            if count == 24:
                sequence.rewind(2)
                yield sequence.feed([7]).tolist(), sequence.tokens
                assert bool(accepted(stream)) == speculate
                return

    assert list(looks(True)) == list(looks(False))


def test_closing_the_model_ends_a_stream_that_has_accepted_drafts(model):
    stream = model.generate(STORY, temperature=0)
    while accepted(stream) < 2:
        next(stream)
    model.close()
    with pytest.raises(harness.UsageError, match="closed"):
        list(stream)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_rows_of_a_batch_speculate_together_and_keep_their_text(model, passes, size):
    prompts = [list(range(first, first + 5)) * 4 for first in (300, 310, 320)]
    keywords = {"seed": 1, "max_tokens": 60, "temperature": 0, "logprobs": 1}
    keywords["regex"] = "( Tom and Lily saw a [a-z]{3} dog){3}"
    expected = model.generate_batch(prompts, speculate=False, **keywords)
    passes.clear()
    assert model.generate_batch(prompts, batch_size=size, **keywords) == expected
    assert any(len(counts) == size and min(counts) > 1 for counts in passes[1:])
    assert sum(map(len, passes)) < 0.6 * sum(len(done.tokens) for done in expected)


def test_a_draft_that_fails_is_used_less_and_less():
    model = with_wrong_draft(harness.load(demo_folder()))
    [draft] = model._speculator.draft_models
    draft.rates, draft.cost.fixed = functools.cache(draft_models.ModelRates), 0.5
    passes, compute = [], draft.engine.compute
    draft.engine.compute = lambda steps: passes.append(1) or compute(steps)
    list(model.generate(seed=1, max_tokens=48, logit_bias={1: -math.inf, 2: -math.inf}))
    assert 0 < len(passes) < 12


@pytest.mark.parametrize(("pass_seconds", "least", "most"), [(3e-4, 2, 8), (0.02, 90, 100)])
def test_guesses_that_fail_are_given_up_where_passes_are_quick(
    model, monkeypatch, pass_seconds, least, most
):
    guesses = []
    monkeypatch.setattr(NgramDrafts, "guess", lambda *_: guesses.append(1))
    cost = model._speculator.costs[1] = PassCost()
    cost.fixed, model._speculator.draft_models = pass_seconds, []
    cost.record(1, pass_seconds)
    list(model.generate(seed=1, max_tokens=100, logit_bias={1: -math.inf, 2: -math.inf}))
    assert least <= len(guesses) <= most


def test_no_copy_is_built_for_a_short_reply_or_without_memory(monkeypatch):
    monkeypatch.setattr(speculative.SelfDraft, "BUILT_AFTER", 24)
    for tokens, free, built in [(47, 1e9, False), (60, 1e5, False), (60, 1e9, True)]:
        monkeypatch.setattr(draft_models, "available_bytes", lambda free=free: free)
        model = harness.load(demo_folder())
        list(model.generate("Once", temperature=0, max_tokens=tokens))
        assert bool(model._speculator.draft_models[0].engine) == built


@pytest.mark.parametrize(("precision", "built"), [("float32", True), ("int8", False)])
def test_no_copy_is_built_unless_it_should_beat_free_drafts(model, precision, built):
    builds = []
    model._speculator.draft_models = [speculative.SelfDraft(builds.append, precision)]
    list(model.generate(STORY, temperature=0, max_tokens=20))
    assert bool(builds) == built


def test_a_draft_model_takes_hints_from_the_corpus(story_corpus):
    def draft_passes():
        with harness.load(demo_folder(), draft=demo_folder()) as model:
            del model._speculator.draft_models[1:]
            [draft] = model._speculator.draft_models
            engine, draft.relative_cost = draft.engine, 0.05
            passes, compute = [], engine.compute
            engine.compute = lambda steps: passes.append(1) or compute(steps)
            list(model.generate(seed=1, temperature=0.5, max_tokens=60))
            return len(passes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CorpusTable, "get", lambda *_: None)
        without = draft_passes()
    ensure_table(harness.load(demo_folder()).tokenizer)
    assert 10 < draft_passes() < 0.8 * without


def test_other_backends_decode_plainly(tiny_model):
    with harness.load(tiny_model, "pure_python", draft=tiny_model) as model:
        stream = model.generate([5, 6] * 8, temperature=0, max_tokens=8)
        list(stream)
        assert stream.draft_tokens == (0, 0)


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    with pytest.raises(harness.UsageError, match="320 tokens, and the model 512"):
        harness.load(demo_folder(), draft=tiny_model)
    write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size, extra=CHATML[::-1])
    other = write_llama2c(tmp_path / "other.bin", seeded_checkpoint(TINY))
    with pytest.raises(harness.UsageError, match=r"Token 318 is .*im_end.* in the draft"):
        harness.load(tiny_model, draft=other)


def test_the_flags(monkeypatch):
    begun, make = [], drafter.Drafter
    monkeypatch.setattr(drafter, "Drafter", lambda *it: begun.append(1) or make(*it))
    run = ["run", demo_folder(), "-s", "1", "--max-tokens", "30"]
    plain = command(*run, "--no-speculate").stdout
    assert not begun
    assert command(*run).stdout == command(*run, "--draft", demo_folder()).stdout == plain
    assert len(begun) == 2
    assert "--draft is for" in command(*run, "--draft", "x", "--no-speculate", status=2).stderr
