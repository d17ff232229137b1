/* The training pass: forward through the layers, the loss, and back again. */
#include <string.h>

#include "../../native/sizes.h"
#include "projection.h"
#include "tape.h"
#include "tokenwise.h"

typedef struct {
    const Runtime *runtime;
    const Learner *learner;
    const Shape *shape;
    Tape tape;
    int sequences, time, tokens;
} Pass;

typedef struct {
    Norm attention_norm, ffn_norm;
    Projection wq, wk, wv, wo, gate, up, down;
} Block;

static Norm norm_at(const Pass *p, size_t offset) {
    return (Norm){p->learner->parameters + offset, p->learner->gradients + offset, p->shape->dim,
                  p->shape->norm_eps};
}

static Projection matrix_at(const Pass *p, size_t offset, int outputs, int inputs) {
    return (Projection){
        .runtime = p->runtime,
        .kernels = p->learner->bf16 ? p->runtime->bf16 : &p->runtime->training->matrices,
        .scratch = p->tape.shared,
        .weights = p->learner->parameters + offset,
        .gradient = p->learner->gradients + offset,
        .outputs = outputs,
        .inputs = inputs,
    };
}

static Block block_of(const Pass *p, int layer) {
    const LayerOffsets *at = &p->learner->layers[layer];
    int dim = p->shape->dim, hidden = p->shape->hidden_dim;
    int q = p->shape->n_heads * p->shape->head_dim, kv = p->shape->n_kv_heads * p->shape->head_dim;
    return (Block){
        .attention_norm = norm_at(p, at->attention_norm),
        .ffn_norm = norm_at(p, at->ffn_norm),
        .wq = matrix_at(p, at->wq, q, dim),
        .wk = matrix_at(p, at->wk, kv, dim),
        .wv = matrix_at(p, at->wv, kv, dim),
        .wo = matrix_at(p, at->wo, dim, q),
        .gate = matrix_at(p, at->gate, hidden, dim),
        .up = matrix_at(p, at->up, hidden, dim),
        .down = matrix_at(p, at->down, dim, hidden),
    };
}

static void layer_forward(const Pass *p, int layer) {
    const Runtime *runtime = p->runtime;
    Block w = block_of(p, layer);
    LayerTape t = layer_tape(&p->tape, p->shape, layer);
    int n = p->tokens;

    normalize(runtime, w.attention_norm, n, t.input, t.attention_input);
    project(w.wq, n, t.attention_input, NULL, t.heads.q);
    project(w.wk, n, t.attention_input, NULL, t.heads.k);
    project(w.wv, n, t.attention_input, NULL, t.heads.v);
    self_attend(&(SelfAttention){runtime, p->learner, p->sequences, p->time, t.heads, {0}});
    project(w.wo, n, t.heads.out, t.input, t.middle);

    normalize(runtime, w.ffn_norm, n, t.middle, t.ffn_input);
    project(w.gate, n, t.ffn_input, NULL, t.gate);
    project(w.up, n, t.ffn_input, NULL, t.up);
    apply_gate(runtime, n, p->shape->hidden_dim, t.gate, t.up, t.hidden);
    project(w.down, n, t.hidden, t.middle, t.output);
}

/* d_stream comes in as the gradient of the layer's output, and leaves as that of its input. */
static void layer_backward(const Pass *p, int layer) {
    const Runtime *runtime = p->runtime;
    Block w = block_of(p, layer);
    LayerTape t = layer_tape(&p->tape, p->shape, layer);
    Heads d = heads_at(p->tape.d_heads, p->shape, p->tokens);
    float *d_stream = p->tape.d_stream, *d_normed = p->tape.d_normed, *shared = p->tape.shared;
    int n = p->tokens;

    project_backward(w.down, n, t.hidden, d_stream, p->tape.d_hidden, false);
    apply_gate_backward(runtime, n, p->shape->hidden_dim, t.gate, t.up, p->tape.d_hidden);
    project_backward(w.gate, n, t.ffn_input, t.gate, d_normed, false);
    project_backward(w.up, n, t.ffn_input, t.up, d_normed, true);
    normalize_backward(runtime, w.ffn_norm, n, t.middle, d_normed, d_stream, shared);

    project_backward(w.wo, n, t.heads.out, d_stream, d.out, false);
    self_attend_backward(&(SelfAttention){runtime, p->learner, p->sequences, p->time, t.heads, d});
    project_backward(w.wq, n, t.attention_input, d.q, d_normed, false);
    project_backward(w.wk, n, t.attention_input, d.k, d_normed, true);
    project_backward(w.wv, n, t.attention_input, d.v, d_normed, true);
    normalize_backward(runtime, w.attention_norm, n, t.input, d_normed, d_stream, shared);
}

/* The classifier, the loss and their gradients, on chunks of the tokens that have a target. */
static double score(const Pass *p, const int32_t *targets, bool backward, float weight) {
    const Tape *tape = &p->tape;
    Projection w = matrix_at(p, p->learner->classifier, p->shape->vocab_size, p->shape->dim);
    size_t dim = padded(p->shape->dim), row_bytes = dim * sizeof(float);
    double total = 0;
    for (int next = 0; next < p->tokens;) {
        int32_t chosen[SCORED_TOKENS], wanted[SCORED_TOKENS], n = 0;
        for (; next < p->tokens && n < SCORED_TOKENS; next++) {
            if (targets[next] < 0) continue;
            memcpy(tape->scored + n * dim, tape->normed + next * dim, row_bytes);
            chosen[n] = next;
            wanted[n++] = targets[next];
        }
        if (n == 0) break;
        project(w, n, tape->scored, NULL, tape->logits);
        cross_entropy(p->runtime, n, w.outputs, tape->logits, wanted, weight, tape->losses);
        for (int i = 0; i < n; i++) total += tape->losses[i];
        if (!backward) continue;
        project_backward(w, n, tape->scored, tape->logits, tape->scored, false);
        for (int i = 0; i < n; i++)
            memcpy(tape->d_normed + chosen[i] * dim, tape->scored + i * dim, row_bytes);
    }
    return total;
}

bool learn(Runtime *runtime, const Learner *learner, const int32_t *tokens, const int32_t *targets,
           int sequences, int time, bool backward, float weight, double *loss) {
    const Shape *shape = &learner->shape;
    Pass p = {runtime, learner, shape, {0}, sequences, time, sequences * time};
    if (!pool_revive(runtime->pool) || !tape_reserve(&p.tape, runtime, shape, sequences, time))
        return false;
    Projection embedding = matrix_at(&p, learner->embedding, shape->vocab_size, shape->dim);
    Norm final_norm = norm_at(&p, learner->final_norm);
    float *first = layer_tape(&p.tape, shape, 0).input;
    float *last = layer_tape(&p.tape, shape, shape->n_layers - 1).output;
    size_t dim = shape->dim, width = padded(dim), stream_bytes = p.tokens * width * sizeof(float);

    memset(first, 0, stream_bytes);
    for (int i = 0; i < p.tokens; i++)
        memcpy(first + i * width, embedding.weights + tokens[i] * dim, dim * sizeof(float));
    for (int layer = 0; layer < shape->n_layers; layer++) layer_forward(&p, layer);
    normalize(runtime, final_norm, p.tokens, last, p.tape.normed);

    memset(p.tape.d_normed, 0, stream_bytes);
    *loss = score(&p, targets, backward, weight);
    if (!backward) return true;

    memset(p.tape.d_stream, 0, stream_bytes);
    normalize_backward(runtime, final_norm, p.tokens, last, p.tape.d_normed, p.tape.d_stream,
                       p.tape.shared);
    for (int layer = shape->n_layers - 1; layer >= 0; layer--) layer_backward(&p, layer);
    for (int i = 0; i < p.tokens; i++)
        runtime->training->add(embedding.gradient + tokens[i] * dim, p.tape.d_stream + i * width,
                               dim);
    return true;
}
