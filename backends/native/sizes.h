/* Small arithmetic on sizes. */
#pragma once
#include "api.h"

static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline int larger(int a, int b) { return a > b ? a : b; }
static inline int divide_up(int count, int unit) { return (count + unit - 1) / unit; }

/* Vectors are padded with zeros to whole panels, so that no kernel has a tail to handle. */
static inline size_t padded(int count) { return (size_t)divide_up(count, PANEL) * PANEL; }

static inline int query_features(const Shape *shape) { return shape->n_heads * shape->head_dim; }
static inline int key_features(const Shape *shape) { return shape->n_kv_heads * shape->head_dim; }

static inline size_t number_bytes(NumberType type) { return type == FLOAT32 ? 4 : 2; }
