#include "attention.h"

#include <math.h>
#include <string.h>

#include "../../native/attention.h"
#include "projection.h"

enum { QUERIES = 32 }; /* in a block */

/* One KV head of one sequence: a thread's item, and its scratch memory. */
typedef struct {
    const SelfAttention *job;
    const Shape *shape;
    size_t first_token, stride; /* stride: of the matrices that have a column for each position */
    int kv_head, group, head_dim, time;
    float *keys_by_position, *values_by_position; /* panels whose rows are positions */
    float *keys_by_feature, *values_by_feature;   /* panels whose columns are positions */
    float *d_keys, *d_values;                     /* (head_dim, stride) */
    float *weights, *d_weights;                   /* (QUERIES, stride) */
    float *block;                                 /* (QUERIES, padded head_dim), or its transpose */
} Item;

static size_t position_stride(int time) {
    return padded(time) | PANEL; /* spreads over cache sets */
}

size_t self_attention_thread_bytes(const Shape *shape, int time) {
    size_t width = padded(shape->head_dim);
    return ((6 * width + 2 * QUERIES) * position_stride(time) + QUERIES * width) * sizeof(float);
}

static Item item_of(const SelfAttention *job, int index, int thread) {
    const Shape *shape = &job->learner->shape;
    size_t stride = position_stride(job->time), size = padded(shape->head_dim) * stride;
    float *at = thread_scratch(job->runtime, thread), *rest = at + 6 * size;
    return (Item){job,
                  shape,
                  (size_t)(index / shape->n_kv_heads) * job->time,
                  stride,
                  index % shape->n_kv_heads,
                  shape->n_heads / shape->n_kv_heads,
                  shape->head_dim,
                  job->time,
                  at,
                  at + size,
                  at + 2 * size,
                  at + 3 * size,
                  at + 4 * size,
                  at + 5 * size,
                  rest,
                  rest + QUERIES * stride,
                  rest + 2 * QUERIES * stride};
}

static float *kv_head_in(const Item *item, float *activation) {
    return activation + item->first_token * kv_width(item->shape) + item->kv_head * item->head_dim;
}

static float *head_in(const Item *item, float *activation, int head, int position) {
    return activation + (item->first_token + position) * q_width(item->shape) +
           (item->kv_head * item->group + head) * item->head_dim;
}

/* to (columns, rows) = from (rows, columns) */
static void transpose(const Item *item, float *to, size_t to_stride, const float *from,
                      size_t stride, int rows, int columns) {
    item->job->runtime->training->matrices.pack_rows(to, to_stride,
                                                     (Operand){from, stride, columns, rows, true});
}

static void pack_by_position(const Item *item, float *panels, float *activation) {
    item->job->runtime->training->matrices.pack_panels(
        panels, (Operand){kv_head_in(item, activation), kv_width(item->shape), item->time,
                          item->head_dim, false});
}

static void pack_by_feature(const Item *item, float *panels, float *activation) {
    item->job->runtime->training->matrices.pack_panels(
        panels, (Operand){kv_head_in(item, activation), kv_width(item->shape), item->head_dim,
                          item->time, true});
}

/* RoPE, with the scores' scale folded into the queries. Its gradient turns the other way. */
static void rotate(const Item *item, Heads heads, const float *sines) {
    const FloatKernels *floats = item->job->runtime->floats;
    int head_dim = item->head_dim;
    for (int position = 0; position < item->time; position++) {
        const float *cos = item->job->learner->rope_cos + (size_t)position * (head_dim / 2);
        const float *sin = sines + (size_t)position * (head_dim / 2);
        floats->rope(kv_head_in(item, heads.k) + position * kv_width(item->shape), cos, sin,
                     head_dim, 1);
        for (int head = 0; head < item->group; head++)
            floats->rope(head_in(item, heads.q, head, position), cos, sin, head_dim,
                         1 / sqrtf(head_dim));
    }
}

/* The queries from `first` on: out (rows, positions so far) = x times each key or value. */
static void against_positions(const Item *item, float *out, const float *x, const float *panels,
                              int first, int rows) {
    Product product = packed_product(out, item->stride, x, q_width(item->shape), rows, panels,
                                     divide_up(first + rows, PANEL), item->head_dim);
    item->job->runtime->floats->product(&product);
}

/* out (rows, head_dim) = the keys or values so far, summed with these weights. */
static void sum_positions(const Item *item, float *out, const float *weights, const float *panels,
                          int first, int rows) {
    size_t width = padded(item->head_dim);
    Product product = packed_product(item->block, width, weights, item->stride, rows, panels,
                                     width / PANEL, item->time);
    product.depth = first + rows;
    item->job->runtime->floats->product(&product);
    for (int row = 0; row < rows; row++)
        memcpy(out + row * q_width(item->shape), item->block + row * width,
               item->head_dim * sizeof(float));
}

/* total (head_dim, positions so far) += the rows of x, summed with each position's weights. */
static void sum_queries(const Item *item, float *total, const float *weights, const float *x,
                        int first, int rows) {
    transpose(item, item->block, QUERIES, x, q_width(item->shape), rows, item->head_dim);
    Product product = packed_product(total, item->stride, item->block, QUERIES, item->head_dim,
                                     weights, divide_up(first + rows, PANEL), rows);
    product.panel_bytes = PANEL * sizeof(float);
    product.column_bytes = item->stride * sizeof(float);
    product.resume = true;
    item->job->runtime->floats->product(&product);
}

static void compute_weights(const Item *item, const float *queries, int first, int rows) {
    const FloatKernels *floats = item->job->runtime->floats;
    against_positions(item, item->weights, queries, item->keys_by_position, first, rows);
    for (int row = 0; row < rows; row++) {
        float *weights = item->weights + row * item->stride;
        Softmax softmax = floats->softmax(weights, first + row + 1, padded(first + rows));
        floats->blend(weights, 0, weights, 1 / softmax.sum, first + row + 1);
    }
}

static void forward_item(const void *argument, int index, int thread) {
    Item item = item_of(argument, index, thread);
    Heads heads = item.job->values;
    rotate(&item, heads, item.job->learner->rope_sin);
    pack_by_position(&item, item.keys_by_position, heads.k);
    pack_by_feature(&item, item.values_by_feature, heads.v);
    for (int head = 0; head < item.group; head++)
        for (int first = 0; first < item.time; first += QUERIES) {
            int rows = smaller(QUERIES, item.time - first);
            compute_weights(&item, head_in(&item, heads.q, head, first), first, rows);
            sum_positions(&item, head_in(&item, heads.out, head, first), item.weights,
                          item.values_by_feature, first, rows);
        }
}

static void backward_item(const void *argument, int index, int thread) {
    Item item = item_of(argument, index, thread);
    Heads heads = item.job->values, d = item.job->gradients;
    size_t width = kv_width(item.shape);
    pack_by_position(&item, item.keys_by_position, heads.k);
    pack_by_position(&item, item.values_by_position, heads.v);
    pack_by_feature(&item, item.keys_by_feature, heads.k);
    memset(item.d_keys, 0, item.head_dim * item.stride * sizeof(float));
    memset(item.d_values, 0, item.head_dim * item.stride * sizeof(float));

    for (int head = 0; head < item.group; head++)
        for (int first = 0; first < item.time; first += QUERIES) {
            int rows = smaller(QUERIES, item.time - first);
            const float *queries = head_in(&item, heads.q, head, first);
            const float *d_out = head_in(&item, d.out, head, first);
            compute_weights(&item, queries, first, rows);
            sum_queries(&item, item.d_values, item.weights, d_out, first, rows);
            against_positions(&item, item.d_weights, d_out, item.values_by_position, first, rows);
            for (int row = 0; row < rows; row++) /* d_weights becomes the scores' gradient */
                item.job->runtime->training->softmax_backward(item.d_weights + row * item.stride,
                                                              item.weights + row * item.stride,
                                                              padded(first + rows));
            sum_queries(&item, item.d_keys, item.d_weights, queries, first, rows);
            sum_positions(&item, head_in(&item, d.q, head, first), item.d_weights,
                          item.keys_by_feature, first, rows);
        }

    transpose(&item, kv_head_in(&item, d.k), width, item.d_keys, item.stride, item.head_dim,
              item.time);
    transpose(&item, kv_head_in(&item, d.v), width, item.d_values, item.stride, item.head_dim,
              item.time);
    rotate(&item, d, item.job->learner->rope_negated_sin);
}

static void for_each_kv_head(const SelfAttention *job, Task task) {
    const Shape *shape = &job->learner->shape;
    double work = (double)job->sequences * job->time * job->time * q_width(shape);
    parallel(job->runtime, task, job, job->sequences * shape->n_kv_heads, work);
}

void self_attend(const SelfAttention *attention) { for_each_kv_head(attention, forward_item); }
void self_attend_backward(const SelfAttention *attention) {
    for_each_kv_head(attention, backward_item);
}
