/* The training pass: forward through the layers, the loss, and back again.
 *
 * Each sequence is filled out to whole panels with tokens that have no embedding and no target.
 * They come last, so no real token sees them, and their gradients are zero. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "projection.h"
#include "tape.h"
#include "tokenwise.h"

typedef struct {
    const Runtime *runtime;
    const TrainingModel *model;
    const Shape *shape;
    Tape tape;
    const int32_t *tokens, *targets; /* (sequences, time) */
    int sequences, time;
    int sequence_panels, panels;
} Pass;

typedef struct {
    Norm attention_norm, ffn_norm;
    Projection qkv[3], wo, gate_up[2], down;
} Block;

/* Of the tokens or the targets: the one in this lane, or -1 past the end of a sequence. */
static int32_t id_at(const Pass *p, const int32_t *ids, int panel, int lane) {
    int position = panel % p->sequence_panels * PANEL + lane;
    return position < p->time ? ids[panel / p->sequence_panels * p->time + position] : -1;
}

static Norm norm_at(const Pass *p, size_t offset) {
    float epsilon = fmaxf(p->shape->norm_eps, FLT_MIN); /* padding has a length of zero */
    return (Norm){.gains = p->model->parameters + offset,
                  .gradient = p->model->gradients + offset,
                  .width = p->shape->dim,
                  .epsilon = epsilon};
}

static Projection matrix_at(const Pass *p, size_t offset, int outputs, int inputs) {
    return (Projection){
        .runtime = p->runtime,
        .kernels = p->model->bf16 ? p->runtime->bf16 : &p->runtime->training->matrices,
        .scratch = p->tape.shared,
        .weights = p->model->parameters + offset,
        .gradient = p->model->gradients + offset,
        .outputs = outputs,
        .inputs = inputs,
    };
}

static Block block_of(const Pass *p, int layer) {
    const LayerOffsets *at = &p->model->layers[layer];
    int dim = p->shape->dim, hidden = p->shape->hidden_dim;
    int q = query_features(p->shape), kv = key_features(p->shape);
    return (Block){
        .attention_norm = norm_at(p, at->attention_norm),
        .ffn_norm = norm_at(p, at->ffn_norm),
        .qkv = {matrix_at(p, at->wq, q, dim), matrix_at(p, at->wk, kv, dim),
                matrix_at(p, at->wv, kv, dim)},
        .wo = matrix_at(p, at->wo, dim, q),
        .gate_up = {matrix_at(p, at->gate, hidden, dim), matrix_at(p, at->up, hidden, dim)},
        .down = matrix_at(p, at->down, dim, hidden),
    };
}

static SelfAttention attention_of(const Pass *p, Heads values) {
    return (SelfAttention){
        .runtime = p->runtime,
        .model = p->model,
        .sequences = p->sequences,
        .panels = p->sequence_panels,
        .values = values,
    };
}

static void layer_forward(const Pass *p, int layer) {
    const Runtime *runtime = p->runtime;
    Block w = block_of(p, layer);
    LayerTape t = layer_tape(&p->tape, p->shape, layer);
    int n = p->panels;

    normalize(runtime, w.attention_norm, n, t.input, t.attention_input);
    project(w.qkv, 3, n, t.attention_input, NULL, (float *[]){t.heads.q, t.heads.k, t.heads.v});
    SelfAttention attention = attention_of(p, t.heads);
    self_attend(&attention);
    project(&w.wo, 1, n, t.heads.out, t.input, &t.middle);

    normalize(runtime, w.ffn_norm, n, t.middle, t.ffn_input);
    project(w.gate_up, 2, n, t.ffn_input, NULL, (float *[]){t.gate, t.up});
    apply_gate(runtime, n, p->shape->hidden_dim, t.gate, t.up, t.hidden);
    project(&w.down, 1, n, t.hidden, t.middle, &t.output);
}

/* d_stream comes in as the gradient of the layer's output, and leaves as that of its input. */
static void layer_backward(const Pass *p, int layer) {
    const Runtime *runtime = p->runtime;
    Block w = block_of(p, layer);
    LayerTape t = layer_tape(&p->tape, p->shape, layer);
    Heads d = heads_at(p->tape.d_heads, p->shape, p->tape.tokens);
    float *d_stream = p->tape.d_stream, *d_normed = p->tape.d_normed, *shared = p->tape.shared;
    int n = p->panels;

    project_backward(&w.down, 1, n, t.hidden, &d_stream, p->tape.d_hidden);
    apply_gate_backward(runtime, n, p->shape->hidden_dim, t.gate, t.up, p->tape.d_hidden);
    project_backward(w.gate_up, 2, n, t.ffn_input, (float *[]){t.gate, t.up}, d_normed);
    normalize_backward(runtime, w.ffn_norm, n, t.middle, d_normed, d_stream, shared);

    project_backward(&w.wo, 1, n, t.heads.out, &d_stream, d.out);
    SelfAttention attention = attention_of(p, t.heads);
    attention.gradients = d;
    self_attend_backward(&attention);
    project_backward(w.qkv, 3, n, t.attention_input, (float *[]){d.q, d.k, d.v}, d_normed);
    normalize_backward(runtime, w.attention_norm, n, t.input, d_normed, d_stream, shared);
}

/* False if the panel has no target. */
static bool read_targets(const Pass *p, int panel, int32_t targets[PANEL]) {
    bool any = false;
    for (int lane = 0; lane < PANEL; lane++)
        any |= (targets[lane] = id_at(p, p->targets, panel, lane)) >= 0;
    return any;
}

/* The classifier, the loss and their gradients, on chunks of the panels that have a target. */
static double score(const Pass *p, bool backward, float weight) {
    const Tape *tape = &p->tape;
    Projection w = matrix_at(p, p->model->classifier, p->shape->vocab_size, p->shape->dim);
    size_t size = (size_t)p->shape->dim * PANEL, bytes = size * sizeof(float);
    double total = 0;
    for (int next = 0; next < p->panels;) {
        int32_t chosen[SCORED_PANELS], targets[SCORED_PANELS * PANEL];
        float losses[SCORED_PANELS * PANEL];
        int n = 0;
        for (; next < p->panels && n < SCORED_PANELS; next++) {
            if (!read_targets(p, next, targets + n * PANEL)) continue;
            memcpy(tape->scored + n * size, tape->normed + next * size, bytes);
            chosen[n++] = next;
        }
        if (n == 0) break;
        project(&w, 1, n, tape->scored, NULL, &tape->logits);
        cross_entropy(p->runtime, n, w.outputs, tape->logits, targets, weight, losses);
        for (int i = 0; i < n * PANEL; i++) total += losses[i];
        if (!backward) continue;
        project_backward(&w, 1, n, tape->scored, &tape->logits, tape->scored);
        for (int i = 0; i < n; i++)
            memcpy(tape->d_normed + chosen[i] * size, tape->scored + i * size, bytes);
    }
    return total;
}

static void embed(const Pass *p, float *stream) {
    const float *table = p->model->parameters + p->model->embedding;
    size_t dim = p->shape->dim;
    for (int panel = 0; panel < p->panels; panel++, stream += dim * PANEL)
        for (int lane = 0; lane < PANEL; lane++) {
            int32_t token = id_at(p, p->tokens, panel, lane);
            for (size_t i = 0; i < dim; i++)
                stream[i * PANEL + lane] = token < 0 ? 0 : table[token * dim + i];
        }
}

static void embed_backward(const Pass *p, const float *d_stream) {
    float *gradient = p->model->gradients + p->model->embedding;
    size_t dim = p->shape->dim;
    for (int panel = 0; panel < p->panels; panel++, d_stream += dim * PANEL)
        for (int lane = 0; lane < PANEL; lane++) {
            int32_t token = id_at(p, p->tokens, panel, lane);
            for (size_t i = 0; token >= 0 && i < dim; i++)
                gradient[token * dim + i] += d_stream[i * PANEL + lane];
        }
}

bool train_pass(Runtime *runtime, const TrainingModel *model, const int32_t *tokens,
                const int32_t *targets, int sequences, int time, bool backward, float weight,
                double *loss) {
    const Shape *shape = &model->shape;
    int panels = divide_up(time, PANEL);
    Pass p = {
        .runtime = runtime,
        .model = model,
        .shape = shape,
        .tokens = tokens,
        .targets = targets,
        .sequences = sequences,
        .time = time,
        .sequence_panels = panels,
        .panels = sequences * panels,
    };
    if (!pool_revive(runtime->pool) || !tape_reserve(&p.tape, runtime, shape, sequences, panels))
        return false;
    Norm final_norm = norm_at(&p, model->final_norm);
    float *last = layer_tape(&p.tape, shape, shape->n_layers - 1).output;
    size_t stream_bytes = p.tape.tokens * shape->dim * sizeof(float);

    embed(&p, layer_tape(&p.tape, shape, 0).input);
    for (int layer = 0; layer < shape->n_layers; layer++) layer_forward(&p, layer);
    normalize(runtime, final_norm, p.panels, last, p.tape.normed);

    memset(p.tape.d_normed, 0, stream_bytes);
    *loss = score(&p, backward, weight);
    if (!backward) return true;

    memset(p.tape.d_stream, 0, stream_bytes);
    normalize_backward(runtime, final_norm, p.panels, last, p.tape.d_normed, p.tape.d_stream,
                       p.tape.shared);
    for (int layer = shape->n_layers - 1; layer >= 0; layer--) layer_backward(&p, layer);
    embed_backward(&p, p.tape.d_stream);
    return true;
}
