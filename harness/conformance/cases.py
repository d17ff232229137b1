"""The inference cases. Each adds one thing to those it builds on, so a failure has one cause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.conformance import layer_cases
from harness.conformance.ablations import ABLATED_MODELS, ABLATIONS, UNIFORM
from harness.conformance.context import CaseContext, Cause, Mismatch, NotOffered, require_refusal
from harness.conformance.golden_models import (
    GOLDEN_ENCODERS,
    GOLDEN_MODELS,
    HIDDEN_STATES_MODEL,
    GoldenModel,
)
from harness.conformance.tolerances import first_wrong_row
from harness.formats.gguf import BLOCK_TYPES

PLAIN, OTHER = GOLDEN_MODELS["plain"], GOLDEN_MODELS["other_text"]  # same weights, 24 tokens each
LONG = GOLDEN_MODELS["long_context"]

# Each feature's golden model and golden training: its likely cause, and the cases it builds on.
FEATURE_CAUSES: dict[str, tuple[Cause, *tuple[str, ...]]] = {
    "qkv_bias": (Cause.BIAS,),
    "window": (Cause.WINDOW,),
    "rope_by_layer": (Cause.LAYER_ROPE, "rope_base"),
    "qk_norm": (Cause.QK_NORM, "grouped_heads", "wide_heads"),
    "gelu": (Cause.GELU,),
    "embedding_scale": (Cause.EMBEDDING_SCALE,),
    "attention_scale": (Cause.ATTENTION_SCALE,),
    "residual_scale": (Cause.RESIDUAL_SCALE,),
    "logit_divisor": (Cause.LOGIT_DIVISOR,),
    "post_norms": (Cause.POST_NORMS, "embedding_scale"),
}

# The same for the features that only inference has, and for their variants.
LAYER_CAUSES: dict[str, tuple[Cause, *tuple[str, ...]]] = {
    "conv": (Cause.CONV,),
    "conv_odd_sizes": (Cause.CONV_SIZES, "conv", "odd_dim"),
    "delta": (Cause.DELTA, "other_epsilon"),
    "delta_grouped_heads": (Cause.DELTA_HEADS, "delta"),
    "experts": (Cause.EXPERTS,),
    "experts_sigmoid": (Cause.SIGMOID_ROUTING, "experts", "odd_hidden"),
    "sizes_by_layer": (Cause.LAYER_SIZES, "odd_hidden"),
    "head_size_by_layer": (Cause.LAYER_SIZES, "wide_heads", "rope_by_layer", "attention_scale"),
    "shared_kv": (Cause.SHARED_KV,),
    "v_norm": (Cause.V_NORM,),
    "attention_gate": (Cause.ATTENTION_GATE,),
    "attention_gate_by_head": (Cause.ATTENTION_GATE, "attention_gate"),
    "per_layer_embeddings": (Cause.PER_LAYER_EMBEDDINGS,),
    "layer_scale": (Cause.LAYER_SCALE,),
    "logit_softcap": (Cause.LOGIT_SOFTCAP,),
}

# One case for each common fault, and for each way in which a benchmark drives an engine.
QUICK = (
    *("plain", "no_rotation", "grouped_heads", "odd_hidden", "own_classifier", "small_embedding"),
    *("stepwise", "several_sequences", "truncated_cache"),
)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[CaseContext], None]
    cause: Cause  # the likely one, if it fails while the cases that it builds on pass
    builds_on: tuple[str, ...] = ()  # simpler cases, whose failure would explain its own
    # The features, KV cache types or block types that a backend must offer, or it skips the case.
    needs: frozenset[str] = frozenset()
    # If nothing explains its failure, these run in order until one fails too.
    ablations: tuple[Case, ...] = ()


def golden(name: str, cause: Cause, *builds_on: str, types: Sequence[str] = ()) -> Case:
    """Make a case that feeds a model's whole context in one call, and checks every position."""
    model = GOLDEN_MODELS[name]

    def run(context: CaseContext) -> None:
        engine = context.load(model)
        context.feed(engine, (engine.new_cache(), model, model.config.seq_len, "all"))

    return Case(name, run, cause, ("plain", *builds_on), model.config.features | set(types))


def encoded(name: str, cause: Cause, *builds_on: str) -> Case:
    """Make a case that encodes a model's texts in one call, and checks every token."""
    model = GOLDEN_ENCODERS[name]

    def run(context: CaseContext) -> None:
        actual = context.encoder(model).encode(model.texts())
        if wrong := first_wrong_row(model.logits(), actual, context.precision):
            raise Mismatch(f"first wrong at token {wrong[0]}: {wrong[1]}")

    return Case(name, run, cause, builds_on, model.config.features)


def scripted(
    run: Callable[[CaseContext], None], cause: Cause, *builds_on: str, needs: Sequence[str] = ()
) -> Case:
    return Case(run.__name__, run, cause, ("plain", *builds_on), frozenset(needs))


def layer_scripts(feature: str, name: str, cause: Cause, has_state: bool = True) -> list[Case]:
    """Make the cases that feed a feature's golden model in other ways than all at once."""
    model = GOLDEN_MODELS[name]

    def case(
        run: Callable[[CaseContext, GoldenModel], None],
        cause: Cause,
        *builds_on: str,
        needs: Sequence[str] = (),
    ) -> Case:
        def script(context: CaseContext) -> None:
            run(context, model)

        every_need = model.config.features | set(needs)
        return Case(f"{feature}_{run.__name__}", script, cause, (name, *builds_on), every_need)

    chunks = f"{feature}_in_chunks"
    cases = [
        case(layer_cases.in_chunks, cause, "chunked", "stepwise", "fewer_logits"),
        case(layer_cases.in_batches, Cause.BATCHING, chunks, "several_sequences"),
        case(
            layer_cases.chunk_invariant,
            Cause.CHUNKS,
            chunks,
            "chunk_invariant",
            needs=["chunk_invariant"],
        ),
    ]
    if has_state:
        cases.append(case(layer_cases.truncated, Cause.LAYER_REWIND, chunks, "truncated_cache"))
        cases.append(case(layer_cases.copied, Cause.LAYER_REWIND, chunks, "copied_cache"))
    return cases


def ablation(model: GoldenModel, cause: Cause, name: str = "", chunk: int = 0) -> Case:
    """Make a case that feeds an ablated model, ``chunk`` tokens at a time or else all at once."""
    count = chunk or model.config.seq_len

    def run(context: CaseContext) -> None:
        engine = context.load(model)
        cache = engine.new_cache()
        while cache.length < model.config.seq_len:
            context.feed(engine, (cache, model, count, "all"))

    return Case(name or model.name, run, cause)


def finite_logits(context: CaseContext) -> None:
    engine = context.load(UNIFORM)
    if not np.isfinite(engine.forward([(engine.new_cache(), UNIFORM.tokens(), "all")])).all():
        raise Mismatch("the logits hold NaN or infinity")


def classifier(context: CaseContext) -> None:
    """The logits' size depends on the final norm, so only their direction is compared."""
    engine = context.load(UNIFORM)
    context.feed(engine, (engine.new_cache(), UNIFORM, UNIFORM.config.seq_len, "all"), rescale=True)


def plain(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    context.feed(engine, (engine.new_cache(), PLAIN, 24, "all"))


def one_thread(context: CaseContext) -> None:
    engine = context.load(PLAIN, threads=1)
    context.feed(engine, (engine.new_cache(), PLAIN, 24, "all"))


def stepwise(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    cache = engine.new_cache()
    for _ in range(24):
        context.feed(engine, (cache, PLAIN, 1, "last"))


def chunked(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    cache = engine.new_cache()
    for count in (2, 5, 1, 13, 3):
        context.feed(engine, (cache, PLAIN, count, "all"))


def fewer_logits(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    cache = engine.new_cache()
    for count in (7, 1, 4):
        context.feed(engine, (cache, PLAIN, count, "none"))
        context.feed(engine, (cache, PLAIN, count, "last"))


def several_sequences(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    a, b, c = engine.new_cache(), engine.new_cache(17), engine.new_cache(9)
    context.feed(engine, (a, PLAIN, 9, "all"), (b, OTHER, 4, "all"))
    context.feed(engine, (b, OTHER, 6, "none"), (c, OTHER, 5, "last"), (a, PLAIN, 3, "all"))
    for _ in range(4):
        context.feed(engine, (c, OTHER, 1, "last"), (a, PLAIN, 1, "last"), (b, OTHER, 1, "last"))


def truncated_cache(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    cache = engine.new_cache()
    context.feed(engine, (cache, PLAIN, 5, "all"))
    engine.forward([(cache, OTHER.tokens()[5:], "none")])
    cache.truncate(5)
    context.feed(engine, (cache, PLAIN, 1, "all"))
    context.feed(engine, (cache, PLAIN, 11, "all"))
    cache.truncate(0)
    context.feed(engine, (cache, OTHER, 9, "all"))


def copied_cache(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    cache = engine.new_cache()
    context.feed(engine, (cache, PLAIN, 9, "all"))
    copy = cache.copy()
    context.feed(engine, (copy, PLAIN, 6, "all"))
    engine.forward([(cache, OTHER.tokens()[9:], "none")])  # corrupts the copy if storage is shared
    cache.close()
    context.feed(engine, (copy, PLAIN, 3, "all"))
    if engine.resizes_caches:
        shorter = copy.copy(17)
        shorter.truncate(13)
        context.feed(engine, (shorter.copy(24), PLAIN, 11, "all"), (shorter, PLAIN, 4, "all"))
    context.feed(engine, (copy, PLAIN, 6, "all"))


def float16_cache(context: CaseContext) -> None:
    engine = context.load(LONG, cache="float16")
    cache = engine.new_cache()
    for count in (127, 1, 1, 100):
        context.feed(engine, (cache, LONG, count, "all"))
    context.feed(engine, (cache.copy(), LONG, 71, "all"))


def small_cache(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    for capacity in (1, 7, 17):
        context.feed(engine, (engine.new_cache(capacity), PLAIN, capacity, "all"))


def full_context(context: CaseContext) -> None:
    engine = context.load(LONG)
    cache = engine.new_cache()
    for count in (127, 1, 1, 168, 1, 1, 1):
        context.feed(engine, (cache, LONG, count, "all"))
    require_refusal("feeding a full cache", lambda: engine.forward([(cache, [0], "last")]))


def long_window(context: CaseContext) -> None:
    engine = context.load(model := GOLDEN_MODELS["long_window"])
    cache = engine.new_cache()
    for count in (139, 1, 1, 120, 5, 1, 1, 29, 1, 2):
        context.feed(engine, (cache, model, count, "all"))


def chunk_invariant(context: CaseContext) -> None:
    engine, results = context.load(LONG), []
    for counts in ([140], [120] + [1] * 20, [120, 2, 3, 15]):
        cache = engine.new_cache()
        results.append(
            np.concatenate([context.feed(engine, (cache, LONG, n, "all")) for n in counts])
        )
    layer_cases.require_same_logits(results)


def hidden_states(context: CaseContext) -> None:
    """One sequence wants them for its last tokens, in a call in which another wants logits."""
    engine = context.load(model := HIDDEN_STATES_MODEL)
    if not engine.gives_hidden_states:
        raise NotOffered("hidden states are not offered")
    tokens, expected = model.tokens(), model.hidden_states()[4:]
    actual, cache = np.full_like(expected, np.nan), engine.new_cache()
    logits = engine.forward([(cache, tokens[:9], actual[:5]), (engine.new_cache(), tokens, "all")])
    engine.forward([(cache, tokens[9:], actual[5:])])
    if wrong := first_wrong_row(model.logits(), logits, context.precision):
        raise Mismatch(f"the logits beside them are first wrong at position {wrong[0]}: {wrong[1]}")
    for index in range(model.config.n_layers + 1):
        spread = expected[:, index].std()  # The limits suit a spread of 1.
        scaled = expected[:, index] / spread, actual[:, index] / spread
        if wrong := first_wrong_row(*scaled, context.precision):
            raise Mismatch(f"entry {index} is first wrong at position {4 + wrong[0]}: {wrong[1]}")


def encoder_first_tokens(context: CaseContext) -> None:
    model = GOLDEN_ENCODERS["encoder_texts"]
    expected = model.logits()[np.cumsum([0, *model.lengths[:-1]])]
    actual = context.encoder(model).encode(model.texts(), first_only=True)
    if wrong := first_wrong_row(expected, actual, context.precision):
        raise Mismatch(f"first wrong at text {wrong[0]}: {wrong[1]}")


def encoder_batch_invariant(context: CaseContext) -> None:
    encoder = context.encoder(model := GOLDEN_ENCODERS["encoder_texts"])
    alone = np.concatenate([encoder.encode([text]) for text in model.texts()])
    if not np.array_equal(alone, encoder.encode(model.texts())):
        raise Mismatch("a text's output depends on the texts beside it")


def two_models(context: CaseContext) -> None:
    models = PLAIN, GOLDEN_MODELS["own_classifier"]
    engines = [context.load(model) for model in models]
    caches = [engine.new_cache() for engine in engines]
    for _ in range(2):
        for engine, cache, model in zip(engines, caches, models, strict=True):
            context.feed(engine, (cache, model, 4, "all"))
    engines[1].close()
    context.feed(engines[0], (caches[0], PLAIN, 4, "all"))


def kept_logits(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    logits = context.feed(engine, (engine.new_cache(), PLAIN, 4, "all"))
    before = logits.copy()
    context.feed(engine, (engine.new_cache(), OTHER, 4, "all"))
    engine.close()
    if not np.array_equal(logits, before):
        raise Mismatch("logits changed after they were returned")


def use_after_close(context: CaseContext) -> None:
    engine = context.load(PLAIN)
    closed, cache = engine.new_cache(), engine.new_cache()
    closed.close()
    require_refusal("feeding a closed cache", lambda: engine.forward([(closed, [0], "last")]))
    context.feed(engine, (cache, PLAIN, 2, "all"))
    engine.close()
    require_refusal("feeding a closed engine", lambda: engine.forward([(cache, [0], "last")]))
    require_refusal("making a cache on a closed engine", engine.new_cache)
    require_refusal("copying a closed engine's cache", cache.copy)


FORWARD_ABLATIONS = (
    Case("finite_logits", finite_logits, Cause.NOT_FINITE),
    Case("classifier", classifier, Cause.MATMUL),
    *(ablation(model, cause) for model, cause in ABLATIONS),
)
CACHE_ABLATIONS = (
    ablation(ABLATED_MODELS["causal_mask"], Cause.CACHE, "cached_values", chunk=1),
    ablation(ABLATED_MODELS["score_scale"], Cause.CACHE, "cached_keys", chunk=1),
    ablation(ABLATED_MODELS["rope"], Cause.ROPE_POSITION, "rope_position", chunk=1),
)

CASES = {
    case.name: case
    for case in [
        Case("plain", plain, Cause.MANY_TOKENS, ablations=FORWARD_ABLATIONS),
        golden("no_rotation", Cause.ROPE_TABLES),
        golden("rope_base", Cause.ROPE_TABLES),
        golden("rope_linear", Cause.ROPE_TABLES),
        golden("rope_llama3", Cause.ROPE_TABLES),
        golden("grouped_heads", Cause.GROUPED_HEADS),
        golden("one_kv_head", Cause.GROUPED_HEADS),
        golden("wide_heads", Cause.HEAD_SIZE),
        golden("odd_hidden", Cause.VECTOR_TAIL),
        golden("odd_dim", Cause.VECTOR_TAIL),
        golden("odd_vocabulary", Cause.VECTOR_TAIL),
        golden("own_classifier", Cause.CLASSIFIER),
        golden("small_embedding", Cause.EPSILON),
        golden("other_epsilon", Cause.EPSILON),
        golden("zero_groups", Cause.ZEROS),
        golden("float16", Cause.STORED_TYPE),
        golden("bfloat16", Cause.STORED_TYPE),
        golden("int8", Cause.STORED_TYPE, "zero_groups"),
        golden("int8_float16_scales", Cause.STORED_TYPE, "int8"),
        golden("int8_groups_of_4", Cause.STORED_TYPE, "int8", "odd_hidden"),
        *(golden(it.name.lower(), Cause.BLOCKS, types=[it.name]) for it in BLOCK_TYPES.values()),
        golden(
            "mixed_blocks",
            Cause.MIXED_BLOCKS,
            "q4_k",
            "q5_0",
            "q6_k",
            types=["Q4_K", "Q5_0", "Q6_K"],
        ),
        *(golden(name, *explained) for name, explained in FEATURE_CAUSES.items()),
        scripted(one_thread, Cause.THREADS),
        Case("stepwise", stepwise, Cause.LAYER_CACHE, ("plain",), ablations=CACHE_ABLATIONS),
        scripted(chunked, Cause.CHUNK, "stepwise"),
        scripted(small_cache, Cause.CACHE),
        scripted(truncated_cache, Cause.CACHE, "stepwise", "chunked"),
        scripted(copied_cache, Cause.CACHE, "chunked"),
        scripted(fewer_logits, Cause.BATCHING, "chunked"),
        scripted(several_sequences, Cause.BATCHING, "chunked", "stepwise", "small_cache"),
        scripted(full_context, Cause.LONG_CONTEXT, "chunked", "stepwise"),
        scripted(long_window, Cause.LONG_WINDOW, "window", "full_context", needs=["window"]),
        scripted(
            float16_cache, Cause.CACHE_TYPE, "full_context", "copied_cache", needs=["float16 cache"]
        ),
        scripted(chunk_invariant, Cause.CHUNKS, "full_context", needs=["chunk_invariant"]),
        scripted(hidden_states, Cause.HIDDEN_STATES, "odd_dim", "several_sequences"),
        scripted(two_models, Cause.LIFETIME, "chunked", "own_classifier"),
        scripted(kept_logits, Cause.LIFETIME),
        scripted(use_after_close, Cause.LIFETIME),
        *(golden(name, *explained) for name, explained in LAYER_CAUSES.items()),
        *layer_scripts("conv", "conv", Cause.LAYER_STATE),
        *layer_scripts("delta", "delta_grouped_heads", Cause.LAYER_STATE),
        *layer_scripts("shared_kv", "shared_kv", Cause.SKIPPED_LAYERS),
        *layer_scripts("experts", "experts", Cause.EXPERT_GROUPS, has_state=False),
        encoded("encoder", Cause.ENCODER, "plain"),
        encoded("encoder_types", Cause.TOKEN_TYPES, "encoder"),
        encoded("encoder_epsilon", Cause.EPSILON, "encoder"),
        encoded("encoder_odd_sizes", Cause.VECTOR_TAIL, "encoder"),
        encoded("encoder_int8", Cause.STORED_TYPE, "encoder"),
        encoded("encoder_texts", Cause.PACKED_TEXTS, "encoder"),
        scripted(encoder_first_tokens, Cause.FIRST_TOKENS, "encoder_texts", needs=["encoder"]),
        scripted(
            encoder_batch_invariant,
            Cause.CHUNKS,
            "encoder_texts",
            needs=["encoder", "chunk_invariant"],
        ),
    ]
}
