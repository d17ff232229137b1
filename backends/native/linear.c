#include "linear.h"

#include <string.h>

#include "sizes.h"

/* A thread takes a few panels at a time through all the tokens, in blocks that fit its caches. */
enum { ITEM_PANELS = 4, ITEM_WIDTH = ITEM_PANELS * PANEL, BLOCK_TOKENS = 264, BLOCK_DEPTH = 768 };

/* With this few tokens each weight is used once, so it is fetched just before it is needed. */
enum { STREAMING_TOKENS = 1, STREAMING_AHEAD = 512 };

typedef struct {
    const Runtime *runtime;
    Linear linear;
    int items;
} Job;

size_t linear_input_bytes(const Matrix *matrix) { return padded(matrix->columns) * sizeof(float); }
size_t linear_thread_bytes(void) { return BLOCK_TOKENS * ITEM_WIDTH * sizeof(float); }

static int panels_per_output(const Linear *linear) { return linear->finish == SWIGLU ? 2 : 1; }

static void prepare_token(const void *argument, int token, int thread) {
    (void)thread;
    const Job *job = argument;
    const Linear *linear = &job->linear;
    int columns = linear->matrix->columns;
    size_t offset = token * padded(columns);
    job->runtime->floats->rmsnorm((float *)linear->prepared + offset, linear->x + offset,
                                  linear->norm, columns, linear->norm_eps);
}

/* sums (tokens, ITEM_WIDTH) = the given tokens times the given panels */
static void multiply(const Job *job, float *sums, int token, int tokens, int panel, int panels) {
    const Matrix *matrix = job->linear.matrix;
    const float *x = job->linear.norm ? job->linear.prepared : job->linear.x;
    size_t column_bytes = PANEL * number_bytes(matrix->type);
    bool streaming = tokens <= STREAMING_TOKENS;
    int blocks = streaming ? 1 : divide_up(matrix->columns, BLOCK_DEPTH);
    int depth = divide_up(matrix->columns, blocks);
    for (int column = 0; column < matrix->columns; column += depth) {
        bool last = column + depth >= matrix->columns;
        size_t next_block =
            last ? panels * matrix->panel_bytes - column * column_bytes : depth * column_bytes;
        job->runtime->floats->product(&(Product){
            .out = sums,
            .x = x + token * padded(matrix->columns) + column,
            .panels = matrix->panels + panel * matrix->panel_bytes + column * column_bytes,
            .type = matrix->type,
            .tokens = tokens,
            .n_panels = panels,
            .depth = smaller(depth, matrix->columns - column),
            .out_stride = ITEM_WIDTH,
            .x_stride = padded(matrix->columns),
            .panel_bytes = matrix->panel_bytes,
            .column_bytes = column_bytes,
            .resume = column > 0,
            .ahead = streaming ? STREAMING_AHEAD : next_block,
        });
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
    int64_t units = linear->matrix->n_panels / unit;
    int panel = (int)(units * item / job->items) * unit;
    int panels = (int)(units * (item + 1) / job->items) * unit - panel;
    float *sums = thread_scratch(job->runtime, thread);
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

    /* The same number of items for each thread, of sizes that differ by one unit at most. */
    int threads = threads_for(runtime, work);
    int items = divide_up(matrix->n_panels, ITEM_PANELS * threads) * threads;
    Job job = {runtime, linear, smaller(items, matrix->n_panels / panels_per_output(&linear))};

    if (linear.norm) parallel(runtime, prepare_token, &job, linear.tokens, 8 * inputs);
    parallel(runtime, run_item, &job, job.items, work);
}

void matrix_row(const Runtime *runtime, const Matrix *matrix, int row, float *out) {
    const char *panel = matrix->panels + row / PANEL * matrix->panel_bytes;
    runtime->floats->unpack_row(out, panel, row % PANEL, matrix->type, matrix->columns);
}
