"""Gives a verdict on each part of a server: its prompts, numbers, stopping and concurrency."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.chat.template import ChatTemplate
from harness.endpoint.client import Refused
from harness.endpoint.limits import APPEARANCES, MEAN_ERROR, SLACK, Comparison, Precision
from harness.endpoint.probes import Probe, probes_for
from harness.endpoint.reference import Reference, Variant
from harness.endpoint.replies import Reply, Server
from harness.engine.prefix_cache import shared_length
from harness.sources.model_files import ModelFiles
from harness.tokenizer.base import Tokenizer

NOT_IMPLEMENTED, BUSY = 501, (429, 503)
TIE = 1e-3  # nats between two of a server's own log-probabilities
ANOTHER_MODEL = "likely cause: other weights, fewer bits, or a fault that `harness diff` can locate"
UNDECIDED = (
    "The error is too large for 8 bits, and is not that of llama-quantize's Q4_0. Another "
    "quantisation and a tuned copy both look like this. Give the server's own file as MODEL to "
    "tell which, or --precision 4-bit to accept both."
)


class Basis(NamedTuple):
    """What a server is compared with. The error of ``rounded`` against ``variant`` is the unit."""

    variant: Variant
    rounded: Variant
    precision: Precision
    weights: str | None = None  # what a server that first passes on this basis looks like


INT8 = Basis("exact", "int8", "8-bit")
Q4_0 = Basis("q4_0", "q4_0 with int8", "8-bit", "Q4_0 weights")
ANY_4_BITS = Basis("exact", "q4_0 with int8", "4-bit", "4 to 6 bits, or a lightly tuned copy")
BASES: dict[Precision | None, list[Basis]] = {  # in the order that they are tried
    "16-bit": [Basis("exact", "int8", "16-bit")],
    "8-bit": [INT8],
    None: [INT8, Q4_0],
    "4-bit": [INT8, Q4_0, ANY_4_BITS],
}


@dataclass
class Verdict:
    part: str
    passed: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by case, the problem
    not_offered: dict[str, str] = field(default_factory=dict)  # by case, the reason
    notes: list[str] = field(default_factory=list)
    is_undecided: bool = False  # Quantisation could explain its failures.

    def add(self, case: str, problem: str | None) -> None:
        if problem:
            self.failures[case] = problem
        else:
            self.passed.append(case)


def verdicts(
    server: Server, files: ModelFiles, template: str | None, precision: Precision | None
) -> Iterator[Verdict]:
    """Yield each verdict as soon as it is known.

    With no ``precision``, the limits are those of 8 bits, around the model or its Q4_0 copy.
    """
    tokenizer = files.tokenizer
    chat = ChatTemplate(tokenizer, template) if template or tokenizer.chat_template else None
    probes, skipped = probes_for(tokenizer, chat, files.config.seq_len)
    requests = Verdict("requests", not_offered=skipped)
    replies = _collect(requests, probes, [_attempt(server, probe) for probe in probes])
    yield requests
    yield (prompts := _check_prompts(server, replies, tokenizer))

    # The numbers after a wrong prompt would only repeat that failure.
    alone = [it for it in replies if it.probe.name not in prompts.failures]
    if not any(it.tokens for it in alone):
        yield Verdict("greedy", notes=["No reply has both the right prompt and any tokens."])
        return
    concurrency, probes = Verdict("concurrency"), [it.probe for it in alone]
    with ThreadPoolExecutor(len(probes)) as pool:
        outcomes = list(pool.map(lambda probe: _attempt(server, probe), probes))
    together = _collect(concurrency, probes, outcomes, excused=BUSY)

    reference = Reference(files.checkpoint, alone + together, tokenizer.stop_ids)

    def compare(replies: list[Reply], basis: Basis) -> Comparison:
        measured = [reference.measure(it, basis.variant, basis.rounded) for it in replies]
        return Comparison(measured, tokenizer, SLACK[basis.precision])

    bases = BASES[precision]
    basis = next((it for it in bases if compare(alone, it).is_within_limits), bases[0])
    first, second = compare(alone, basis), compare(together, basis)
    numbers = _check_greedy(first, basis), _check_logprobs(first, basis)
    if not first.is_within_limits:
        is_undecided = precision is None and compare(alone, ANY_4_BITS).is_within_limits
        failed = [it for it in numbers if it.failures]
        failed[-1].notes.append(UNDECIDED if is_undecided else ANOTHER_MODEL)
        for verdict in failed:
            verdict.is_undecided = is_undecided
    yield from numbers
    yield _check_stops(first)
    yield _check_concurrency(concurrency, first, second)


def _attempt(server: Server, probe: Probe) -> Reply | Refused:
    try:
        return server.reply(probe)
    except Refused as refusal:
        return refusal


def _collect(
    verdict: Verdict,
    probes: Sequence[Probe],
    outcomes: Sequence[Reply | Refused],
    excused: Sequence[int] = (),
) -> list[Reply]:
    """Return the replies. A request may be declined, but must not cause a server error."""
    for probe, outcome in zip(probes, outcomes, strict=True):
        if isinstance(outcome, Reply):
            verdict.passed.append(probe.name)
        elif outcome.status < 500 or outcome.status in (NOT_IMPLEMENTED, *excused):
            verdict.not_offered[probe.name] = f"the server answers {outcome}"
        else:
            verdict.failures[probe.name] = f"the server answers {outcome}"
    return [it for it in outcomes if isinstance(it, Reply)]


def _check_prompts(server: Server, replies: Sequence[Reply], tokenizer: Tokenizer) -> Verdict:
    verdict, counted = Verdict("prompts"), []
    for reply in replies:
        probe, count, ids = reply.probe, reply.prompt_tokens, server.prompt_ids(reply.probe)
        if ids is not None and count in (None, len(ids)):  # Other ids are not those that it used.
            at = shared_length(ids, probe.ids)
            found, expected = (
                server.client.quoted(" ".join(map(tokenizer.piece, it[at : at + 6])))
                for it in (ids, probe.ids)
            )
            problem = f"from token {at} the server has {found!r}, and the model {expected!r}"
            verdict.add(probe.name, problem if ids != probe.ids else None)
        elif count is not None:
            problem = (
                f"the server counts {count} tokens, and the model's files give {len(probe.ids)}"
            )
            verdict.add(probe.name, problem if count != len(probe.ids) else None)
            counted.append(probe.name)
        else:
            verdict.not_offered[probe.name] = "the server gives no usage and no token ids"
    if counted:
        verdict.notes.append("The server does not offer a prompt's ids, so counts are compared.")
    if verdict.failures:
        only_chats = all(it.probe.is_chat for it in replies if it.probe.name in verdict.failures)
        cause = "another chat template, or BOS twice" if only_chats else "BOS, or another tokenizer"
        verdict.notes.append(f"likely cause: {cause}")
    return verdict


def _check_greedy(comparison: Comparison, basis: Basis) -> Verdict:
    verdict, gaps = Verdict("greedy", failures=comparison.gap_faults()), comparison.gaps
    for it in comparison.measured:
        name, reply = it.reply.probe.name, it.reply
        if name in verdict.failures:
            continue
        if not comparison.judged_tokens(it):
            verdict.not_offered[name] = "the reply's tokens cannot be recovered"
            continue
        for at, (token, row) in enumerate(zip(reply.tokens, reply.logprobs, strict=False)):
            if row and row.get(token, min(row.values())) < max(row.values()) - TIE:
                verdict.failures[name] = (
                    f"token {at} is {comparison.named(token)}, which is not the server's own "
                    "likeliest; it samples or penalises, though it was asked not to"
                )
                break
        else:
            verdict.passed.append(name)
    if gaps:
        verdict.notes.append(
            f"{gaps.count(0)} of {len(gaps)} tokens are the model's best"
            + (f", and the others trail by up to {max(gaps):.2g}." if any(gaps) else ".")
        )
    if basis.weights and comparison.error is None:
        verdict.notes.append(f"The tokens look like {basis.weights}.")
    return verdict


def _check_logprobs(comparison: Comparison, basis: Basis) -> Verdict:
    verdict = Verdict("logprobs", failures=comparison.logprob_faults())
    for it in comparison.measured:
        if not len(it.errors):
            verdict.not_offered[it.reply.probe.name] = "the server gives none that can be used"
        elif it.reply.probe.name not in verdict.failures:
            verdict.passed.append(it.reply.probe.name)
    if (error := comparison.error) is not None and not verdict.failures:
        ratio = error / comparison.unit
        precision = basis.weights or next(
            name for most, name in APPEARANCES.items() if ratio <= most
        )
        verdict.notes += [
            f"The numbers look like {precision}.",
            f"The mean error is {error:.2g}, and the limit "
            f"{comparison.slack * MEAN_ERROR * comparison.unit:.2g}.",
        ]
        if basis == INT8 and ratio > MEAN_ERROR * SLACK["16-bit"]:
            verdict.notes.append("If the server is not quantised, check with --precision 16-bit.")
        if basis != ANY_4_BITS and (shift := comparison.shift):  # 4 bits flatten the softmax.
            verdict.failures["normalisation"] = (
                f"the differences between tokens are right, but all values are off by {shift:+.2g} "
                "on average; the softmax does not sum over the vocabulary exactly once"
            )
    return verdict


def _check_stops(comparison: Comparison) -> Verdict:
    verdict, stop_ids, mislabelled = Verdict("stopping"), comparison.tokenizer.stop_ids, False
    for it in comparison.measured:
        reply, name, limit = it.reply, it.reply.probe.name, it.reply.probe.max_tokens
        count = reply.completion_tokens or len(reply.tokens)
        ends = [at for at, token in enumerate(reply.tokens) if token in stop_ids]
        if ends and ends[0] < len(reply.tokens) - 1:
            verdict.add(name, f"the reply goes on after {comparison.named(reply.tokens[ends[0]])}")
        elif (reply.completion_tokens or 0) > limit:
            verdict.add(name, f"the reply has {count} tokens, though max_tokens is {limit}")
        elif ends:
            problem = f"finish_reason is {reply.finish_reason!r:.20} after a stop token"
            is_wrong = reply.finish_reason == "length" and count < limit
            verdict.add(name, problem if is_wrong else None)
        elif count >= limit:
            mislabelled |= reply.finish_reason == "stop" and it.stop_gap > comparison.token_limit
        elif (
            reply.finish_reason == "stop"
            and reply.is_whole
            and comparison.judged_tokens(it) == len(reply.tokens)
            and comparison.is_within_limits
        ):
            best = comparison.named(it.best[-1])
            problem = f"the reply ends after {count} tokens, where the model goes on with {best}"
            # A server may trim the spaces that end a text.
            is_space = comparison.tokenizer.token_bytes(it.best[-1]).isspace()
            may_end = it.stop_gap <= comparison.token_limit or (reply.is_retokenized and is_space)
            verdict.add(name, None if may_end else problem)
    if not (verdict.passed or verdict.failures):
        verdict.notes.append("No reply that could be judged reached a stop token.")
    if mislabelled:
        verdict.notes.append("At max_tokens, finish_reason is 'stop' where OpenAI's is 'length'.")
    return verdict


def _check_concurrency(verdict: Verdict, alone: Comparison, together: Comparison) -> Verdict:
    """The verdict already holds the outcome of each request."""
    if not together.measured:
        return verdict
    before = {it.reply.probe.name: it.reply for it in alone.measured}
    pairs = [(before[it.reply.probe.name], it.reply) for it in together.measured]
    texts = sum((one.text, one.tokens) != (other.text, other.tokens) for one, other in pairs)
    numbers = sum(one.logprobs != other.logprobs for one, other in pairs)
    if not (texts or numbers):
        verdict.notes.append(f"Sent at once, all {len(pairs)} replies stay exactly the same.")
        return verdict
    note = f"Sent at once, {texts} of {len(pairs)} replies change their text"
    note += f" and {numbers} their log-probabilities" if numbers else ""
    if alone.is_within_limits:
        verdict.failures |= together.gap_faults() | together.logprob_faults()
        verdict.passed = [name for name in verdict.passed if name not in verdict.failures]
        note += "" if verdict.failures else ", within rounding"
    else:
        verdict.passed = []
        note += ". That is not judged, as they are over the limits alone too"
    verdict.notes.append(f"{note}.")
    return verdict
