#include "tape.h"

#include <string.h>

#include "../../native/attention.h"
#include "projection.h"
#include "tokenwise.h"

static size_t heads_width(const Shape *shape) { return qkv_width(shape) + q_width(shape); }

static size_t layer_width(const Shape *shape) {
    return 4 * padded(shape->dim) + 3 * padded(shape->hidden_dim) + heads_width(shape);
}

Heads heads_at(float *memory, const Shape *shape, size_t tokens) {
    float *k = memory + tokens * q_width(shape);
    size_t size = tokens * kv_width(shape);
    return (Heads){memory, k, k + size, k + 2 * size};
}

LayerTape layer_tape(const Tape *tape, const Shape *shape, int layer) {
    size_t n = tape->tokens, dim = n * padded(shape->dim), hidden = n * padded(shape->hidden_dim);
    float *input = tape->layers + layer * n * layer_width(shape), *gate = input + 4 * dim;
    return (LayerTape){
        .input = input,
        .attention_input = input + dim,
        .middle = input + 2 * dim,
        .ffn_input = input + 3 * dim,
        .gate = gate,
        .up = gate + hidden,
        .hidden = gate + 2 * hidden,
        .heads = heads_at(gate + 3 * hidden, shape, n),
        .output = input + n * layer_width(shape),
    };
}

bool tape_reserve(Tape *tape, Runtime *runtime, const Shape *shape, int sequences, int time) {
    size_t n = (size_t)sequences * time, dim = padded(shape->dim);
    size_t packed = projection_shared_bytes(larger(larger(dim, shape->hidden_dim), q_width(shape)));
    size_t partials = divide_up(n, TOKEN_BLOCK) * dim * sizeof(float);
    size_t sizes[] = {
        n * (shape->n_layers * layer_width(shape) + dim) * sizeof(float),
        n * dim * sizeof(float),
        n * dim * sizeof(float),
        n * dim * sizeof(float),
        n * padded(shape->hidden_dim) * sizeof(float),
        n * heads_width(shape) * sizeof(float),
        SCORED_TOKENS * dim * sizeof(float),
        SCORED_TOKENS * padded(shape->vocab_size) * sizeof(float),
        SCORED_TOKENS * sizeof(float),
        packed > partials ? packed : partials,
    };
    void *at[10];
    if (!scratch_divide(&runtime->shared, sizes, at, 10)) return false;
    *tape = (Tape){at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], n};
    return thread_scratch_reserve(runtime, projection_thread_bytes()) &&
           thread_scratch_reserve(runtime, self_attention_thread_bytes(shape, time));
}
