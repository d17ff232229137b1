#include "linear.h"

#include <string.h>

/* With fewer items than this for each thread, a slow core would hold up the others. */
enum { ITEMS_PER_THREAD = 4 };

/* With many tokens, an item is a few panels by a block of tokens. It fits the caches, and has
 * enough tokens to pay for reading the weights. */
enum { ITEM_PANELS = 4, ITEM_WIDTH = ITEM_PANELS * PANEL };
enum { MIN_BLOCK_TOKENS = 24, MAX_BLOCK_TOKENS = 264 };
enum { BLOCK_BYTES = 48 * 1024 }; /* of one panel */

/* With few tokens memory bandwidth is the limit, so each weight is prefetched shortly before use,
 * in long streams (runs of adjacent panels). An item takes about STREAM_BYTES from each. */
enum { STREAM_BYTES = 32 * 1024, MAX_STREAMS = 4, STREAM_PANELS = 16 };
enum { SMALL_MATRIX = 40 * 1024 }; /* weights */

typedef struct {
    float latest[FEW_TOKENS][MAX_STREAMS][PANEL];
    float all[FEW_TOKENS][MAX_STREAMS][STREAM_PANELS + 1][PANEL]; /* an odd stride, for the cache */
} StreamSums;

/* How much of the next matrix a thread fetches while it waits for the others. */
enum { IDLE_PREFETCH_BYTES = 96 * 1024 };

enum { LOW_RANK_TOKENS = 6 }; /* the most tokens of one product with an adapter's A */
enum { LOW_RANK_PREFETCH_BYTES = 2048 };

/* How a matrix is divided. Each stream is cut into `parts`, and the tokens into `token_blocks`. */
typedef struct {
    int threads, streams, length; /* the panels in a stream */
    int parts, token_blocks;
} Split;

/* What the items share is worked out once: on a small model an item takes under a microsecond. */
typedef struct {
    const Runtime *runtime;
    Linear linear;
    Split split, next_split; /* of this matrix, and of the one after it */
    void (*matmul)(const Matmul *matmul);
    Matmul whole;            /* all tokens by all panels */
    int block, column_words; /* the columns in a block, and the words of input for each */
} Job;

static const InputKernels *input_kernels(const Runtime *runtime, const Matrix *matrix) {
    return runtime->formats[matrix->format].input;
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
    int floats = max_int(MAX_BLOCK_TOKENS * ITEM_WIDTH, LOW_RANK_TOKENS * padded(shape->dim));
    return max_int(floats * sizeof(float), sizeof(StreamSums));
}

static int panels_per_output(const Matrix *matrix) { return matrix->paired ? 2 : 1; }

static double multiply_adds(const Matrix *matrix, int tokens) {
    return (double)tokens * matrix->columns * matrix->n_panels * PANEL;
}

static Split split_of(const Runtime *runtime, const Matrix *matrix, int tokens) {
    int threads = threads_for(runtime, multiply_adds(matrix, tokens));
    int wanted_items = threads > 1 ? ITEMS_PER_THREAD * threads : 1;
    int unit = panels_per_output(matrix), units = matrix->n_panels / unit;
    Split split = {.threads = threads, .streams = 1, .token_blocks = 1};
    int item_panels = ITEM_PANELS;
    if (tokens <= FEW_TOKENS) {
        /* A small matrix stays in a cache. Then the latency of each panel's sum is the limit. */
        bool is_small = multiply_adds(matrix, 1) < SMALL_MATRIX;
        int streams = is_small ? MAX_STREAMS : runtime->settings.streams;
        split.streams = max_int(1, min_int(streams, units / wanted_items));
        item_panels = min_int(STREAM_PANELS, 2 * ceil_div(STREAM_BYTES / 2, panel_bytes(matrix)));
    }
    split.length = ceil_div(units, split.streams) * unit;
    split.parts = ceil_div(split.length, item_panels);
    if (tokens > FEW_TOKENS) {
        int blocks = min_int(ceil_div(wanted_items, split.parts), tokens / MIN_BLOCK_TOKENS);
        split.token_blocks = max_int(blocks, ceil_div(tokens, MAX_BLOCK_TOKENS));
    }
    if (split.token_blocks == 1) { /* Each thread gets the same number of items. */
        int parts = max_int(wanted_items, ceil_div(split.parts, threads) * threads);
        split.parts = min_int(parts, split.length / unit);
    }
    return split;
}

/* The first panel of a part of the first stream. */
static int part_start(const Matrix *matrix, Split split, int part) {
    int unit = panels_per_output(matrix);
    return (int)((int64_t)(split.length / unit) * part / split.parts) * unit;
}

static void prefetch_next_matrix(const Job *job, int thread) {
    const Matrix *next = job->linear.matrix->next;
    Split split = job->next_split;
    int threads = min_int(split.threads, split.parts * split.token_blocks);
    if (thread >= threads) return;
    int part = split.parts * thread / threads;
    pool_prefetch(job->runtime->pool, thread,
                  (PrefetchHint){.start = (uintptr_t)panel_at(next, part_start(next, split, part)),
                                 .stride = split.length * panel_bytes(next),
                                 .streams = split.streams,
                                 .bytes = IDLE_PREFETCH_BYTES / split.streams});
}

/* Some panels of an adapter's matrix. The caller says where the inputs and outputs are. */
static Matmul float_matmul(const Matrix *matrix, int panel, int panels, int tokens) {
    size_t column_bytes = group_bytes(matrix), bytes = matrix->columns * column_bytes;
    return (Matmul){
        .panels = matrix->panels + panel * bytes,
        .group = 1,
        .tokens = tokens,
        .n_panels = panels,
        .depth = matrix->columns,
        .panel_bytes = bytes,
        .column_bytes = column_bytes,
        .prefetch_bytes = LOW_RANK_PREFETCH_BYTES,
    };
}

/* The token's update of this matrix, or NULL. */
static const LowRankUpdate *update_of(const Linear *linear, int token) {
    const Adapter *adapter = linear->adapters.rows[token].adapter;
    const LowRankUpdate *update = adapter ? &adapter->updates[linear->matrix->index] : NULL;
    return update && update->a.n_panels ? update : NULL;
}

/* The first token after `token` that has another adapter, or `end`. */
static int end_of_run(const Linear *linear, int token, int end) {
    const Row *rows = linear->adapters.rows;
    for (int i = token + 1; i < end; i++)
        if (rows[i].adapter != rows[token].adapter) return i;
    return end;
}

/* low_rank = A norm(x). The first token of each few with one adapter computes them all. */
static void project_to_low_rank(const Job *job, int token, int thread) {
    const Linear *linear = &job->linear;
    const LowRankUpdate *update = update_of(linear, token);
    int into_block = token % LOW_RANK_TOKENS, columns = linear->matrix->columns;
    if (!update || (into_block && update == update_of(linear, token - 1))) return;
    int block_end = min_int(linear->tokens, token - into_block + LOW_RANK_TOKENS);
    int tokens = end_of_run(linear, token, block_end) - token;
    size_t stride = padded(columns);
    const float *x = linear->x + token * stride;
    float *normed = thread_scratch(job->runtime, thread);
    for (int t = 0; linear->norm && t < tokens; t++)
        job->runtime->floats->rmsnorm(normed + t * stride, x + t * stride, linear->norm, columns,
                                      linear->norm_eps);
    Matmul product = float_matmul(&update->a, 0, update->a.n_panels, tokens);
    product.x = linear->norm ? normed : x, product.x_stride = stride;
    product.out_stride = linear->adapters.width;
    product.out = linear->adapters.low_rank + token * product.out_stride;
    job->runtime->formats[update->a.format].matmul(&product);
}

/* sums (tokens, stride) += B low_rank, for the given panels. Each sum's chain simply goes on. */
static void add_low_rank(const Job *job, float *sums, size_t stride, int first, int tokens,
                         int panel, int panels) {
    const Linear *linear = &job->linear;
    for (int token = first, end; linear->adapters.rows && token < first + tokens; token = end) {
        end = end_of_run(linear, token, first + tokens);
        const LowRankUpdate *update = update_of(linear, token);
        for (int i = 0, n; update && i < panels; i += n) {
            const int *offsets = update->offsets + panel + i;
            for (n = 1; i + n < panels && offsets[n] == offsets[0];) n++;
            Matmul product = float_matmul(&update->b, panel + i, n, end - token);
            product.x_stride = linear->adapters.width;
            product.x = linear->adapters.low_rank + token * product.x_stride + offsets[0];
            product.out = sums + (token - first) * stride + i * PANEL, product.out_stride = stride;
            product.accumulate = true;
            job->runtime->formats[update->b.format].matmul(&product);
        }
    }
}

/* An item reads only a few panels of each adapter, so they are fetched while it does the rest. */
static void prefetch_low_rank(const Linear *linear, int first, int tokens, int panel, int panels) {
    for (int token = first; linear->adapters.rows && token < first + tokens;) {
        const LowRankUpdate *update = update_of(linear, token);
        size_t bytes = update ? update->b.columns * group_bytes(&update->b) : 0;
        for (size_t at = panel * bytes; at < (panel + panels) * bytes; at += 64)
            __builtin_prefetch(update->b.panels + at, 0, 2);
        token = end_of_run(linear, token, first + tokens);
    }
}

static void prepare_token(const void *argument, int token, int thread) {
    const Job *job = argument;
    const Runtime *runtime = job->runtime;
    const Linear *linear = &job->linear;
    const Matrix *matrix = linear->matrix;
    const InputKernels *input = input_kernels(runtime, matrix);
    int row = linear->x_rows ? linear->x_rows[token] : token;
    const float *x = linear->x + row * padded(matrix->columns);
    void *prepared = (uint32_t *)linear->prepared + token * job->whole.x_stride;
    if (linear->norm) {
        float *normed = input ? thread_scratch(runtime, thread) : prepared;
        runtime->floats->rmsnorm(normed, x, linear->norm, matrix->columns, linear->norm_eps);
        x = normed;
    }
    if (input) input->quantize(prepared, matrix, x);
    if (linear->adapters.rows) project_to_low_rank(job, token, thread);
}

/* sums (tokens, ITEM_WIDTH) = the given tokens times the given panels */
static void matmul_block(const Job *job, float *sums, int token, int tokens, int panel,
                         int panels) {
    const Matmul *whole = &job->whole;
    Matmul part = *whole;
    part.out = sums, part.tokens = tokens, part.n_panels = panels;
    for (int column = 0; column < whole->depth; column += job->block) {
        size_t done = column * whole->column_bytes;
        bool last = column + job->block >= whole->depth;
        part.x = (const uint32_t *)whole->x + token * whole->x_stride + column * job->column_words;
        part.panels = whole->panels + panel * whole->panel_bytes + done;
        part.depth = last ? whole->depth - column : job->block;
        part.accumulate = column > 0;
        part.prefetch_bytes =
            last ? panels * whole->panel_bytes - done : job->block * whole->column_bytes;
        job->matmul(&part);
    }
}

static void apply_epilogue(const Job *job, float *sums, int token, int panel, int panels) {
    const Linear *linear = &job->linear;
    int unit = panels_per_output(linear->matrix), first = panel / unit * PANEL;
    int n = min_int(panels / unit * PANEL, (int)linear->out_width - first);
    float *out = linear->out + token * linear->out_width + first;
    if (linear->bias) job->runtime->floats->axpby(sums, 1, linear->bias + first, 1, n);
    switch (linear->epilogue) {
    case SOFTCAP:
        job->runtime->floats->softcap(sums, n, linear->scale);
        __attribute__((fallthrough));
    case STORE: memcpy(out, sums, n * sizeof(float)); break;
    case ADD: job->runtime->floats->axpby(out, 1, sums, linear->scale, n); break;
    case SWIGLU:
    case GEGLU: job->runtime->floats->gate(out, sums, n, linear->epilogue == GEGLU); break;
    case GELU: job->runtime->floats->gelu_erf(out, sums, n); break;
    }
}

static void run_many_tokens(const void *argument, int item, int thread) {
    const Job *job = argument;
    const Linear *linear = &job->linear;
    int blocks = job->split.token_blocks, part = item / blocks, block = item % blocks;
    int panel = part_start(linear->matrix, job->split, part);
    int panels = part_start(linear->matrix, job->split, part + 1) - panel;
    int token = (int64_t)linear->tokens * block / blocks;
    int tokens = (int64_t)linear->tokens * (block + 1) / blocks - token;
    float *sums = thread_scratch(job->runtime, thread);
    prefetch_low_rank(linear, token, tokens, panel, panels);
    matmul_block(job, sums, token, tokens, panel, panels);
    add_low_rank(job, sums, ITEM_WIDTH, token, tokens, panel, panels);
    for (int t = 0; t < tokens; t++)
        apply_epilogue(job, sums + t * ITEM_WIDTH, token + t, panel, panels);
    prefetch_next_matrix(job, thread);
}

/* An item is the same part of each stream, so a thread's streams run on from one of its items to
 * the next, and the prefetches with them. */
static void run_few_tokens(const void *argument, int item, int thread) {
    const Job *job = argument;
    const Matrix *matrix = job->linear.matrix;
    int panel = part_start(matrix, job->split, item), tokens = job->linear.tokens;
    int panels = part_start(matrix, job->split, item + 1) - panel;
    StreamSums *sums = thread_scratch(job->runtime, thread);
    Matmul step = job->whole;
    step.out = (float *)sums->latest, step.out_stride = MAX_STREAMS * PANEL;
    step.panel_bytes *= job->split.length;
    step.prefetch_bytes = job->runtime->settings.prefetch_bytes;
    for (int i = 0; i < panels; i++) {
        step.panels = job->whole.panels + (panel + i) * job->whole.panel_bytes;
        step.n_panels = ceil_div(matrix->n_panels - panel - i, job->split.length);
        job->matmul(&step);
        for (int t = 0; t < tokens; t++)
            for (int stream = 0; stream < step.n_panels; stream++)
                memcpy(sums->all[t][stream][i], sums->latest[t][stream], PANEL * sizeof(float));
    }
    for (int stream = 0; panel < matrix->n_panels; stream++, panel += job->split.length) {
        int n = min_int(panels, matrix->n_panels - panel);
        size_t stride = sizeof sums->all[0] / sizeof(float);
        add_low_rank(job, (float *)sums->all[0][stream], stride, 0, tokens, panel, n);
        for (int t = 0; t < tokens; t++)
            apply_epilogue(job, (float *)sums->all[t][stream], t, panel, n);
    }
    prefetch_next_matrix(job, thread);
}

void linear(const Runtime *runtime, Linear linear) {
    const Matrix *matrix = linear.matrix;
    double inputs = (double)linear.tokens * matrix->columns;
    double work = multiply_adds(matrix, linear.tokens);
    bool prepares = linear.norm || input_kernels(runtime, matrix);
    trace_operation(runtime->settings.trace, linear.operation, matrix_bytes(matrix), 2 * work);

    Job job = {.runtime = runtime, .linear = linear};
    job.split = split_of(runtime, matrix, linear.tokens);
    if (matrix->next && job.split.threads > 1)
        job.next_split = split_of(runtime, matrix->next, linear.tokens);
    job.whole = (Matmul){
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
    job.matmul = runtime->formats[matrix->format].matmul;
    job.block = ceil_div(job.whole.depth, ceil_div(job.whole.panel_bytes, BLOCK_BYTES));
    job.column_words = group_words(runtime, matrix);

    if (prepares || linear.adapters.rows)
        parallel(runtime, prepare_token, &job, linear.tokens, (8 + linear.adapters.width) * inputs);
    parallel(runtime, linear.tokens <= FEW_TOKENS ? run_few_tokens : run_many_tokens, &job,
             job.split.parts * job.split.token_blocks, work);
}
