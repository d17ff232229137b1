/* A whole forward pass, for any mix of sequences, in one call. Start reading at `forward`. */
#include "forward.h"

#include <math.h>
#include <string.h>

static size_t wider_input(const Runtime *runtime, const Matrix *matrix, size_t widest) {
    size_t bytes = matrix->n_panels ? linear_input_bytes(runtime, matrix) : 0;
    return bytes > widest ? bytes : widest;
}

static size_t wider_ffn_input(const Runtime *runtime, const FeedForward *ffn, size_t widest) {
    return wider_input(runtime, &ffn->gate_up, wider_input(runtime, &ffn->down, widest));
}

static size_t widest_input(const Runtime *runtime, const Model *model) {
    size_t widest = linear_input_bytes(runtime, &model->classifier);
    widest = wider_input(runtime, &model->ple_projection, widest);
    for (const Layer *it = model->layers; it < model->layers + model->shape.n_layers; it++) {
        for (int i = 0; i < it->n_qkv; i++) widest = wider_input(runtime, &it->qkv[i], widest);
        for (int i = 0; it->experts && i < model->routing.count; i++)
            widest = wider_ffn_input(runtime, &it->experts[i], widest);
        widest = wider_ffn_input(runtime, &it->ffn, wider_input(runtime, &it->wo, widest));
        widest = wider_input(runtime, &it->router, widest);
        widest = wider_input(runtime, &it->ple_gate, wider_input(runtime, &it->ple_down, widest));
    }
    return widest;
}

static size_t ple_width(const Model *m) { return padded(m->shape.n_layers * m->ple_dim); }

static bool reserve(Runtime *runtime, const Row *rows, Pass *p) {
    const Model *model = p->model;
    const Shape *shape = &model->shape;
    int last_position = 0, low_rank_width = 0;
    for (int i = 0; i < p->n; i++) {
        last_position = max_int(last_position, rows[i].position);
        if (rows[i].adapter) low_rank_width = max_int(low_rank_width, rows[i].adapter->width);
    }

    size_t n = p->n, slots = n * model->routing.used,
           row_bytes = padded(shape->dim) * sizeof(float);
    bool has_block_out = shape->post_norms || model->ple_dim || slots;
    p->input_bytes = widest_input(runtime, model);
    const ScratchPart parts[] = {
        {.pointer = &p->rows, .bytes = n * sizeof(Row)},
        {.pointer = &p->x, .bytes = n * row_bytes},
        {.pointer = &p->qkv, .bytes = n * model->qkv_width * sizeof(float)},
        {.pointer = &p->mixed, .bytes = n * model->mixed_width * sizeof(float)},
        {.pointer = &p->hidden, .bytes = n * model->hidden_width * sizeof(float)},
        {.pointer = &p->block_out, .bytes = has_block_out ? n * row_bytes : 0},
        {.pointer = &p->ple, .bytes = n * ple_width(model) * sizeof(float)},
        {.pointer = &p->prepared, .bytes = (slots ? slots : n) * p->input_bytes},
        {.pointer = &p->tiles, .bytes = n * sizeof(Tile)},
        {.pointer = &p->partials, .bytes = attention_partial_bytes(runtime, shape, last_position)},
        {.pointer = &p->adapters.low_rank, .bytes = n * low_rank_width * sizeof(float)},
        {.pointer = &p->router_logits, .bytes = n * padded(model->routing.count) * sizeof(float)},
        {.pointer = &p->choices, .bytes = slots * sizeof(Choice)},
        {.pointer = &p->slot_rows, .bytes = slots * sizeof(int)},
        {.pointer = &p->expert_out, .bytes = slots * row_bytes},
    };
    if (!scratch_divide(&runtime->shared, parts, sizeof parts / sizeof *parts)) return false;
    p->adapters.rows = low_rank_width ? p->rows : NULL, p->adapters.width = low_rank_width;
    return thread_scratch_reserve(runtime, linear_thread_bytes(shape)) &&
           thread_scratch_reserve(runtime, float_panel_bytes(shape->dim)) &&
           thread_scratch_reserve(runtime, attention_thread_bytes(shape)) &&
           thread_scratch_reserve(runtime, delta_thread_bytes(model));
}

static float *residual(const Pass *p, int row) { return p->x + row * padded(p->model->shape.dim); }

/* Run the task for each row, whose work is about so many multiply-adds. */
static void for_rows(const Pass *p, Task task, const void *job, double work) {
    parallel(p->runtime, task, job, p->n, p->n * work);
}

/* out = matrix norm(x), or the epilogue of that. The gains may be NULL. */
static Linear projection(const Pass *p, Operation operation, const Matrix *matrix,
                         const float *gains, float *out, size_t out_width) {
    return (Linear){
        .operation = operation,
        .matrix = matrix,
        .tokens = p->n,
        .x = p->x,
        .norm = gains,
        .norm_eps = p->model->shape.norm_eps,
        .epilogue = STORE,
        .out = out,
        .out_width = out_width,
        .prepared = p->prepared,
        .adapters = p->adapters,
    };
}

static void embed(const void *argument, int i, int thread) {
    const Pass *p = argument;
    size_t width = padded(p->model->shape.dim);
    float *x = residual(p, i);
    memset(x + width - PANEL, 0, PANEL * sizeof(float)); /* No later step writes the padding. */
    matrix_row(p->runtime, &p->model->embedding, p->rows[i].token, x, thread);
    for (size_t k = 0; k < width; k++) x[k] *= p->model->shape.embedding_scale;
}

static void move_row(float *rows, size_t width, int to, int from) {
    memcpy(rows + to * width, rows + from * width, width * sizeof(float));
}

/* Drop all but the rows whose logits or hidden states are wanted. */
static void keep_wanted(Pass *p) {
    int kept = 0;
    for (int i = 0; i < p->n; i++) {
        bool is_wanted = p->rows[i].wants_logits || p->rows[i].hidden_states;
        if (is_wanted && kept < i) {
            p->rows[kept] = p->rows[i];
            move_row(p->x, padded(p->model->shape.dim), kept, i);
            move_row(p->qkv, p->layer->qkv_width, kept, i);
            move_row(p->mixed, mixed_width(p->layer), kept, i);
            move_row(p->ple, ple_width(p->model), kept, i);
        }
        kept += is_wanted;
    }
    p->n = kept;
}

/* Write entry `index` of the rows' hidden states. After the last, a row wants no more of them. */
static void store_hidden_states(const Pass *p, int index) {
    const Shape *shape = &p->model->shape;
    for (int i = 0; i < p->n; i++) {
        if (!p->rows[i].hidden_states) continue;
        float *out = p->rows[i].hidden_states + (size_t)index * shape->dim;
        if (index < shape->n_layers) {
            memcpy(out, residual(p, i), shape->dim * sizeof(float));
        } else {
            float *normed = thread_scratch(p->runtime, 0); /* rmsnorm writes padding too. */
            p->runtime->floats->rmsnorm(normed, residual(p, i), p->model->final_norm, shape->dim,
                                        shape->norm_eps);
            for (int k = 0; k < shape->dim; k++) out[k] = normed[k] * shape->logit_divisor;
            p->rows[i].hidden_states = NULL;
        }
    }
}

/* qkv = (wq, wk, wv) norm(x), or whatever else the layer's mixer takes */
static void project_qkv(const Pass *p) {
    const Layer *layer = p->layer;
    float *out = p->qkv;
    for (const Matrix *matrix = layer->qkv; matrix < layer->qkv + layer->n_qkv; matrix++) {
        linear(p->runtime,
               projection(p, QKV_PROJECTION, matrix, layer->attention_norm, out, layer->qkv_width));
        out += matrix->n_panels * PANEL;
    }
}

/* The first row after `first` that goes back in its sequence, or n. */
static int next_fork(const Row *rows, int first, int n) {
    for (int i = first + 1; i < n; i++)
        if (rows[i].cache == rows[i - 1].cache && rows[i].position <= rows[i - 1].position)
            return i;
    return n;
}

/* mixed *= sigmoid(gates), which end the row of qkv */
static void gate_attention(const void *argument, int i, int thread) {
    (void)thread;
    const Pass *p = argument;
    const Layer *layer = p->layer;
    const float *gates = p->qkv + (i + 1) * layer->qkv_width - padded(layer->n_gates);
    float *out = p->mixed + i * mixed_width(layer);
    int each = layer->wo.columns / layer->n_gates;
    if (each == 1) p->runtime->floats->gated(out, out, gates, layer->n_gates, SIGMOID);
    for (int head = 0; each > 1 && head < layer->n_gates; head++) {
        float gate = sigmoid(gates[head]);
        for (int k = 0; k < each; k++) out[head * each + k] *= gate;
    }
}

/* The branches of a tree share the positions of one cache, so each is stored and read before the
 * next overwrites it. A row therefore gets the same bits as in a pass of its branch alone. */
static void attend_by_branch(Pass *p, bool drops_rows) {
    const Layer *layer = p->layer;
    Attention all = {
        .runtime = p->runtime,
        .layer = layer,
        .rows = p->rows,
        .n_rows = p->n,
        .qkv = p->qkv,
        .out = p->mixed,
        .tiles = p->tiles,
        .partials = p->partials,
        .is_stored = layer->kv_layers_back > 0,
    };
    if (drops_rows && next_fork(p->rows, 0, p->n) == p->n) {
        store_kv(&all);
        keep_wanted(p);
    }
    for (int first = 0, end; first < p->n; first = end) {
        end = next_fork(p->rows, first, p->n);
        Attention branch = all;
        branch.rows += first;
        branch.n_rows = end - first;
        branch.qkv += first * layer->qkv_width;
        branch.out += first * mixed_width(layer);
        attend(&branch);
    }
    if (layer->n_gates) for_rows(p, gate_attention, p, 8.0 * layer->wo.columns);
}

/* Compute `mixed`. Later tokens need nothing more of a row once the last cache is written, so from
 * that layer on only the wanted rows are computed. */
static void mix_tokens(Pass *p, bool is_last_cache) {
    size_t width = mixed_width(p->layer);
    for (int i = 0; p->layer->wo.columns % PANEL && i < p->n; i++) /* No mixer writes padding. */
        memset(p->mixed + (i + 1) * width - PANEL, 0, PANEL * sizeof(float));
    project_qkv(p);
    switch (p->layer->mixer) {
    case ATTENTION_MIXER: attend_by_branch(p, is_last_cache); break;
    case CONV_MIXER: short_convolution(p); break;
    case DELTA_MIXER: gated_delta_rule(p); break;
    }
    if (is_last_cache) keep_wanted(p);
}

typedef struct {
    const Pass *pass;
    const float *gains; /* may be NULL */
} BlockOutput;

static void add_block_row(const void *argument, int i, int thread) {
    (void)thread;
    const BlockOutput *job = argument;
    const Pass *p = job->pass;
    const Shape *shape = &p->model->shape;
    float *out = p->block_out + i * padded(shape->dim);
    if (job->gains) p->runtime->floats->rmsnorm(out, out, job->gains, shape->dim, shape->norm_eps);
    p->runtime->floats->axpby(residual(p, i), 1, out, shape->residual_scale, shape->dim);
}

/* x += residual_scale post_norm(block_out) */
static void add_block_out(const Pass *p, const float *post_norm) {
    for_rows(p, add_block_row, &(BlockOutput){p, post_norm}, 8.0 * p->model->shape.dim);
}

/* x += residual_scale post_norm(matrix input) */
static void add_residual(const Pass *p, Operation operation, const Matrix *matrix,
                         const float *post_norm, const float *input) {
    const Shape *shape = &p->model->shape;
    float *out = post_norm ? p->block_out : p->x;
    Linear product = projection(p, operation, matrix, NULL, out, padded(shape->dim));
    product.x = input, product.epilogue = post_norm ? STORE : ADD;
    product.scale = shape->residual_scale;
    linear(p->runtime, product);
    if (post_norm) add_block_out(p, post_norm);
}

/* x += down (activation(gate norm(x)) up norm(x)) */
static void feed_forward(const Pass *p) {
    const Layer *layer = p->layer;
    if (layer->experts) {
        mixture_of_experts(p);
        add_block_out(p, layer->ffn_post_norm);
        return;
    }
    Linear gate_up = projection(p, GATE_UP_PROJECTION, &layer->ffn.gate_up, layer->ffn_norm,
                                p->hidden, padded(layer->ffn.down.columns));
    gate_up.epilogue = layer->shape.gelu ? GEGLU : SWIGLU;
    linear(p->runtime, gate_up);
    add_residual(p, DOWN_PROJECTION, &layer->ffn.down, layer->ffn_post_norm, p->hidden);
}

/* hidden = activation(hidden) (norm(ple / sqrt(dim)) + sqrt(ple_dim) row's own) / sqrt(2) */
static void gate_layer_embedding(const void *argument, int i, int thread) {
    const Pass *p = argument;
    const Model *model = p->model;
    int size = model->ple_dim, first = (p->layer - model->layers) * size;
    const float *projected = p->ple + i * ple_width(model) + first, *own = p->rows[i].ple + first;
    float *input = thread_scratch(p->runtime, thread), *gate = p->hidden + i * padded(size);
    float shrink = 1 / sqrtf(model->shape.dim), grow = sqrtf(size), average = sqrtf(0.5f);
    memset(input + padded(size) - PANEL, 0, PANEL * sizeof(float));
    for (int k = 0; k < size; k++) input[k] = projected[k] * shrink;
    p->runtime->floats->rmsnorm(input, input, model->ple_norm, size, model->shape.norm_eps);
    for (int k = 0; k < size; k++) input[k] = (input[k] + own[k] * grow) * average;
    p->runtime->floats->gated(gate, input, gate, size, model->shape.gelu ? GELU_TANH : SILU);
}

static void add_layer_embedding(const Pass *p) {
    const Layer *layer = p->layer;
    size_t width = padded(p->model->ple_dim);
    linear(p->runtime, projection(p, EMBEDDING, &layer->ple_gate, NULL, p->hidden, width));
    for_rows(p, gate_layer_embedding, p, 16.0 * width);
    add_residual(p, EMBEDDING, &layer->ple_down, layer->ple_post_norm, p->hidden);
}

static void scale_row(const void *argument, int i, int thread) {
    (void)thread;
    const Pass *p = argument;
    float *x = residual(p, i);
    p->runtime->floats->axpby(x, *p->layer->layer_scale, x, 0, p->model->shape.dim);
}

/* logits = softcap(classifier norm(x)) */
static void classify(const Pass *p, float *logits) {
    const Model *model = p->model;
    Linear product = projection(p, CLASSIFIER, &model->classifier, model->final_norm, logits,
                                model->shape.vocab_size);
    product.adapters = (Adapters){0};
    if (model->logit_softcap) product.epilogue = SOFTCAP, product.scale = model->logit_softcap;
    linear(p->runtime, product);
}

bool forward(Runtime *runtime, const Model *model, const Row *rows, int n, float *logits) {
    const Shape *shape = &model->shape;
    Pass pass = {.runtime = runtime, .model = model, .n = n}, *p = &pass;
    if (!pool_ensure_threads(runtime->pool) || !reserve(runtime, rows, p)) return false;
    memcpy(p->rows, rows, n * sizeof(Row));
    trace_operation(runtime->settings.trace, EMBEDDING, 0, 0);
    for_rows(p, embed, p, shape->dim * PANEL);
    if (model->ple_dim)
        linear(runtime,
               projection(p, EMBEDDING, &model->ple_projection, NULL, p->ple, ple_width(model)));

    for (int index = 0; index < shape->n_layers; index++) {
        const Layer *layer = p->layer = &model->layers[index];
        store_hidden_states(p, index);
        mix_tokens(p, index == model->last_cached_layer);
        if (p->n == 0) return true;
        add_residual(p, OUTPUT_PROJECTION, &layer->wo, layer->attention_post_norm, p->mixed);
        feed_forward(p);
        if (model->ple_dim) add_layer_embedding(p);
        if (layer->layer_scale) for_rows(p, scale_row, p, shape->dim);
    }
    store_hidden_states(p, shape->n_layers);
    keep_wanted(p);
    if (p->n) classify(p, logits);
    return true;
}
