#include "cache.h"

#include <string.h>

size_t cache_bytes(const Shape *shape, int positions) {
    size_t blocks = (size_t)divide_up(positions, SPAN) * shape->n_layers * shape->n_kv_heads;
    return blocks * block_floats(shape) * sizeof(float);
}

void cache_store(const Shape *shape, const Row *row, int layer, int kv_head, const float *key,
                 const float *value) {
    int head_dim = shape->head_dim, slot = row->position % SPAN;
    float *keys = block_keys(shape, row->cache, row->position / SPAN, layer, kv_head);
    float *lane = keys + slot / PANEL * PANEL * head_dim + slot % PANEL;
    for (int i = 0; i < head_dim; i++) lane[i * PANEL] = key[i];
    memcpy(block_values(shape, keys) + slot * padded(head_dim), value, head_dim * sizeof(float));
}
