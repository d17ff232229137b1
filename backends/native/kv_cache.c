/* Apply biases, QK norms and RoPE to the outputs of wq, wk and wv, and fill the KV cache. */
#include <string.h>

#include "attention.h"
#include "kv_cache.h"

/* Store one head's key and value, each (head_dim), at the row's position. */
static void cache_store(const FloatKernels *floats, const Layer *layer, const Row *row, int kv_head,
                        const float *key, const float *value) {
    const Shape *shape = &layer->shape;
    int head_dim = shape->head_dim, slot = row->position % SPAN;
    size_t size = number_bytes(shape->cache_type);
    char *keys = cache_block(layer, row->cache, row->position / SPAN, kv_head);
    char *lane = keys + (slot / PANEL * PANEL * head_dim + slot % PANEL) * size;
    char *values = keys + keys_bytes(shape) + slot * padded(head_dim) * size;
    if (shape->cache_type == FLOAT16) {
        floats->to_f16((uint16_t *)lane, PANEL, key, head_dim);
        floats->to_f16((uint16_t *)values, 1, value, head_dim);
    } else {
        for (int i = 0; i < head_dim; i++) ((float *)lane)[i * PANEL] = key[i];
        memcpy(values, value, head_dim * sizeof(float));
    }
}

/* What differs between a query head and a key head. */
typedef struct {
    const float *bias, *gains;
    float scale;
} HeadParams;

static void add_bias(const Shape *shape, float *head, const float *bias, int index) {
    for (int i = 0; bias && i < shape->head_dim; i++) head[i] += bias[index * shape->head_dim + i];
}

/* Heads lie side by side, so the norm works on a padded copy. */
static void normalise(const Attention *attention, float *head, const float *gains, int thread) {
    const Shape *shape = &attention->layer->shape;
    int n = shape->head_dim;
    float *copy = thread_scratch(attention->runtime, thread);
    memset(copy + padded(n) - PANEL, 0, PANEL * sizeof(float));
    memcpy(copy, head, n * sizeof(float));
    attention->runtime->floats->rmsnorm(copy, copy, gains, n, shape->norm_eps);
    memcpy(head, copy, n * sizeof(float));
}

static void bias_norm_rope(const Attention *attention, HeadParams params, float *head, int index,
                           int position, int thread) {
    const Layer *layer = attention->layer;
    int n = attention->layer->shape.head_dim;
    size_t angles = (size_t)position * layer->rope_stride;
    add_bias(&attention->layer->shape, head, params.bias, index);
    if (params.gains) normalise(attention, head, params.gains, thread);
    if (layer->rope_cos)
        attention->runtime->floats->rope(head, layer->rope_cos + angles, layer->rope_sin + angles,
                                         n, params.scale);
    else
        for (int i = 0; i < n; i++) head[i] *= params.scale;
}

void read_query(const Attention *attention, int row, int head, float *out, int thread) {
    const Shape *shape = &attention->layer->shape;
    const Layer *layer = attention->layer;
    HeadParams params = {
        .bias = layer->wq_bias, .gains = layer->q_norm, .scale = shape->score_scale};
    memcpy(out, attention->qkv + row * layer->qkv_width + head * shape->head_dim,
           shape->head_dim * sizeof(float));
    bias_norm_rope(attention, params, out, head, attention->rows[row].position, thread);
}

void store_row(const Attention *attention, int row, int kv_head, int thread) {
    const Shape *shape = &attention->layer->shape;
    const Layer *layer = attention->layer;
    HeadParams params = {.bias = layer->wk_bias, .gains = layer->k_norm, .scale = 1};
    float *key =
        attention->qkv + row * layer->qkv_width + q_width(shape) + kv_head * shape->head_dim;
    float *value = key + kv_width(shape);
    bias_norm_rope(attention, params, key, kv_head, attention->rows[row].position, thread);
    add_bias(shape, value, layer->wv_bias, kv_head);
    if (layer->v_norm) normalise(attention, value, layer->v_norm, thread);
    cache_store(attention->runtime->floats, layer, &attention->rows[row], kv_head, key, value);
}

/* An item is one KV head of PANEL rows, whose keys share their cache lines. */
static void store_panel(const void *argument, int item, int thread) {
    const Attention *attention = argument;
    int panels = ceil_div(attention->n_rows, PANEL), first = item % panels * PANEL;
    for (int row = first; row < min_int(first + PANEL, attention->n_rows); row++)
        store_row(attention, row, item / panels, thread);
}

void store_kv(Attention *attention) {
    const Shape *shape = &attention->layer->shape;
    int items = ceil_div(attention->n_rows, PANEL) * shape->n_kv_heads;
    double work = 128.0 * attention->n_rows * kv_width(shape); /* a cache line for each key value */
    trace_operation(attention->runtime->settings.trace, ATTENTION, 0, 0);
    parallel(attention->runtime, store_panel, attention, items, work);
    attention->is_stored = true;
}
