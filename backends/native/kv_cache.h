/* The layout of one sequence's KV cache.
 *
 * A cache is a run of spans of SPAN positions, so the part in use is always a prefix. Each layer
 * has its own part of a span. For attention that is a block for each KV head, laid out so that
 * attention is two ordinary matmuls:
 *
 *   keys   (SPAN / PANEL, head_dim, PANEL)   panels whose rows are positions
 *   values (SPAN, padded head_dim)           panels whose columns are positions
 */
#pragma once
#include "kernels.h"

enum { SPAN = 128 };

static inline size_t keys_bytes(const Shape *shape) {
    return SPAN * shape->head_dim * number_bytes(shape->cache_type);
}

static inline size_t block_bytes(const Shape *shape) {
    return keys_bytes(shape) + SPAN * padded(shape->head_dim) * number_bytes(shape->cache_type);
}

static inline char *layer_cache(const Layer *layer, char *cache, int span) {
    return cache + span * layer->span_bytes + layer->cache_offset;
}

/* A block starts with its keys, and its values follow. */
static inline char *cache_block(const Layer *layer, char *cache, int span, int kv_head) {
    return layer_cache(layer, cache, span) + kv_head * block_bytes(&layer->shape);
}
