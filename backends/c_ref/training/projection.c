/* The work goes by blocks of tokens and of depth that fit a core's second-level cache. What all the
 * items of a block read is packed once, and each item packs the rest for itself. */
#include "projection.h"

#include <string.h>

#include "../../native/sizes.h"

enum { ITEM_PANELS = 4, ITEM_WIDTH = ITEM_PANELS * PANEL, ITEM_ROWS = 48, BLOCK = 768 };
enum { ROW_STRIDE = BLOCK + PANEL }; /* an odd number of lines, which spreads over cache sets */

size_t projection_thread_bytes(void) {
    return (ROW_STRIDE + ITEM_ROWS) * ITEM_WIDTH * sizeof(float);
}
size_t projection_shared_bytes(int inputs) {
    return BLOCK * (ROW_STRIDE + padded(inputs)) * sizeof(float);
}

static int even_block(int total) { return padded(divide_up(total, divide_up(total, BLOCK))); }

static Operand rows_of(Operand m, int first, int rows) {
    m.values += first * (m.transposed ? 1 : m.stride);
    m.rows = smaller(rows, m.rows - first);
    return m;
}

/* One block: out (in.rows, weights.rows) = base + in times the transposed weights.
 * Going backward, also gradient (in.depth, x.rows) += transposed(in) times transposed(x). */
typedef struct {
    const Projection *w;
    Operand in, weights, x;
    const float *base;
    float *out, *gradient;
    int out_items;
} Block;

static int words_in(const Block *block, int depth) {
    return divide_up(depth, block->w->kernels->per_word);
}
static float *rounded_in(const Block *block) { return block->w->scratch; }
static float *packed_x(const Block *block) { return rounded_in(block) + BLOCK * ROW_STRIDE; }
static size_t rounded_stride(const Block *b) { return padded(words_in(b, b->in.depth)) | PANEL; }

static void round_tokens(const void *argument, int item, int thread) {
    (void)thread;
    const Block *block = argument;
    size_t stride = rounded_stride(block);
    block->w->kernels->pack_rows(rounded_in(block) + item * PANEL * stride, stride,
                                 rows_of(block->in, item * PANEL, PANEL));
}

static void pack_x(const void *argument, int item, int thread) {
    (void)thread;
    const Block *block = argument;
    size_t first = item * ITEM_WIDTH;
    block->w->kernels->pack_panels(packed_x(block) + first * words_in(block, block->x.depth),
                                   rows_of(block->x, first, ITEM_WIDTH));
}

static void compute_outputs(const Block *block, int item, float *panels) {
    const MatrixKernels *kernels = block->w->kernels;
    int64_t all_panels = divide_up(block->weights.rows, PANEL);
    int first = (int)(all_panels * item / block->out_items) * PANEL;
    int width = (int)(all_panels * (item + 1) / block->out_items) * PANEL - first;
    size_t stride = all_panels * PANEL;
    Operand in = block->in;

    if (block->base && block->base != block->out)
        for (int t = 0; t < in.rows; t++)
            memcpy(block->out + t * stride + first, block->base + t * stride + first,
                   width * sizeof(float));
    kernels->pack_panels(panels, rows_of(block->weights, first, width));
    if (kernels->per_word > 1) in.values = rounded_in(block), in.stride = rounded_stride(block);
    Product product = packed_product(block->out + first, stride, in.values, in.stride, in.rows,
                                     panels, width / PANEL, words_in(block, in.depth));
    product.resume = block->base;
    product.distant_out = true;
    kernels->product(&product);
}

static void accumulate_rows(const Block *block, int item, float *sums) {
    const Projection *w = block->w;
    Operand in = block->in, transposed = {in.values, in.stride, in.depth, in.rows, true};
    Operand dy = rows_of(transposed, item * ITEM_ROWS, ITEM_ROWS);
    float *rows = sums + ITEM_ROWS * ITEM_WIDTH;
    int words = words_in(block, dy.depth);
    w->kernels->pack_rows(rows, ROW_STRIDE, dy);

    for (int column = 0; column < w->inputs; column += ITEM_WIDTH) {
        int n = smaller(ITEM_WIDTH, w->inputs - column);
        float *gradient = block->gradient + (size_t)item * ITEM_ROWS * w->inputs + column;
        for (int row = 0; row < dy.rows; row++) /* arrives while the product runs */
            for (int i = 0; i < n; i += PANEL)
                __builtin_prefetch(gradient + row * w->inputs + i, 0, 2);
        Product product =
            packed_product(sums, ITEM_WIDTH, rows, ROW_STRIDE, dy.rows,
                           packed_x(block) + (size_t)column * words, divide_up(n, PANEL), words);
        product.ahead = ITEM_PANELS * product.panel_bytes;
        w->kernels->product(&product);
        for (int row = 0; row < dy.rows; row++)
            w->runtime->training->add(gradient + row * w->inputs, sums + row * ITEM_WIDTH, n);
    }
}

static void run_item(const void *argument, int item, int thread) {
    const Block *block = argument;
    float *scratch = thread_scratch(block->w->runtime, thread);
    if (item < block->out_items)
        compute_outputs(block, item, scratch);
    else
        accumulate_rows(block, item - block->out_items, scratch);
}

/* `whole` has one block of tokens, and any depth. */
static void run_blocks(Block whole) {
    const Runtime *runtime = whole.w->runtime;
    for (int k = 0, step = even_block(whole.in.depth); k < whole.in.depth; k += step) {
        Block block = whole;
        block.in.depth = block.weights.depth = smaller(step, whole.in.depth - k);
        block.in.values += k;
        block.weights.values += k * (whole.weights.transposed ? whole.weights.stride : 1);
        if (k > 0) block.base = block.out;
        if (block.gradient) block.gradient += (size_t)k * whole.w->inputs;

        double inputs = (double)block.in.rows * block.in.depth, work = inputs * block.weights.rows;
        int panels = divide_up(block.weights.rows, PANEL), threads = threads_for(runtime, work);
        int row_items = block.gradient ? divide_up(block.in.depth, ITEM_ROWS) : 0;
        block.out_items = smaller(panels, divide_up(panels, ITEM_PANELS * threads) * threads);
        if (whole.w->kernels->per_word > 1)
            parallel(runtime, round_tokens, &block, divide_up(block.in.rows, PANEL), 8 * inputs);
        parallel(runtime, run_item, &block, block.out_items + row_items, work);
    }
}

void project(Projection w, int tokens, const float *x, const float *base, float *y) {
    size_t x_stride = padded(w.inputs), y_stride = padded(w.outputs);
    for (int first = 0, step = even_block(tokens); first < tokens; first += step)
        run_blocks((Block){
            .w = &w,
            .in = rows_of((Operand){x, x_stride, tokens, w.inputs, false}, first, step),
            .weights = {w.weights, w.inputs, w.outputs, w.inputs, false},
            .base = base ? base + first * y_stride : NULL,
            .out = y + first * y_stride,
        });
}

void project_backward(Projection w, int tokens, const float *x, const float *dy, float *dx,
                      bool adding) {
    size_t x_stride = padded(w.inputs), y_stride = padded(w.outputs);
    for (int first = 0, step = even_block(tokens); first < tokens; first += step) {
        int n = smaller(step, tokens - first);
        Block whole = {
            .w = &w,
            .in = {dy + first * y_stride, y_stride, n, w.outputs, false},
            .weights = {w.weights, w.inputs, w.inputs, w.outputs, true},
            .x = {x + first * x_stride, x_stride, w.inputs, n, true},
            .base = adding ? dx + first * x_stride : NULL,
            .out = dx + first * x_stride,
            .gradient = w.gradient,
        };
        parallel(w.runtime, pack_x, &whole, divide_up(w.inputs, ITEM_WIDTH), 8.0 * n * w.inputs);
        run_blocks(whole);
    }
}
