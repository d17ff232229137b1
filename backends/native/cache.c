#include "cache.h"

#include <string.h>

size_t cache_bytes(const Shape *shape, int positions) {
    size_t blocks = (size_t)divide_up(positions, SPAN) * shape->n_layers * shape->n_kv_heads;
    return blocks * block_bytes(shape);
}

void cache_store(const FloatKernels *floats, const Shape *shape, const Row *row, int layer,
                 int kv_head, const float *key, const float *value) {
    int head_dim = shape->head_dim, slot = row->position % SPAN;
    size_t size = number_bytes(shape->cache_type);
    char *keys = cache_block(shape, row->cache, row->position / SPAN, layer, kv_head);
    char *lane = keys + (slot / PANEL * PANEL * head_dim + slot % PANEL) * size;
    char *values = keys + keys_bytes(shape) + slot * padded(head_dim) * size;
    if (shape->cache_type == FLOAT16) {
        floats->narrow((uint16_t *)lane, PANEL, key, head_dim);
        floats->narrow((uint16_t *)values, 1, value, head_dim);
    } else {
        for (int i = 0; i < head_dim; i++) ((float *)lane)[i * PANEL] = key[i];
        memcpy(values, value, head_dim * sizeof(float));
    }
}
