/* A BERT encoder's pass over packed texts, in one call. Start reading at `run_layers`.
 *
 * Many texts are divided into micro-batches, and one thread takes each through every layer. Its
 * activations then stay in its own cache, and no thread waits at a barrier. With few texts, the
 * threads share each loop instead. The bits are the same either way. */
#include <string.h>

#include "encoder_api.h"
#include "linear.h"

enum { TILE_QUERIES = 24 }; /* Their scores stay in the first-level cache. */
enum { MICRO_BATCH = 128 }; /* tokens: enough to pay for reading the weights */

typedef struct {
    const Runtime *runtime;
    const EncoderModel *model;
    PackedTexts texts;     /* In a micro-batch, starts[0] need not be 0. */
    size_t width;          /* the padded dim */
    int n_rows;            /* of x: one for each token, or one for each text if first_only */
    bool first_only;       /* From now on, only each text's first token is computed. */
    const LayerNorm *norm; /* for the loop that is running */
    float *x;              /* (n_rows, width): the residual stream */
    float *qkv;            /* (tokens, 3 width) */
    float *attn_out;       /* (n_rows, width): the heads' outputs, side by side */
    float *hidden;         /* (n_rows, padded hidden_dim) */
    void *prepared;        /* the input of the current matrix, in the form that it needs */
    size_t input_bytes;    /* of `prepared`, for each row */
    float *out;
} Pass;

static int first_row(const Pass *pass, int text) {
    return pass->texts.starts[text] - pass->texts.starts[0];
}

static int text_length(const Pass *pass, int text) {
    return first_row(pass, text + 1) - first_row(pass, text);
}

static size_t attention_bytes(const Shape *shape, int length) {
    size_t keys = padded(length) * shape->head_dim;
    return (keys + TILE_QUERIES * (padded(length) + padded(shape->head_dim))) * sizeof(float);
}

/* Make room for n rows, of texts with up to `longest` tokens. */
static bool reserve(Runtime *runtime, Pass *pass, size_t n, int longest) {
    const Shape *shape = &pass->model->shape;
    int widest = 0;
    for (int index = 0; index < shape->n_layers; index++) {
        const EncoderLayer *layer = &pass->model->layers[index];
        const Matrix *matrices[] = {&layer->wo, &layer->up,     &layer->down,
                                    layer->qkv, layer->qkv + 1, layer->qkv + 2};
        for (int i = 0; i < 3 + layer->n_qkv; i++)
            widest = max_int(widest, linear_input_bytes(runtime, matrices[i]));
    }
    pass->input_bytes = widest;
    size_t row_bytes = pass->width * sizeof(float);
    const ScratchPart parts[] = {
        {.pointer = &pass->x, .bytes = n * row_bytes},
        /* A head's values are read in whole panels, which may reach past the last row. */
        {.pointer = &pass->qkv, .bytes = 3 * n * row_bytes + PANEL * sizeof(float)},
        {.pointer = &pass->attn_out, .bytes = n * row_bytes},
        {.pointer = &pass->hidden, .bytes = n * padded(shape->hidden_dim) * sizeof(float)},
        {.pointer = &pass->prepared, .bytes = n * widest},
    };
    return scratch_divide(&runtime->shared, parts, sizeof parts / sizeof *parts) &&
           thread_scratch_reserve(runtime, linear_thread_bytes(shape)) &&
           thread_scratch_reserve(runtime, float_panel_bytes(shape->dim)) &&
           thread_scratch_reserve(runtime, attention_bytes(shape, longest));
}

/* x = the word's row + the token type's + the position's */
static void embed_text(const void *argument, int text, int thread) {
    const Pass *pass = argument;
    const EncoderModel *model = pass->model;
    const FloatKernels *floats = pass->runtime->floats;
    size_t width = pass->width;
    for (int position = 0; position < text_length(pass, text); position++) {
        int row = first_row(pass, text) + position, index = pass->texts.starts[text] + position;
        int token = pass->texts.tokens[index], type = pass->texts.types[index];
        float *x = pass->x + row * width;
        /* No later step writes the padding of these two. */
        memset(x + width - PANEL, 0, PANEL * sizeof(float));
        memset(pass->attn_out + (row + 1) * width - PANEL, 0, PANEL * sizeof(float));
        matrix_row(pass->runtime, &model->embedding, token, x, thread);
        floats->axpby(x, 1, model->token_type_embedding + type * width, 1, width);
        floats->axpby(x, 1, model->position_embedding + position * width, 1, width);
    }
}

static void normalise_rows(const void *argument, int item, int thread) {
    (void)thread;
    const Pass *pass = argument;
    const Shape *shape = &pass->model->shape;
    for (int row = item * PANEL; row < min_int((item + 1) * PANEL, pass->n_rows); row++)
        pass->runtime->floats->layernorm(pass->x + row * pass->width, pass->norm->gains,
                                         pass->norm->bias, shape->dim, shape->norm_eps);
}

static void normalise(Pass *pass, const LayerNorm *norm) {
    pass->norm = norm;
    parallel(pass->runtime, normalise_rows, pass, ceil_div(pass->n_rows, PANEL),
             16.0 * pass->n_rows * pass->width);
}

/* One head of one text. Every query sees every key, so attention is two plain matmuls. */
static void attend_head(const void *argument, int item, int thread) {
    const Pass *pass = argument;
    const FloatKernels *floats = pass->runtime->floats;
    const Shape *shape = &pass->model->shape;
    int text = item / shape->n_heads, head_dim = shape->head_dim;
    int start = first_row(pass, text), length = text_length(pass, text);
    size_t stride = 3 * pass->width, offset = item % shape->n_heads * head_dim;
    const float *q = pass->qkv + start * stride + offset, *k = q + pass->width;
    float *out = pass->attn_out + (pass->first_only ? text : start) * pass->width + offset;

    float *keys = thread_scratch(pass->runtime, thread);  /* (length / PANEL, head_dim, PANEL) */
    float *scores = keys + padded(length) * head_dim;     /* (TILE_QUERIES, padded length) */
    float *sums = scores + TILE_QUERIES * padded(length); /* (TILE_QUERIES, padded head_dim) */
    memset(scores - PANEL * head_dim, 0, PANEL * head_dim * sizeof(float));
    for (int position = 0; position < length; position++) {
        float *lane = keys + position / PANEL * PANEL * head_dim + position % PANEL;
        for (int i = 0; i < head_dim; i++)
            lane[i * PANEL] = k[position * stride + i] * shape->score_scale;
    }

    int n_queries = pass->first_only ? 1 : length;
    for (int first = 0; first < n_queries; first += TILE_QUERIES) {
        int count = min_int(TILE_QUERIES, n_queries - first);
        floats->formats[W_F32].matmul(&(Matmul){
            .out = scores,
            .x = q + first * stride,
            .panels = (const char *)keys,
            .tokens = count,
            .n_panels = ceil_div(length, PANEL),
            .depth = head_dim,
            .out_stride = padded(length),
            .x_stride = stride,
            .panel_bytes = head_dim * PANEL * sizeof(float),
            .column_bytes = PANEL * sizeof(float),
        });
        float totals[TILE_QUERIES];
        for (int query = 0; query < count; query++)
            totals[query] = floats->softmax(scores + query * padded(length), length, length).sum;
        floats->formats[W_F32].matmul(&(Matmul){
            .out = sums,
            .x = scores,
            .panels = (const char *)(k + pass->width),
            .tokens = count,
            .n_panels = ceil_div(head_dim, PANEL),
            .depth = length,
            .out_stride = padded(head_dim),
            .x_stride = padded(length),
            .panel_bytes = PANEL * sizeof(float),
            .column_bytes = stride * sizeof(float),
        });
        for (int query = 0; query < count; query++, out += pass->width) {
            float scale = 1 / totals[query];
            for (int i = 0; i < head_dim; i++) out[i] = sums[query * padded(head_dim) + i] * scale;
        }
    }
}

static void attend(const Pass *pass) {
    double pairs = 0;
    for (int text = 0; text < pass->texts.n_texts; text++)
        pairs += (double)text_length(pass, text) * text_length(pass, text);
    parallel(pass->runtime, attend_head, pass, pass->texts.n_texts * pass->model->shape.n_heads,
             2 * pairs * pass->width);
}

static void keep_first_tokens(Pass *pass) {
    pass->first_only = true, pass->n_rows = pass->texts.n_texts;
    for (int text = 0; text < pass->n_rows; text++)
        memmove(pass->x + text * pass->width, pass->x + first_row(pass, text) * pass->width,
                pass->width * sizeof(float));
}

/* out = epilogue(matrix x + bias) */
static void project(const Pass *pass, const Matrix *matrix, const float *bias, const float *x,
                    Epilogue epilogue, float *out, size_t out_width) {
    linear(pass->runtime, (Linear){
                              .matrix = matrix,
                              .bias = bias,
                              .tokens = pass->n_rows,
                              .x = x,
                              .epilogue = epilogue,
                              .scale = 1,
                              .out = out,
                              .out_width = out_width,
                              .prepared = pass->prepared,
                          });
}

static void run_layers(Pass pass, bool first_only) {
    const Shape *shape = &pass.model->shape;
    size_t width = pass.width, hidden_width = padded(shape->hidden_dim);
    pass.n_rows = first_row(&pass, pass.texts.n_texts);
    parallel(pass.runtime, embed_text, &pass, pass.texts.n_texts,
             (double)pass.n_rows * width * PANEL);
    normalise(&pass, &pass.model->embedding_norm);

    for (int index = 0; index < shape->n_layers; index++) {
        const EncoderLayer *layer = &pass.model->layers[index];
        for (int i = 0, done = 0; i < layer->n_qkv; done += layer->qkv[i++].n_panels * PANEL)
            project(&pass, &layer->qkv[i], layer->qkv_bias + done, pass.x, STORE, pass.qkv + done,
                    3 * width);
        if (first_only && index == shape->n_layers - 1) keep_first_tokens(&pass);
        attend(&pass);
        project(&pass, &layer->wo, layer->wo_bias, pass.attn_out, ADD, pass.x, width);
        normalise(&pass, &layer->attention_out_norm);
        project(&pass, &layer->up, layer->up_bias, pass.x, GELU, pass.hidden, hidden_width);
        project(&pass, &layer->down, layer->down_bias, pass.hidden, ADD, pass.x, width);
        normalise(&pass, &layer->ffn_out_norm);
    }
    for (size_t row = 0; row < (size_t)pass.n_rows; row++)
        memcpy(pass.out + row * shape->dim, pass.x + row * width, shape->dim * sizeof(float));
}

typedef struct {
    Pass whole;
    bool first_only;
    int tokens;         /* A micro-batch has the texts that start in a range of so many tokens. */
    size_t thread_rows; /* of each activation, for each thread */
} MicroBatches;

static void run_micro_batch(const void *argument, int item, int thread) {
    const MicroBatches *job = argument;
    Pass pass = job->whole;
    const int32_t *starts = pass.texts.starts;
    int first = 0, end;
    while (first < pass.texts.n_texts && starts[first] < item * job->tokens) first++;
    for (end = first; end < pass.texts.n_texts && starts[end] < (item + 1) * job->tokens;) end++;
    if (first == end) return;

    Runtime alone = runtime_of_thread(pass.runtime, thread);
    size_t row = thread * job->thread_rows;
    pass.runtime = &alone;
    pass.texts.starts += first, pass.texts.n_texts = end - first;
    pass.x += row * pass.width, pass.attn_out += row * pass.width, pass.qkv += 3 * row * pass.width;
    pass.hidden += row * padded(pass.model->shape.hidden_dim);
    pass.prepared = (char *)pass.prepared + row * pass.input_bytes;
    pass.out += (size_t)(job->first_only ? first : starts[first]) * pass.model->shape.dim;
    run_layers(pass, job->first_only);
}

bool encode(Runtime *runtime, const EncoderModel *model, const PackedTexts *texts, bool first_only,
            float *out) {
    Pass pass = {.runtime = runtime, .model = model, .texts = *texts, .out = out};
    pass.width = padded(model->shape.dim);
    int tokens = texts->starts[texts->n_texts], threads = runtime->threads, longest = 0;
    for (int text = 0; text < texts->n_texts; text++)
        longest = max_int(longest, text_length(&pass, text));
    if (!pool_ensure_threads(runtime->pool)) return false;

    /* One text must not be most of a thread's share, or the other threads would wait for it. */
    if (tokens / threads < max_int(2 * longest, MICRO_BATCH / 2)) {
        if (!reserve(runtime, &pass, tokens, longest)) return false;
        run_layers(pass, first_only);
        return true;
    }
    int count = threads * max_int(1, tokens / threads / MICRO_BATCH);
    MicroBatches job = {.whole = pass, .first_only = first_only, .tokens = ceil_div(tokens, count)};
    job.thread_rows = job.tokens + longest; /* The last of these is never written. */
    if (!reserve(runtime, &job.whole, threads * job.thread_rows, longest)) return false;
    pool_run(runtime->pool, threads, run_micro_batch, &job, ceil_div(tokens, job.tokens));
    return true;
}
