"""Choosing the draft tokens of each request, from the sources that are expected to be fastest."""

from __future__ import annotations

import time
from collections.abc import Sequence

from harness.contracts import Cache
from harness.engine.request import GenerationRequest, Request
from harness.engine.speculative.corpus import CorpusTable
from harness.engine.speculative.costs import (
    DRAFT_SECONDS,
    MAX_DRAFTS,
    AcceptanceRate,
    Draft,
    PassCost,
    expected_accepted,
    seconds_per_token,
    worth_verifying,
)
from harness.engine.speculative.draft_models import DraftModel
from harness.engine.speculative.ngram_drafts import NgramDrafts
from harness.errors import HarnessError

PROPOSAL_SECONDS = 120e-6  # about what a proposal takes, after a pass has emptied the CPU's caches
PROPOSAL_SHARE = 0.01  # the share of a reply's time that proposals may take while they all fail
BUILD_GAIN = 1.1  # A self-draft is built only if it should beat free drafts by this factor.
# While no draft model pays, the passes between reviews of that, and between trials of one.
REVIEW_INTERVAL, TRIAL_INTERVAL = 8, 64


class Speculator:
    """One model's draft models and pass costs, and the state of each request that speculates."""

    def __init__(self, draft_models: Sequence[DraftModel]) -> None:
        self.draft_models = draft_models
        self.costs: dict[int, PassCost] = {}  # by the number of requests in the pass
        self.corpus = CorpusTable()
        self._drafters: dict[Request, Drafter] = {}

    def propose(self, request: Request, cache: Cache, batch_size: int) -> list[int]:
        """Draft tokens to follow the request's latest token, which is not yet in ``cache``."""
        cost = self.costs.get(batch_size)
        if not (cost and isinstance(request, GenerationRequest) and request.settings["speculate"]):
            return []
        if request not in self._drafters:
            self._drafters[request] = Drafter(request, self.draft_models, self.corpus)
        return self._drafters[request].propose(cache, cost)

    def record_pass(self, batch_size: int, rows: int, seconds: float) -> None:
        """Learn from a pass that held no prefill."""
        if batch_size in self.costs:
            if self._drafters:
                self.costs[batch_size].record(rows, seconds)
        elif batch_size <= MAX_DRAFTS:
            self.costs[batch_size] = cost = PassCost(batch_size)
            cost.record(rows, seconds)

    def forget(self, request: Request) -> None:
        if self._drafters.pop(request, None) and isinstance(request, GenerationRequest):
            self.corpus.start_build_if_missing(request.tokenizer)

    def close(self) -> None:
        for model in self.draft_models:
            if model.engine:
                model.engine.close()


class Drafter:
    """Proposes the draft tokens of one request, and learns from which of them are accepted."""

    def __init__(
        self, request: GenerationRequest, models: Sequence[DraftModel], corpus: CorpusTable
    ) -> None:
        self._request, self._models, self._corpus = request, models, corpus
        self._temperature = round(request.settings["temperature"], 1)
        self._ngrams = NgramDrafts(request.prompt_ids, self._temperature)
        self._n_seen = 0  # the output tokens that _ngrams has been given
        self._forced_rate = AcceptanceRate(0.99)
        # Moving averages for a pass with free drafts alone: its tokens, and its time over plain.
        self._free_tokens, self._free_time = 1.5, 1.2
        self._proposed: list[Draft] = []  # Their outcome has not yet updated the acceptance rates.
        self._n_proposals = 0
        self._skip_models = 0  # passes to go without them
        self._since_trial = TRIAL_INTERVAL // 2  # passes

    def propose(self, cache: Cache, cost: PassCost) -> list[int]:
        request = self._request
        # Where passes are quick, proposals must earn their time, beyond that of one token.
        earned = cost.per_request * (1 + PROPOSAL_SHARE * len(request.output_ids))
        earned += max(0.0, cost.per_request - cost.per_draft) * request.n_accepted
        if self._n_proposals * PROPOSAL_SECONDS > earned:
            return []
        self._learn()
        budget = min(
            MAX_DRAFTS // cost.batch_size,
            cache.max_rewind - 1,
            min(cache.allocated, request.max_context) - len(request.token_ids),
            request.max_tokens - len(request.output_ids) - 1,
        )
        if budget < 1 or not request.output_ids or request.group.has_slow_constraint:
            return []
        self._ngrams.table = self._corpus.get(request.tokenizer)
        tokens = [draft.token for draft in self._best_drafts(cache, cost, int(budget))]
        if tokens and tokens[-1] in request.stop_ids:  # No logits are needed after it.
            tokens.pop()
        request.n_drafted += len(tokens)
        self._n_proposals += 1
        return tokens

    def _learn(self) -> None:
        """Compare the latest drafts with the tokens that the request has sampled since."""
        new = self._request.output_ids[self._n_seen :]
        for draft, token in zip(self._proposed, new, strict=False):
            draft.record(draft.token == token)
            if draft.token != token:
                break
        self._proposed = []
        self._ngrams.extend(new)
        self._n_seen += len(new)

    @property
    def _free_speedup(self) -> float:
        return self._free_tokens / self._free_time

    def _best_drafts(self, cache: Cache, cost: PassCost, budget: int) -> list[Draft]:
        """The drafts worth verifying: free ones, or a draft model's if that is faster."""
        constraint = self._request.sampler.constraint
        forced = constraint.copy().forced() if constraint else []
        # An accepted draft saves the time of a token, which drafts have already cut.
        token_seconds = cost.per_request / self._free_speedup
        drafts, chosen = self._free_drafts([], forced, budget, cost, token_seconds)
        n_tokens, seconds = 1 + expected_accepted(chosen), cost.seconds_with(len(chosen))
        self._free_tokens += (n_tokens - self._free_tokens) / 32
        self._free_time += (seconds / cost.per_request - self._free_time) / 32

        model, token_seconds = self._best_model(cost, token_seconds)
        if model and seconds >= token_seconds * n_tokens:
            try:
                drafts = self._model_drafts(model, cache, cost, budget, token_seconds) or drafts
            except HarnessError:  # If the model has the same trouble, its own pass reports it.
                self._models = [other for other in self._models if other is not model]
            chosen = worth_verifying(drafts, cost, token_seconds)
        self._proposed = drafts[: len(chosen) + 1]  # The next sampled token judges one more.
        return chosen

    def _free_drafts(
        self, after: list[Draft], forced: list[int], budget: int, cost: PassCost, saving: float
    ) -> tuple[list[Draft], list[Draft]]:
        """Drafts that need no model: tokens that a constraint forces, and then n-gram guesses.

        Returns them all, and those worth a row if an accepted one saves ``saving`` seconds.
        """
        rate = self._forced_rate
        drafts = [Draft(token, rate.value, rate.record) for token in forced[:budget]]
        tokens = [draft.token for draft in after + drafts]
        row_seconds, gain = cost.per_draft / 2 + DRAFT_SECONDS, saving
        while len(drafts) < budget and (draft := self._ngrams.guess(tokens)):
            drafts.append(draft)
            tokens.append(draft.token)
            gain *= draft.rate
            if gain <= row_seconds:
                break
        return drafts, worth_verifying(drafts, cost, saving)

    def _best_model(self, cost: PassCost, free_seconds: float) -> tuple[DraftModel | None, float]:
        """The draft model to use, if any beats free drafts, and the seconds that a token takes.

        A draft model's passes serve one request, so they cannot compete with a batch.
        """
        if cost.batch_size > 1:
            return None, free_seconds
        if self._skip_models:
            self._skip_models -= 1
            return None, free_seconds
        seconds = {
            model: seconds_per_token(
                cost,
                (model.cost.plain or model.relative_cost * cost.plain) / self._free_speedup,
                model.rates(self._temperature).overall.value,
            )
            * (1 if model.engine else BUILD_GAIN)
            for model in self._models
            if model.can_draft(self._request)
        }
        if not seconds:
            return None, free_seconds
        best = min(seconds, key=seconds.__getitem__)
        if seconds[best] < free_seconds:
            return best, seconds[best]
        # None pays. One that is built gets a draft now and then, to show whether that has changed.
        self._skip_models = REVIEW_INTERVAL - 1
        self._since_trial = (self._since_trial + REVIEW_INTERVAL) % TRIAL_INTERVAL
        built = [model for model in seconds if model.engine]
        if self._since_trial or not built:
            return None, free_seconds
        return built[len(self._request.output_ids) % len(built)], free_seconds

    def _model_drafts(
        self, model: DraftModel, target: Cache, cost: PassCost, budget: int, token_seconds: float
    ) -> list[Draft]:
        """Let the draft model decode while that pays. It speculates too, with free drafts."""
        cache = model.cache_at(target)
        if cache is None or model.engine is None:
            return []
        rates, sampler = model.rates(self._temperature), self._request.sampler.for_drafting()
        constraint, stop_ids = sampler.constraint, self._request.stop_ids
        start, budget = cache.length, min(budget, cache.capacity - cache.length, cache.max_rewind)
        drafts: list[Draft] = []
        token = self._request.token_ids[-1]
        p_all_accepted = 1.0  # the probability that all the drafts so far are accepted
        while len(drafts) < budget:
            forced, room = constraint.forced() if constraint else [], budget - len(drafts)
            saving = model.cost.plain / self._free_speedup
            guesses, hints = self._free_drafts(drafts, forced, room - 1, model.cost, saving)
            gain = p_all_accepted * rates.overall.value * token_seconds - cost.per_draft
            seconds = model.cost.seconds_with(len(hints))
            if drafts and gain * (1 + expected_accepted(hints)) <= seconds:
                return drafts + guesses  # They are already made, and may be worth the model's rows.
            began, tokens = time.perf_counter(), [token, *(hint.token for hint in hints)]
            for index, logits in enumerate(model.engine.forward([(cache, tokens, "all")])):
                token, margin = sampler.sample_draft(logits)
                drafts.append(rates.draft(token, margin))
                if token in stop_ids or (constraint and constraint.complete):
                    return drafts
                p_all_accepted *= drafts[-1].rate
                if index < len(guesses):
                    guesses[index].record(guesses[index].token == token)
                    if guesses[index].token != token:
                        break
            cache.truncate(start + len(drafts))
            model.cost.record(len(tokens), time.perf_counter() - began)
        return drafts
