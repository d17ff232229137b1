#include "linear.h"

#include <string.h>

#include "sizes.h"

/* A thread takes a few panels at a time through all the tokens, in blocks that fit its caches. */
enum { ITEM_PANELS = 4, ITEM_WIDTH = ITEM_PANELS * PANEL, BLOCK_TOKENS = 264 };
enum { BLOCK_BYTES = 48 * 1024 }; /* of one panel */

/* With one token each weight is used once, so it is fetched just before it is needed. Memory is
 * read fastest as a few long streams, so a stream runs on through neighbouring panels. */
enum { STREAM_AHEAD = 512, STREAM_BYTES = 32 * 1024, MOST_STREAM_PANELS = 8 };

/* What the items share is worked out once: on a small model an item takes under a microsecond. */
typedef struct {
    const Runtime *runtime;
    Linear linear;
    int items, units;
    void (*product)(const Product *product);
    Product whole;           /* all tokens by all panels */
    int block, column_words; /* the columns in a block, and the words of input for each */
} Job;

static const InputKernels *input_kernels(const Runtime *runtime, const Matrix *matrix) {
    return runtime->formats[matrix->format].input;
}

bool same_input(const Runtime *runtime, const Matrix *a, const Matrix *b) {
    return input_kernels(runtime, a) == input_kernels(runtime, b) && a->group == b->group;
}

static int group_words(const Runtime *runtime, const Matrix *matrix) {
    const InputKernels *input = input_kernels(runtime, matrix);
    return input ? input->group_words(matrix->group) : 1;
}

static size_t input_words(const Runtime *runtime, const Matrix *matrix) {
    return padded(matrix_depth(matrix) * group_words(runtime, matrix));
}

size_t linear_input_bytes(const Runtime *runtime, const Matrix *matrix) {
    return input_words(runtime, matrix) * sizeof(uint32_t);
}

size_t linear_thread_bytes(const Shape *shape) {
    return larger(BLOCK_TOKENS * ITEM_WIDTH, padded(shape->dim)) * sizeof(float);
}

static int panels_per_output(const Linear *linear) { return linear->finish == SWIGLU ? 2 : 1; }

static void prepare_token(const void *argument, int token, int thread) {
    const Job *job = argument;
    const Runtime *runtime = job->runtime;
    const Linear *linear = &job->linear;
    const Matrix *matrix = linear->matrix;
    const InputKernels *input = input_kernels(runtime, matrix);
    const float *x = linear->x + token * padded(matrix->columns);
    void *prepared = (uint32_t *)linear->prepared + token * job->whole.x_stride;
    if (linear->norm) {
        float *normed = input ? thread_scratch(runtime, thread) : prepared;
        runtime->floats->rmsnorm(normed, x, linear->norm, matrix->columns, linear->norm_eps);
        x = normed;
    }
    if (input) input->quantize(prepared, matrix, x);
}

/* sums (tokens, ITEM_WIDTH) = the given tokens times the given panels */
static void multiply(const Job *job, float *sums, int token, int tokens, int panel, int panels) {
    const Product *whole = &job->whole;
    Product part = *whole;
    part.out = sums, part.tokens = tokens, part.n_panels = panels;
    for (int column = 0; column < whole->depth; column += job->block) {
        size_t done = column * whole->column_bytes;
        bool last = column + job->block >= whole->depth;
        part.x = (const uint32_t *)whole->x + token * whole->x_stride + column * job->column_words;
        part.panels = whole->panels + panel * whole->panel_bytes + done;
        part.depth = last ? whole->depth - column : job->block;
        part.resume = column > 0;
        part.ahead = last ? panels * whole->panel_bytes - done : job->block * whole->column_bytes;
        job->product(&part);
    }
}

/* The same for a single token, and more panels: they are cut into ITEM_PANELS streams. */
static void multiply_streams(const Job *job, float *sums, int panel, int panels) {
    int length = divide_up(panels, ITEM_PANELS);
    float heads[ITEM_PANELS][PANEL];
    Product part = job->whole;
    part.panels += panel * part.panel_bytes;
    part.out = (float *)heads, part.panel_bytes *= length, part.ahead = STREAM_AHEAD;
    for (int step = 0; step < length; step++, part.panels += job->whole.panel_bytes) {
        part.n_panels = divide_up(panels - step, length);
        job->product(&part);
        for (int stream = 0; stream < part.n_panels; stream++)
            memcpy(sums + (stream * length + step) * PANEL, heads[stream], sizeof heads[stream]);
    }
}

static void finish(const Job *job, const float *sums, int token, int panel, int panels) {
    const Linear *linear = &job->linear;
    int first = panel / panels_per_output(linear) * PANEL;
    int n = smaller(panels / panels_per_output(linear) * PANEL, (int)linear->out_width - first);
    float *out = linear->out + token * linear->out_width + first;
    switch (linear->finish) {
    case STORE: memcpy(out, sums, n * sizeof(float)); break;
    case ADD: job->runtime->floats->blend(out, 1, sums, 1, n); break;
    case SWIGLU: job->runtime->floats->swiglu(out, sums, n); break;
    }
}

static void run_item(const void *argument, int item, int thread) {
    const Job *job = argument;
    const Linear *linear = &job->linear;
    int unit = panels_per_output(linear);
    int panel = (int)((int64_t)job->units * item / job->items) * unit;
    int panels = (int)((int64_t)job->units * (item + 1) / job->items) * unit - panel;
    float *sums = thread_scratch(job->runtime, thread);
    if (linear->tokens == 1) {
        multiply_streams(job, sums, panel, panels);
        finish(job, sums, 0, panel, panels);
        return;
    }
    for (int token = 0; token < linear->tokens; token += BLOCK_TOKENS) {
        int tokens = smaller(BLOCK_TOKENS, linear->tokens - token);
        multiply(job, sums, token, tokens, panel, panels);
        for (int t = 0; t < tokens; t++)
            finish(job, sums + t * ITEM_WIDTH, token + t, panel, panels);
    }
}

void linear(const Runtime *runtime, Linear linear) {
    const Matrix *matrix = linear.matrix;
    double inputs = (double)linear.tokens * matrix->columns;
    double work = inputs * matrix->n_panels * PANEL;
    bool prepares = linear.norm || input_kernels(runtime, matrix);

    Job job = {.runtime = runtime,
               .linear = linear,
               .units = matrix->n_panels / panels_per_output(&linear)};
    job.whole = (Product){
        .x = prepares ? linear.prepared : (const void *)linear.x,
        .panels = matrix->panels,
        .group = matrix->group,
        .tokens = linear.tokens,
        .depth = matrix_depth(matrix),
        .out_stride = ITEM_WIDTH,
        .x_stride = input_words(runtime, matrix),
        .panel_bytes = panel_bytes(matrix),
        .column_bytes = group_bytes(matrix),
    };
    job.product = runtime->formats[matrix->format].product;
    job.block = divide_up(job.whole.depth, divide_up(job.whole.panel_bytes, BLOCK_BYTES));
    job.column_words = group_words(runtime, matrix);

    /* The same number of items for each thread, of sizes that differ by one unit at most. */
    int threads = threads_for(runtime, work);
    int stream = smaller(MOST_STREAM_PANELS, divide_up(STREAM_BYTES, job.whole.panel_bytes));
    int item_panels = ITEM_PANELS * (linear.tokens == 1 ? stream : 1);
    job.items = smaller(job.units, divide_up(matrix->n_panels, item_panels * threads) * threads);

    if (prepares && !linear.already_prepared)
        parallel(runtime, prepare_token, &job, linear.tokens, 8 * inputs);
    parallel(runtime, run_item, &job, job.items, work);
}

void matrix_row(const Runtime *runtime, const Matrix *matrix, int row, float *out) {
    runtime->formats[matrix->format].unpack_row(out, matrix, row);
}
