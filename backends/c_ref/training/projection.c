#include "projection.h"

#include <string.h>

#include "../../native/sizes.h"
#include "transpose.h"

/* Blocks that fit a core's second-level cache. */
enum { ITEM_PANELS = 4, ITEM_WIDTH = ITEM_PANELS * PANEL, DEPTH = 512, ITEM_ROWS = 48 };
enum { TRANSPOSED_STRIDE = DEPTH + PANEL }; /* not a power of two, which would crowd cache sets */

size_t projection_thread_bytes(void) {
    return (TRANSPOSED_STRIDE + ITEM_ROWS) * ITEM_WIDTH * sizeof(float);
}
size_t projection_shared_bytes(int inputs) { return DEPTH * padded(inputs) * sizeof(float); }

static int even_block(int total) { return divide_up(total, divide_up(total, DEPTH)); }

/* out (tokens, n) = base + in (tokens, depth) times the weights, taken one way or the other. */
typedef struct {
    const Runtime *runtime;
    const float *weights, *in, *base;
    float *out;
    bool backward;
    int tokens, depth, n, items;
} Apply;

static void apply_item(const void *argument, int item, int thread) {
    const Apply *job = argument;
    int64_t all_panels = divide_up(job->n, PANEL);
    int first = (int)(all_panels * item / job->items) * PANEL;
    int width = (int)(all_panels * (item + 1) / job->items) * PANEL - first;
    int n = smaller(width, job->n - first), block = even_block(job->depth);
    size_t stride = padded(job->n);
    float *packed = thread_scratch(job->runtime, thread);

    if (job->base && job->base != job->out)
        for (int t = 0; t < job->tokens; t++)
            memcpy(job->out + t * stride + first, job->base + t * stride + first,
                   width * sizeof(float));
    for (int k = 0; k < job->depth; k += block) {
        int depth = smaller(block, job->depth - k);
        if (job->backward)
            pack_columns(packed, job->weights + (size_t)k * job->n + first, job->n, depth, n);
        else
            pack_rows(packed, job->weights + (size_t)first * job->depth + k, job->depth, depth, n);
        Product product = packed_product(job->out + first, stride, job->in + k, padded(job->depth),
                                         job->tokens, packed, width / PANEL, depth);
        product.resume = job->base || k > 0;
        job->runtime->floats->product(&product);
    }
}

static void apply(Apply job) {
    double work = (double)job.tokens * job.depth * job.n;
    int panels = divide_up(job.n, PANEL), threads = threads_for(job.runtime, work);
    job.items = smaller(panels, divide_up(panels, ITEM_PANELS * threads) * threads);
    parallel(job.runtime, apply_item, &job, job.items, work);
}

void project(const Runtime *runtime, Projection w, int tokens, const float *x, const float *base,
             float *y) {
    apply((Apply){runtime, w.weights, x, base, y, false, tokens, w.inputs, w.outputs, 0});
}

/* The weights' gradient over one block of tokens, which are the depth of this product. */
typedef struct {
    const Runtime *runtime;
    Projection w;
    const float *x, *dy;
    float *packed_x;
    int tokens;
} Outer;

static void pack_inputs(const void *argument, int item, int thread) {
    (void)thread;
    const Outer *job = argument;
    int first = item * ITEM_WIDTH, width = padded(job->w.inputs);
    pack_columns(job->packed_x + (size_t)first * job->tokens, job->x + first, width, job->tokens,
                 smaller(ITEM_WIDTH, width - first));
}

static void accumulate_rows(const void *argument, int item, int thread) {
    const Outer *job = argument;
    int first = item * ITEM_ROWS, rows = smaller(ITEM_ROWS, job->w.outputs - first);
    int inputs = job->w.inputs;
    float *sums = thread_scratch(job->runtime, thread), *dy = sums + ITEM_ROWS * ITEM_WIDTH;
    transpose(dy, TRANSPOSED_STRIDE, job->dy + first, padded(job->w.outputs), job->tokens, rows);

    for (int column = 0; column < inputs; column += ITEM_WIDTH) {
        int n = smaller(ITEM_WIDTH, inputs - column);
        float *gradient = job->w.gradient + (size_t)first * inputs + column;
        for (int row = 0; row < rows; row++) /* arrives while the product runs */
            for (int i = 0; i < n; i += PANEL)
                __builtin_prefetch(gradient + row * inputs + i, 0, 2);
        Product product = packed_product(sums, ITEM_WIDTH, dy, TRANSPOSED_STRIDE, rows,
                                         job->packed_x + (size_t)column * job->tokens,
                                         divide_up(n, PANEL), job->tokens);
        product.ahead = ITEM_PANELS * product.panel_bytes;
        job->runtime->floats->product(&product);
        for (int row = 0; row < rows; row++)
            job->runtime->training->add(gradient + row * inputs, sums + row * ITEM_WIDTH, n);
    }
}

void project_backward(const Runtime *runtime, Projection w, int tokens, const float *x,
                      const float *dy, const float *base, float *dx, float *shared) {
    for (int first = 0, block = even_block(tokens); first < tokens; first += block) {
        Outer job = {runtime,
                     w,
                     x + first * padded(w.inputs),
                     dy + first * padded(w.outputs),
                     shared,
                     smaller(block, tokens - first)};
        double inputs = (double)job.tokens * w.inputs;
        parallel(runtime, pack_inputs, &job, divide_up(w.inputs, ITEM_WIDTH), 8 * inputs);
        parallel(runtime, accumulate_rows, &job, divide_up(w.outputs, ITEM_ROWS),
                 inputs * w.outputs);
    }
    apply((Apply){runtime, w.weights, dy, base, dx, true, tokens, w.outputs, w.inputs, 0});
}
