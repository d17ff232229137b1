/* A whole forward pass, for any mix of sequences, in one call. Start reading at `forward`. */
#include <string.h>

#include "attention.h"
#include "linear.h"

typedef struct {
    Row *rows;
    float *x;         /* (rows, padded dim): the residual stream */
    float *qkv;       /* (rows, qkv_width) */
    float *attn_out;  /* (rows, q_width): the heads' outputs, side by side */
    float *hidden;    /* (rows, padded hidden_dim) */
    float *block_out; /* (rows, padded dim): a block's output, if it is to be normalised */
    void *prepared;   /* the input of the current matrix, in the form that it needs */
    Tile *tiles;
    float *partials;
} Activations;

static size_t wider_input(const Runtime *runtime, const Matrix *matrix, size_t widest) {
    size_t bytes = linear_input_bytes(runtime, matrix);
    return bytes > widest ? bytes : widest;
}

static size_t widest_input(const Runtime *runtime, const Model *model) {
    size_t widest = linear_input_bytes(runtime, &model->classifier);
    for (int index = 0; index < model->shape.n_layers; index++) {
        const Layer *layer = &model->layers[index];
        for (int i = 0; i < layer->n_qkv; i++)
            widest = wider_input(runtime, &layer->qkv[i], widest);
        widest = wider_input(runtime, &layer->wo, widest);
        widest = wider_input(runtime, &layer->gate_up, widest);
        widest = wider_input(runtime, &layer->down, widest);
    }
    return widest;
}

static bool reserve(Runtime *runtime, const Model *model, const Row *rows, size_t n,
                    Activations *a) {
    const Shape *shape = &model->shape;
    int last_position = 0;
    for (size_t i = 0; i < n; i++) last_position = max_int(last_position, rows[i].position);

    const ScratchPart parts[] = {
        {.pointer = &a->rows, .bytes = n * sizeof(Row)},
        {.pointer = &a->x, .bytes = n * padded(shape->dim) * sizeof(float)},
        {.pointer = &a->qkv, .bytes = n * qkv_width(shape) * sizeof(float)},
        {.pointer = &a->attn_out, .bytes = n * q_width(shape) * sizeof(float)},
        {.pointer = &a->hidden, .bytes = n * padded(shape->hidden_dim) * sizeof(float)},
        {.pointer = &a->block_out,
         .bytes = shape->post_norms ? n * padded(shape->dim) * sizeof(float) : 0},
        {.pointer = &a->prepared, .bytes = n * widest_input(runtime, model)},
        {.pointer = &a->tiles, .bytes = n * sizeof(Tile)},
        {.pointer = &a->partials, .bytes = attention_partial_bytes(runtime, shape, last_position)},
    };
    if (!scratch_divide(&runtime->shared, parts, sizeof parts / sizeof *parts)) return false;
    return thread_scratch_reserve(runtime, linear_thread_bytes(shape)) &&
           thread_scratch_reserve(runtime, float_panel_bytes(shape->dim)) &&
           thread_scratch_reserve(runtime, attention_thread_bytes(shape));
}

typedef struct {
    const Runtime *runtime;
    const Model *model;
    const Activations *a;
    const float *gains;
} RowJob;

static void embed(const void *argument, int i, int thread) {
    const RowJob *job = argument;
    const Activations *a = job->a;
    size_t width = padded(job->model->shape.dim), attn_out_width = q_width(&job->model->shape);
    /* No later step writes the padding of these two. */
    memset(a->x + (i + 1) * width - PANEL, 0, PANEL * sizeof(float));
    memset(a->attn_out + (i + 1) * attn_out_width - PANEL, 0, PANEL * sizeof(float));
    matrix_row(job->runtime, &job->model->embedding, a->rows[i].token, a->x + i * width, thread);
    for (size_t k = 0; k < width; k++) a->x[i * width + k] *= job->model->shape.embedding_scale;
}

/* Move the rows whose logits or hidden states are wanted to the front, and count them. */
static int keep_wanted(const Shape *shape, const Activations *a, int n) {
    size_t width = padded(shape->dim), qkv = qkv_width(shape);
    int kept = 0;
    for (int i = 0; i < n; i++) {
        bool is_wanted = a->rows[i].wants_logits || a->rows[i].hidden_states;
        if (is_wanted && kept < i) {
            a->rows[kept] = a->rows[i];
            memcpy(a->x + kept * width, a->x + i * width, width * sizeof(float));
            memcpy(a->qkv + kept * qkv, a->qkv + i * qkv, qkv * sizeof(float));
        }
        kept += is_wanted;
    }
    return kept;
}

/* Write entry `index` of the rows' hidden states. After the last, a row wants no more of them. */
static void store_hidden_states(const Runtime *runtime, const Model *model, const Activations *a,
                                int n, int index) {
    const Shape *shape = &model->shape;
    for (int i = 0; i < n; i++) {
        if (!a->rows[i].hidden_states) continue;
        const float *x = a->x + i * padded(shape->dim);
        float *out = a->rows[i].hidden_states + (size_t)index * shape->dim;
        if (index < shape->n_layers) {
            memcpy(out, x, shape->dim * sizeof(float));
        } else {
            float *normed = thread_scratch(runtime, 0); /* rmsnorm writes padding too. */
            runtime->floats->rmsnorm(normed, x, model->final_norm, shape->dim, shape->norm_eps);
            for (int k = 0; k < shape->dim; k++) out[k] = normed[k] * shape->logit_divisor;
            a->rows[i].hidden_states = NULL;
        }
    }
}

/* qkv = (wq, wk, wv) norm(x) */
static void project_qkv(const Runtime *runtime, const Shape *shape, const Layer *layer,
                        const Activations *a, int n) {
    float *out = a->qkv;
    for (const Matrix *matrix = layer->qkv; matrix < layer->qkv + layer->n_qkv; matrix++) {
        linear(runtime, (Linear){
                            .operation = QKV_PROJECTION,
                            .matrix = matrix,
                            .tokens = n,
                            .x = a->x,
                            .norm = layer->attention_norm,
                            .norm_eps = shape->norm_eps,
                            .epilogue = STORE,
                            .out = out,
                            .out_width = qkv_width(shape),
                            .prepared = a->prepared,
                        });
        out += matrix->n_panels * PANEL;
    }
}

static void add_normalised(const void *argument, int i, int thread) {
    (void)thread;
    const RowJob *job = argument;
    const Shape *shape = &job->model->shape;
    float *block_out = job->a->block_out + i * padded(shape->dim),
          *x = job->a->x + i * padded(shape->dim);
    job->runtime->floats->rmsnorm(block_out, block_out, job->gains, shape->dim, shape->norm_eps);
    job->runtime->floats->axpby(x, 1, block_out, shape->residual_scale, shape->dim);
}

/* x += residual_scale post_norm(matrix input) */
static void add_residual(const Runtime *runtime, const Model *model, const Matrix *matrix,
                         const float *post_norm, const float *input, const Activations *a, int n) {
    const Shape *shape = &model->shape;
    linear(runtime, (Linear){
                        .operation = input == a->hidden ? DOWN_PROJECTION : OUTPUT_PROJECTION,
                        .matrix = matrix,
                        .tokens = n,
                        .x = input,
                        .epilogue = post_norm ? STORE : ADD,
                        .scale = shape->residual_scale,
                        .out = post_norm ? a->block_out : a->x,
                        .out_width = padded(shape->dim),
                        .prepared = a->prepared,
                    });
    RowJob job = {.runtime = runtime, .model = model, .a = a, .gains = post_norm};
    if (post_norm) parallel(runtime, add_normalised, &job, n, 8.0 * n * shape->dim);
}

/* x += down (activation(gate norm(x)) up norm(x)) */
static void feed_forward(const Runtime *runtime, const Model *model, const Layer *layer,
                         const Activations *a, int n) {
    const Shape *shape = &model->shape;
    linear(runtime, (Linear){
                        .operation = GATE_UP_PROJECTION,
                        .matrix = &layer->gate_up,
                        .tokens = n,
                        .x = a->x,
                        .norm = layer->ffn_norm,
                        .norm_eps = shape->norm_eps,
                        .epilogue = shape->gelu ? GEGLU : SWIGLU,
                        .out = a->hidden,
                        .out_width = padded(shape->hidden_dim),
                        .prepared = a->prepared,
                    });
    add_residual(runtime, model, &layer->down, layer->ffn_post_norm, a->hidden, a, n);
}

/* logits = classifier norm(x) */
static void classify(const Runtime *runtime, const Model *model, const Activations *a, int n,
                     float *logits) {
    linear(runtime, (Linear){
                        .operation = CLASSIFIER,
                        .matrix = &model->classifier,
                        .tokens = n,
                        .x = a->x,
                        .norm = model->final_norm,
                        .norm_eps = model->shape.norm_eps,
                        .epilogue = STORE,
                        .out = logits,
                        .out_width = model->shape.vocab_size,
                        .prepared = a->prepared,
                    });
}

bool forward(Runtime *runtime, const Model *model, const Row *rows, int n, float *logits) {
    const Shape *shape = &model->shape;
    Activations a;
    if (!pool_ensure_threads(runtime->pool) || !reserve(runtime, model, rows, n, &a)) return false;
    memcpy(a.rows, rows, n * sizeof(Row));
    RowJob embedding = {.runtime = runtime, .model = model, .a = &a};
    trace_operation(runtime->settings.trace, EMBEDDING, 0, 0);
    parallel(runtime, embed, &embedding, n, (double)n * shape->dim * PANEL);

    for (int index = 0; index < shape->n_layers; index++) {
        const Layer *layer = &model->layers[index];
        Attention attention = {
            .runtime = runtime,
            .model = model,
            .layer = index,
            .rows = a.rows,
            .n_rows = n,
            .qkv = a.qkv,
            .out = a.attn_out,
            .tiles = a.tiles,
            .partials = a.partials,
        };
        store_hidden_states(runtime, model, &a, n, index);
        project_qkv(runtime, shape, layer, &a, n);
        if (index == shape->n_layers - 1) {
            /* Later tokens need only the keys and values of the last layer. */
            store_kv(&attention);
            attention.n_rows = n = keep_wanted(shape, &a, n);
            if (n == 0) return true;
        }
        attend(&attention);
        add_residual(runtime, model, &layer->wo, layer->attention_post_norm, a.attn_out, &a, n);
        feed_forward(runtime, model, layer, &a, n);
    }
    store_hidden_states(runtime, model, &a, n, shape->n_layers);
    n = keep_wanted(shape, &a, n);
    if (n) classify(runtime, model, &a, n, logits);
    return true;
}
