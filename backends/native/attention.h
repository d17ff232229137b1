/* Causal grouped-query attention over the KV caches. */
#pragma once
#include "runtime.h"

/* Adjacent rows of one sequence, which read its keys and values together. */
typedef struct {
    int first_row, n_rows;
} Tile;

typedef struct {
    const Runtime *runtime;
    const Layer *layer;
    const Row *rows;
    int n_rows;
    float *qkv;      /* (n_rows, qkv_width) */
    float *out;      /* (n_rows, padded n_heads * head_dim) */
    Tile *tiles;     /* scratch, (n_rows) */
    float *partials; /* scratch of attention_partial_bytes */
    bool is_stored;  /* The rows' keys and values are already in their caches. */
} Attention;

static inline size_t q_width(const Shape *s) { return padded(query_features(s)); }
static inline size_t kv_width(const Shape *s) { return padded(key_features(s)); }

size_t attention_thread_bytes(const Shape *shape);
size_t attention_partial_bytes(const Runtime *runtime, const Shape *shape, int last_position);

/* These apply any bias, norm and RoPE, and may use the first head of the thread's scratch.
 * The first copies out one query. The second stores one key and value, and the third all of them.
 */
void read_query(const Attention *attention, int row, int head, float *out, int thread);
void store_row(const Attention *attention, int row, int kv_head, int thread);
void store_kv(Attention *attention);

/* Store the keys and values, unless that is done, and write `out`: each row's queries attend to
 * its sequence, up to its own position. */
void attend(Attention *attention);
