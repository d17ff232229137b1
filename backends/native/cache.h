/* The layout of one sequence's keys and values.
 *
 * A cache is (spans, n_layers, n_kv_heads) blocks, so the part in use is always a prefix. A block
 * holds SPAN positions, laid out so that attention is two ordinary products:
 *
 *   keys   (SPAN / PANEL, head_dim, PANEL)   panels whose rows are positions
 *   values (SPAN, padded head_dim)           panels whose columns are positions
 */
#pragma once
#include "sizes.h"

enum { SPAN = 128 };

static inline size_t block_floats(const Shape *shape) {
    return SPAN * (shape->head_dim + padded(shape->head_dim));
}

static inline float *block_keys(const Shape *shape, char *cache, int span, int layer, int kv_head) {
    size_t block = ((size_t)span * shape->n_layers + layer) * shape->n_kv_heads + kv_head;
    return (float *)cache + block * block_floats(shape);
}

static inline float *block_values(const Shape *shape, float *keys) {
    return keys + SPAN * shape->head_dim;
}

/* Store one head's key and value, each (head_dim), at the row's position. */
void cache_store(const Shape *shape, const Row *row, int layer, int kv_head, const float *key,
                 const float *value);
