"""Deciding what to guess, and keeping the logits that the guesses bought."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence

from harness.errors import HarnessError
from harness.generation.cached_tokens import CachedTokens
from harness.generation.continuation import Continuation
from harness.generation.preview import Preview
from harness.generation.speculation.drafts import Draft
from harness.generation.speculation.estimates import (
    MATCH_LENGTHS,
    MATCH_PRIORS,
    MOST_GUESSES,
    Chance,
    Chances,
    Guess,
    PassCost,
    expected_kept,
    seconds_per_token,
    worth_checking,
)
from harness.generation.speculation.ngrams import WINDOW, as_characters, copied
from harness.sampling.probabilities import Logits

RESTING_SECONDS = 3e-3  # about a hundred times what looking takes
CAUTION = 1.5  # a guess that would barely repay its row of a pass is not worth the risk
FIRST_WAIT, LONGEST_WAIT = 8, 256  # passes


class Speculator:
    """One model's drafts, and what its passes cost. Threads may share it."""

    def __init__(self, drafts: Sequence[Draft]) -> None:
        self.drafts, self.cost = drafts, PassCost()

    def begin(self, continuation: Continuation, cached: CachedTokens) -> Speculation:
        return Speculation(continuation, cached, self.drafts, self.cost)

    def close(self) -> None:
        for draft in self.drafts:
            draft.close()


class Speculation:
    """One text's guesses. They lie in its cache, past the tokens that the cache lists."""

    def __init__(
        self,
        continuation: Continuation,
        cached: CachedTokens,
        drafts: Sequence[Draft],
        cost: PassCost,
    ) -> None:
        self._continuation, self._cached = continuation, cached
        self._drafts, self._cost = drafts, cost
        self._temperature = round(continuation.settings["temperature"], 1)
        self._matches, self._forced = Chances(MATCH_LENGTHS, MATCH_PRIORS), Chance(0.99)
        self._text = ""  # the prompt and the tokens so far, for n-grams
        self._seen = 0  # of the continuation's tokens
        self._unjudged: deque[Guess] = deque()  # checked by a pass or not, they teach their odds
        self._computed: deque[tuple[int, Logits]] = deque()  # guesses, and the logits after each
        self._idle, self._wait = 0, FIRST_WAIT  # passes without a draft
        self._misses = self._rest = 0  # passes since a guess was kept; steps to decode plainly

    def is_due(self) -> bool:
        """Asked before each step. Where passes are very quick, even looking for guesses shows."""
        if self._rest:
            self._rest -= 1
        return not self._rest

    def logits_after(self, token: int) -> Logits:
        """Append the text's latest token to its cache. That costs nothing if it was guessed."""
        cached, cache = self._cached, self._cached.cache
        if self._unjudged:
            guess = self._unjudged.popleft()
            guess.record(guess.token == token)
            if guess.token != token:
                self._unjudged.clear()
        cached.engine._require_open()
        if self._computed and self._computed[0][0] == token and cache.length > len(cached.tokens):
            cache.truncate(cache.length)  # raises if it was closed meanwhile
            cached.tokens.append(token)
            self._continuation.guesses_kept += 1
            self._misses = 0
            return self._computed.popleft()[1]

        self.drop_guesses()
        guesses = [guess.token for guess in self._guess(token)]
        cached.tokens.append(token)
        began = time.perf_counter()
        logits = cached.engine.forward([(cache, [token, *guesses], "all")])
        self._cost.record(len(logits), time.perf_counter() - began)
        self._misses += 1
        if not guesses:
            self._rest = min(self._misses // 4, int(RESTING_SECONDS / self._cost.first))
        else:
            self._computed.extend(zip(guesses, logits[1:], strict=True))
            self._continuation.guesses += len(guesses)
        row: Logits = logits[0]
        return row

    def drop_guesses(self) -> None:
        self._unjudged.clear()
        if self._computed:
            self._computed.clear()
            self._cached.cache.truncate(self._cached.length)

    def _guess(self, token: int) -> list[Guess]:
        continuation, cached, cost = self._continuation, self._cached, self._cost
        room = cached.capacity - len(cached.tokens)
        most = int(min(MOST_GUESSES, room - 1, continuation.remaining - 1))
        if most < 1 or not cost.first:
            return []
        self._text = self._text[-WINDOW:] or as_characters(continuation.prompt[-WINDOW:])
        self._text += as_characters(continuation.tokens[self._seen :])
        self._seen = len(continuation.tokens)

        preview = continuation.preview() if continuation.constrained else None
        draft, token_seconds = self._best_draft()
        guesses = self._free_guesses(self._text, preview, most)
        if not (guesses or draft):
            return []
        checked = worth_checking(guesses, CAUTION * cost.further, token_seconds)
        seconds = cost.first + cost.further * len(checked)
        if draft and seconds >= token_seconds * (1 + expected_kept(checked)):
            try:
                with cached.engine._lock:  # or threads that share the model would exceed its own
                    guesses = self._drafted(draft, token, most, token_seconds)
            except HarnessError:  # the model may have no such trouble, and says so if it has
                self._drafts = [other for other in self._drafts if other is not draft]
            checked = worth_checking(guesses, cost.further, token_seconds)
        self._unjudged.extend(guesses[: len(checked) + 1])
        return checked[:-1] if checked and continuation.ends_at(checked[-1].token) else checked

    def _free_guesses(self, text: str, preview: Preview | None, most: int) -> list[Guess]:
        least = self._cost.further / self._cost.first
        if not (preview and (forced := preview.forced()[:most])):
            return copied(text, most, self._matches, least)
        copies = copied(text + as_characters(forced), most - len(forced), self._matches, least)
        return [Guess(token, self._forced) for token in forced] + copies

    def _best_draft(self) -> tuple[Draft | None, float]:
        """The draft to use, if any, and the seconds that a token then takes."""
        made, cost = len(self._continuation.tokens), self._cost
        if self._idle:
            self._idle -= 1
            return None, cost.first
        remaining = self._continuation.remaining
        able = [it for it in self._drafts if it.can_follow(self._cached, made, remaining)]
        if not able:
            return None, cost.first
        paces = [
            seconds_per_token(
                cost,
                draft.cost.first or draft.size * cost.first,
                draft.records[self._temperature].overall.value,
            )
            for draft in able
        ]
        if (best := min(paces)) < cost.first:
            self._wait = FIRST_WAIT
            return able[paces.index(best)], best
        # None pays. One gets a single guess now and then, to show whether that has changed.
        self._idle, self._wait = self._wait, min(2 * self._wait, LONGEST_WAIT)
        return able[made % len(able)], cost.first

    def _drafted(self, draft: Draft, token: int, most: int, token_seconds: float) -> list[Guess]:
        """Let the draft write on while that pays. Free guesses speed its passes up in turn."""
        record, preview = draft.records[self._temperature], self._continuation.preview()
        guesses: list[Guess] = []
        text, all_kept = self._text, 1.0  # the chance of that
        with draft.following(self._cached) as cache:
            if cache is None or draft.engine is None:
                return []
            start, most = cache.length, min(most, cache.capacity - cache.length)
            while len(guesses) < most:
                free = self._free_guesses(text, preview, most - len(guesses) - 1)
                hints = worth_checking(free, draft.cost.further, draft.cost.first)
                gain = all_kept * record.overall.value * token_seconds - self._cost.further
                seconds = draft.cost.first + draft.cost.further * len(hints)
                if guesses and gain * (1 + expected_kept(hints)) <= seconds:
                    break
                began, tokens = time.perf_counter(), [token, *(hint.token for hint in hints)]
                for index, logits in enumerate(draft.engine.forward([(cache, tokens, "all")])):
                    token, margin = preview.choose(logits)
                    guesses.append(Guess(token, record.by_margin.at(margin), record.overall))
                    if preview.complete or self._continuation.ends_at(token):
                        return guesses
                    text += as_characters([token])
                    all_kept *= guesses[-1].chance.value
                    if index < len(free):
                        free[index].record(free[index].token == token)
                        if free[index].token != token:
                            break
                cache.truncate(start + len(guesses))
                draft.cost.record(len(tokens), time.perf_counter() - began)
        return guesses
