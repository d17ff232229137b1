/* The gated delta rule, always one token after another, so that no bit depends on the chunks.
 *
 * Each key head of each layer works alone, with the value heads that read it. What it takes from
 * one token is a record: its query, its key, their values, and then their alphas and betas.
 *
 *   state    (delta layers, key heads) blocks: the latest conv_taps records, and the matrices
 *   history  (delta layers, key heads, DELTA_HISTORY) records, by position modulo DELTA_HISTORY
 *
 * A matrix cannot be cut back. So to rewind, a snapshot of the state is restored and the records
 * after it are replayed, which reads no weights.
 */
#include <math.h>
#include <string.h>

#include "forward.h"

/* Sizes and offsets in floats. Each query, key and value is padded. */
typedef struct {
    int group; /* the value heads of a key head */
    size_t key, value, channels, record, matrix, block;
} Layout;

static Layout layout_of(const Model *model) {
    const DeltaShape *delta = &model->delta;
    Layout it = {.group = delta->n_value_heads / delta->n_key_heads};
    it.key = padded(delta->key_dim), it.value = padded(delta->value_dim);
    it.channels = 2 * it.key + it.group * it.value;
    it.record = it.channels + padded(2 * it.group);
    it.matrix = delta->key_dim * it.value;
    it.block = model->conv_taps * it.record + it.group * it.matrix;
    return it;
}

static size_t n_blocks(const Model *m) { return (size_t)m->n_delta_layers * m->delta.n_key_heads; }

size_t delta_state_bytes(const Model *model) {
    return model->n_delta_layers ? n_blocks(model) * layout_of(model).block * sizeof(float) : 0;
}

size_t delta_history_bytes(const Model *model) {
    if (!model->n_delta_layers) return 0;
    return n_blocks(model) * DELTA_HISTORY * layout_of(model).record * sizeof(float);
}

size_t delta_thread_bytes(const Model *model) {
    return model->n_delta_layers ? 3 * layout_of(model).record * sizeof(float) : 0;
}

/* One key head of one sequence. */
typedef struct {
    const Pass *pass;
    Layout layout;
    int index;
    float *block, *scratch;
} Head;

static float *record_at(const Head *head, int position) {
    return head->block + position % head->pass->model->conv_taps * head->layout.record;
}

/* The four parts of a row of qkv, each of which starts a panel. */
typedef struct {
    const float *qkv, *z, *alpha, *beta;
} Projections;

static Projections projections_of(const Pass *p, int row) {
    size_t heads = padded(p->model->delta.n_value_heads);
    const float *start = p->qkv + row * p->layer->qkv_width, *end = start + p->layer->qkv_width;
    return (Projections){.qkv = start,
                         .z = end - 2 * heads - mixed_width(p->layer),
                         .alpha = end - 2 * heads,
                         .beta = end - heads};
}

/* Copy a head from a row of qkv. The next row is far off, so the same part of it is prefetched. */
static void read_head(const Pass *p, float *to, const float *from, int n) {
    memcpy(to, from, n * sizeof(float));
    for (int i = 0; i < n; i += PANEL) __builtin_prefetch(from + p->layer->qkv_width + i, 0, 2);
}

static void gather_record(const Head *head, int row, float *record) {
    const Pass *p = head->pass;
    const DeltaShape *delta = &p->model->delta;
    const Layout *layout = &head->layout;
    Projections from = projections_of(p, row);
    int keys = delta->n_key_heads * delta->key_dim;
    for (int part = 0; part < 2; part++)
        read_head(p, record + part * layout->key,
                  from.qkv + part * keys + head->index * delta->key_dim, delta->key_dim);
    for (int i = 0, j = head->index; i < layout->group; i++, j += delta->n_key_heads) {
        read_head(p, record + 2 * layout->key + i * layout->value,
                  from.qkv + 2 * keys + j * delta->value_dim, delta->value_dim);
        record[layout->channels + 2 * i] = from.alpha[j];
        record[layout->channels + 2 * i + 1] = from.beta[j];
    }
}

static float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

/* mixed = norm(out) silu(z), for value head j */
static void write_output(const Head *head, int row, int j, float *out) {
    const Pass *p = head->pass;
    int size = p->model->delta.value_dim;
    float *z = out + head->layout.value;
    memset(z + head->layout.value - PANEL, 0, PANEL * sizeof(float));
    read_head(p, z, projections_of(p, row).z + j * size, size);
    p->runtime->floats->rmsnorm(out, out, p->layer->delta_norm, size, p->model->shape.norm_eps);
    p->runtime->floats->gated(out, out, z, size, SILU);
    memcpy(p->mixed + row * mixed_width(p->layer) + j * size, out, size * sizeof(float));
}

/* Update the matrices from the record at this position. A replay has no row, which is then -1. */
static void advance(const Head *head, int position, int row) {
    const Model *model = head->pass->model;
    const Layer *layer = head->pass->layer;
    const FloatKernels *floats = head->pass->runtime->floats;
    const Layout *layout = &head->layout;
    int taps = model->conv_taps, key_dim = model->delta.key_dim;
    float *qkv = head->scratch, *out = qkv + layout->channels;

    const float *inputs[MAX_CONV_TAPS];
    for (int tap = 0, at = position + 1 - taps; tap < taps; tap++, at++)
        inputs[tap] = at < 0 ? NULL : record_at(head, at);
    const float *weights = layer->conv + head->index * taps * layout->channels;
    floats->convolve(qkv, inputs, weights, layout->channels, taps, layout->channels);
    floats->gated(qkv, qkv, qkv, layout->channels, SIGMOID);
    for (size_t at = 0; at < 2 * layout->key; at += layout->key)
        floats->rmsnorm(qkv + at, qkv + at, model->delta.qk_gains + at, key_dim, 1e-6f / key_dim);

    const float *gates = record_at(head, position) + layout->channels;
    float *matrix = head->block + taps * layout->record;
    for (int i = 0, j = head->index; i < layout->group; i++, j += model->delta.n_key_heads) {
        float interval = softplus(gates[2 * i] + layer->delta_alpha_bias[j]);
        floats->delta_step(out, matrix + i * layout->matrix,
                           &(DeltaStep){.q = qkv,
                                        .k = qkv + layout->key,
                                        .v = qkv + 2 * layout->key + i * layout->value,
                                        .key_dim = key_dim,
                                        .value_dim = layout->value,
                                        .decay = expf(layer->delta_rate[j] * interval),
                                        .beta = sigmoid(gates[2 * i + 1])});
        if (row >= 0) write_output(head, row, j, out);
    }
}

/* An item is one key head of one sequence, whose rows are a tile. */
static void run_head(const void *argument, int item, int thread) {
    const Pass *p = argument;
    int n_heads = p->model->delta.n_key_heads;
    Tile tile = p->tiles[item / n_heads];
    const Recurrence *sequence = p->rows[tile.first_row].recurrence;
    Head head = {.pass = p, .layout = layout_of(p->model), .index = item % n_heads};
    size_t block = (size_t)p->layer->delta_index * n_heads + head.index;
    size_t offset = block * head.layout.block, block_bytes = head.layout.block * sizeof(float);
    size_t record = head.layout.record, record_bytes = record * sizeof(float);
    float *history = sequence->history + block * DELTA_HISTORY * record;
    head.block = sequence->state + offset, head.scratch = thread_scratch(p->runtime, thread);

    if (sequence->source_length == 0)
        memset(head.block, 0, block_bytes);
    else if (sequence->source != sequence->state)
        memcpy(head.block, sequence->source + offset, block_bytes);
    for (int at = sequence->source_length; at < p->rows[tile.first_row].position; at++) {
        memcpy(record_at(&head, at), history + at % DELTA_HISTORY * record, record_bytes);
        advance(&head, at, -1);
    }
    for (int i = tile.first_row, end = i + tile.n_rows; i < end; i++) {
        int at = p->rows[i].position;
        gather_record(&head, i, record_at(&head, at));
        if (end - i <= DELTA_HISTORY)
            memcpy(history + at % DELTA_HISTORY * record, record_at(&head, at), record_bytes);
        advance(&head, at, i);
        if (p->rows[i].snapshot) memcpy(p->rows[i].snapshot + offset, head.block, block_bytes);
    }
}

void gated_delta_rule(const Pass *p) {
    const DeltaShape *delta = &p->model->delta;
    int n_sequences = 0;
    for (int i = 0; i < p->n; i++) {
        if (p->rows[i].recurrence) p->tiles[n_sequences++] = (Tile){.first_row = i};
        p->tiles[n_sequences - 1].n_rows++;
    }
    double values = (double)delta->n_value_heads * delta->key_dim * delta->value_dim;
    double bytes = 2 * n_sequences * values * sizeof(float), work = 4 * p->n * values;
    trace_operation(p->runtime->settings.trace, DELTA_RULE, bytes, 2 * work);
    parallel(p->runtime, run_head, p, n_sequences * delta->n_key_heads, work);
}
