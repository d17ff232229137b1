/* Attention with an online softmax, as in FlashAttention. Each span (a block of SPAN positions)
 * of the KV cache gives a partial result of its own, and partials are merged in order.
 * Spans start at fixed positions, so a query gets the same bits alone or in a tile, and whether
 * one thread reads all its spans or several share them. Spans before a window are not read.
 *
 *                  span 0         span 1       span 2
 *   a tile of  [ . . . . . . ][ . . . . . . ][ . .      ]    one matmul with a span's keys gives
 *   queries    [ . . . . . . ][ . . . . . . ][ . . .    ]    the scores, and one with its values
 *              [ . . . . . . ][ . . . . . . ][ . . . .  ]    the partial results
 *
 * A work item is a pair of a tile and a KV head. With few pairs it is one span of a pair, and with
 * fewer still a slice of one: some panels of its keys, and in a second loop some of its values.
 */
#include "attention.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "kv_cache.h"

enum {
    TILE_QUERIES = 24, /* pays for reading a span, yet wastes little above the diagonal */
    FEW_PER_THREAD = 4 /* with fewer (tile, KV head) pairs than this, threads share their spans */
};

typedef struct {
    const Runtime *runtime;
    const Attention *attention;
    const Shape *shape;
    int n_tiles, n_spans, n_slices;
    atomic_int *items_done; /* for each pair, if threads share it */
} Job;

/* The queries of one tile that share one KV head: (rows, group) of them. */
typedef struct {
    Tile tile;
    const Row *rows;
    int kv_head, count, first_span, end_span;
} Queries;

static int group_size(const Shape *shape) { return shape->n_heads / shape->n_kv_heads; }
static int tile_rows(const Shape *shape) { return ceil_div(TILE_QUERIES, group_size(shape)); }
static size_t max_queries(const Shape *shape) { return tile_rows(shape) * group_size(shape); }

/* A query's partial result is its weighted sum of values, then its Softmax. */
static size_t partial_width(const Shape *shape) { return padded(shape->head_dim) + PANEL; }
static size_t partials_floats(const Shape *s) { return max_queries(s) * partial_width(s); }
static Softmax *softmax_of(const Shape *shape, float *partial) {
    return (Softmax *)(partial + padded(shape->head_dim));
}

/* What the threads that share a span leave for each other: its partial results, then its scores. */
static size_t shared_floats(const Shape *s) { return partials_floats(s) + max_queries(s) * SPAN; }

typedef struct {
    float *scores, *span_partials, *merged, *queries;
} Workspace;

static Workspace workspace(const Job *job, int thread) {
    float *scores = thread_scratch(job->runtime, thread);
    float *partials = scores + max_queries(job->shape) * SPAN;
    size_t size = partials_floats(job->shape);
    return (Workspace){.scores = scores,
                       .span_partials = partials,
                       .merged = partials + size,
                       .queries = partials + 2 * size};
}

size_t attention_thread_bytes(const Shape *shape) {
    return (max_queries(shape) * SPAN + 3 * partials_floats(shape)) * sizeof(float);
}

size_t attention_partial_bytes(const Runtime *runtime, const Shape *shape, int last_position) {
    size_t pairs = FEW_PER_THREAD * runtime->threads, spans = last_position / SPAN + 1;
    return pairs * spans * shared_floats(shape) * sizeof(float);
}

static int first_visible(const Job *job, const Row *row) {
    return max_int(0, row->position + 1 - job->attention->layer->window);
}

static Queries queries_of(const Job *job, int pair) {
    Tile tile = job->attention->tiles[pair % job->n_tiles];
    const Row *rows = job->attention->rows + tile.first_row;
    return (Queries){.tile = tile,
                     .rows = rows,
                     .kv_head = pair / job->n_tiles,
                     .count = tile.n_rows * group_size(job->shape),
                     .first_span = first_visible(job, rows) / SPAN,
                     .end_span = rows[tile.n_rows - 1].position / SPAN + 1};
}

static int visible_in_span(const Row *row, int span) {
    return max_int(0, min_int(SPAN, row->position + 1 - span * SPAN));
}

static void gather_queries(const Job *job, const Queries *queries, float *out, int thread) {
    int group = group_size(job->shape);
    for (int row = 0; row < queries->tile.n_rows; row++)
        for (int head = 0; head < group; head++, out += job->shape->head_dim)
            read_query(job->attention, queries->tile.first_row + row,
                       queries->kv_head * group + head, out, thread);
}

/* One span of the KV cache, as far as a tile sees it. */
typedef struct {
    int index, positions;
    const char *keys;
    const FormatKernels *kernels;
} Span;

static Span span_of(const Job *job, const Queries *queries, int index) {
    const Shape *shape = job->shape;
    return (Span){
        .index = index,
        .positions = visible_in_span(&queries->rows[queries->tile.n_rows - 1], index),
        .keys = cache_block(job->attention->layer, queries->rows->cache, index, queries->kv_head),
        .kernels = &job->runtime->floats->formats[shape->cache_type == FLOAT16 ? W_F16 : W_F32],
    };
}

/* The panels that a slice has, of those that `width` numbers fill. It may have none. */
typedef struct {
    int first, count;
} Panels;

static Panels slice_of(const Job *job, int width, int slice) {
    int panels = ceil_div(width, PANEL), first = panels * slice / job->n_slices;
    return (Panels){.first = first, .count = panels * (slice + 1) / job->n_slices - first};
}

/* scores (queries, SPAN) = queries keys. Any of those keys that are new are stored first. */
static void compute_scores(const Job *job, const Queries *queries, Span span, int slice,
                           float *scores, int thread) {
    const Shape *shape = job->shape;
    Panels panels = slice_of(job, span.positions, slice);
    for (int row = 0; !job->attention->is_stored && row < queries->tile.n_rows; row++) {
        int panel = queries->rows[row].position / PANEL - span.index * (SPAN / PANEL);
        if (panels.first <= panel && panel < panels.first + panels.count)
            store_row(job->attention, queries->tile.first_row + row, queries->kv_head, thread);
    }
    size_t column_bytes = PANEL * number_bytes(shape->cache_type);
    span.kernels->matmul(&(Matmul){
        .out = scores + panels.first * PANEL,
        .x = workspace(job, thread).queries,
        .panels = span.keys + panels.first * shape->head_dim * column_bytes,
        .tokens = queries->count,
        .n_panels = panels.count,
        .depth = shape->head_dim,
        .out_stride = SPAN,
        .x_stride = shape->head_dim,
        .panel_bytes = shape->head_dim * column_bytes,
        .column_bytes = column_bytes,
        .prefetch_bytes = keys_bytes(shape),
    });
}

/* partials = softmax(scores) values. The scores are overwritten. */
static void weigh_values(const Job *job, const Queries *queries, Span span, int slice,
                         float *scores, float *partials) {
    const Shape *shape = job->shape;
    for (int query = 0; query < queries->count; query++) {
        const Row *row = &queries->rows[query / group_size(shape)];
        float *weights = scores + query * SPAN;
        int visible = visible_in_span(row, span.index);
        int too_old = first_visible(job, row) - span.index * SPAN;
        if (too_old >= visible) too_old = visible = 0;
        for (int i = 0; i < too_old; i++) weights[i] = -INFINITY;
        Softmax softmax = job->runtime->floats->softmax(weights, visible, span.positions);
        if (slice == 0) *softmax_of(shape, partials + query * partial_width(shape)) = softmax;
    }
    Panels panels = slice_of(job, shape->head_dim, slice);
    size_t size = number_bytes(shape->cache_type);
    /* After a head's last span, the next head's keys are likely to be read. */
    bool is_last = span.index + 1 == queries->end_span;
    span.kernels->matmul(&(Matmul){
        .out = partials + panels.first * PANEL,
        .x = scores,
        .panels = span.keys + keys_bytes(shape) + panels.first * PANEL * size,
        .tokens = queries->count,
        .n_panels = panels.count,
        .depth = span.positions,
        .out_stride = partial_width(shape),
        .x_stride = SPAN,
        .panel_bytes = PANEL * size,
        .column_bytes = padded(shape->head_dim) * size,
        .prefetch_bytes =
            (is_last ? block_bytes(shape) : job->attention->layer->span_bytes) - keys_bytes(shape),
    });
}

static void merge_span(const Job *job, const Queries *queries, float *merged, float *partials) {
    const Shape *shape = job->shape;
    for (int query = 0; query < queries->count; query++) {
        float *into = merged + query * partial_width(shape);
        float *from = partials + query * partial_width(shape);
        Softmax *total = softmax_of(shape, into), part = *softmax_of(shape, from);
        if (part.sum == 0) continue; /* it sees nothing of this span */
        bool higher = part.max > total->max;
        float shrink = expf(-fabsf(part.max - total->max));
        float old = higher ? shrink : 1, new = higher ? 1 : shrink;
        job->runtime->floats->axpby(into, old, from, new, shape->head_dim);
        *total = (Softmax){.max = higher ? part.max : total->max,
                           .sum = old * total->sum + new * part.sum};
    }
}

static void write_heads(const Job *job, const Queries *queries, float *merged) {
    const Shape *shape = job->shape;
    int head_dim = shape->head_dim, group = group_size(shape);
    for (int query = 0; query < queries->count; query++) {
        float *partial = merged + query * partial_width(shape);
        float scale = 1 / softmax_of(shape, partial)->sum;
        float *out = job->attention->out +
                     (queries->tile.first_row + query / group) * q_width(shape) +
                     (queries->kv_head * group + query % group) * head_dim;
        for (int i = 0; i < head_dim; i++) out[i] = partial[i] * scale;
    }
}

static void attend_all_spans(const void *argument, int pair, int thread) {
    const Job *job = argument;
    Queries queries = queries_of(job, pair);
    Workspace work = workspace(job, thread);
    gather_queries(job, &queries, work.queries, thread);
    for (int index = queries.first_span; index < queries.end_span; index++) {
        Span span = span_of(job, &queries, index);
        float *partials = index == queries.first_span ? work.merged : work.span_partials;
        compute_scores(job, &queries, span, 0, work.scores, thread);
        weigh_values(job, &queries, span, 0, work.scores, partials);
        if (partials != work.merged) merge_span(job, &queries, work.merged, partials);
    }
    write_heads(job, &queries, work.merged);
}

/* Here spans are counted from a tile's first. */
static float *shared_partials(const Job *job, int pair, int span) {
    return job->attention->partials +
           ((size_t)pair * job->n_spans + span) * shared_floats(job->shape);
}

/* An item of a loop in which threads share each pair. */
typedef struct {
    int pair, slice;
    Queries queries;
    Span span; /* It has no positions if the tile has fewer spans than others. */
    float *partials, *scores;
} SharedItem;

static SharedItem shared_item(const Job *job, int item) {
    int pair = item / job->n_slices / job->n_spans, span = item / job->n_slices % job->n_spans;
    SharedItem it = {.pair = pair, .slice = item % job->n_slices, .queries = queries_of(job, pair)};
    if (it.queries.first_span + span < it.queries.end_span)
        it.span = span_of(job, &it.queries, it.queries.first_span + span);
    it.partials = shared_partials(job, pair, span);
    it.scores = it.partials + partials_floats(job->shape);
    return it;
}

static void score_slice(const void *argument, int item, int thread) {
    const Job *job = argument;
    SharedItem it = shared_item(job, item);
    if (!it.span.positions) return;
    gather_queries(job, &it.queries, workspace(job, thread).queries, thread);
    compute_scores(job, &it.queries, it.span, it.slice, it.scores, thread);
}

/* The thread that finishes a pair's last item merges its spans, which saves a barrier. */
static void attend_slice(const void *argument, int item, int thread) {
    const Job *job = argument;
    SharedItem it = shared_item(job, item);
    Workspace work = workspace(job, thread);
    if (it.span.positions) {
        if (job->n_slices > 1) {
            memcpy(work.scores, it.scores, it.queries.count * SPAN * sizeof(float));
        } else {
            gather_queries(job, &it.queries, work.queries, thread);
            compute_scores(job, &it.queries, it.span, 0, work.scores, thread);
        }
        weigh_values(job, &it.queries, it.span, it.slice, work.scores, it.partials);
    }
    if (++job->items_done[it.pair] < job->n_spans * job->n_slices) return;
    float *merged = shared_partials(job, it.pair, 0);
    for (int span = 1; span < it.queries.end_span - it.queries.first_span; span++)
        merge_span(job, &it.queries, merged, shared_partials(job, it.pair, span));
    write_heads(job, &it.queries, merged);
}

void attend(Attention *attention) {
    const Runtime *runtime = attention->runtime;
    const Shape *shape = &attention->layer->shape;
    const Row *rows = attention->rows;
    Job job = {.runtime = runtime, .attention = attention, .shape = shape, .n_slices = 1};
    double positions = 0, positions_read = 0;
    for (int row = 0; row < attention->n_rows; row++) {
        bool starts_sequence = !row || rows[row].cache != rows[row - 1].cache;
        if (starts_sequence || attention->tiles[job.n_tiles - 1].n_rows == tile_rows(shape)) {
            /* A tile can store its own keys and values only if no other tile reads them. */
            if (!starts_sequence && !attention->is_stored) store_kv(attention);
            attention->tiles[job.n_tiles++] = (Tile){.first_row = row};
        }
        attention->tiles[job.n_tiles - 1].n_rows++;
        int first = first_visible(&job, &rows[attention->tiles[job.n_tiles - 1].first_row]);
        job.n_spans = max_int(job.n_spans, rows[row].position / SPAN + 1 - first / SPAN);
        positions += rows[row].position + 1 - first;
        positions_read += starts_sequence ? rows[row].position + 1 - first : 1;
    }

    double work = 2 * positions * query_features(shape);
    double bytes = 2 * positions_read * key_features(shape) * number_bytes(shape->cache_type);
    trace_operation(runtime->settings.trace, ATTENTION, bytes, 2 * work);
    int pairs = job.n_tiles * shape->n_kv_heads, threads = threads_for(runtime, work);
    int spare = threads / (pairs * job.n_spans);
    job.n_slices = max_int(1, min_int(spare, ceil_div(shape->head_dim, PANEL)));
    int items = pairs * job.n_spans * job.n_slices;
    if (pairs >= FEW_PER_THREAD * threads || pairs % threads == 0 || items == pairs) {
        parallel(runtime, attend_all_spans, &job, pairs, work);
        return;
    }
    atomic_int items_done[pairs];
    for (int pair = 0; pair < pairs; pair++) atomic_init(&items_done[pair], 0);
    job.items_done = items_done;
    if (job.n_slices > 1) parallel(runtime, score_slice, &job, items, work);
    parallel(runtime, attend_slice, &job, items, work);
}
