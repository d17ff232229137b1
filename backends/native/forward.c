/* The layer loop: a whole forward pass, for any mix of sequences, in one call. */
#include <string.h>

#include "attention.h"
#include "linear.h"

typedef struct {
    Row *rows;
    float *x;        /* (rows, padded dim): the residual stream */
    float *qkv;      /* (rows, qkv_width) */
    float *gathered; /* (rows, q_width): what attention found */
    float *hidden;   /* (rows, padded hidden_dim) */
    void *prepared;  /* the input of the current matrix, in the form that it needs */
    Tile *tiles;
    float *partials;
} Activations;

static size_t widest_input(const Runtime *runtime, const Model *model) {
    size_t widest = linear_input_bytes(runtime, &model->classifier);
    for (const Layer *layer = model->layers; layer < model->layers + model->shape.n_layers;
         layer++) {
        const Matrix *matrices[] = {&layer->qkv, &layer->wo, &layer->gate_up, &layer->down};
        for (int i = 0; i < 4; i++)
            if (linear_input_bytes(runtime, matrices[i]) > widest)
                widest = linear_input_bytes(runtime, matrices[i]);
    }
    return widest;
}

static bool reserve(Runtime *runtime, const Model *model, const Row *rows, size_t n,
                    Activations *activations) {
    const Shape *shape = &model->shape;
    int last_position = 0;
    for (size_t i = 0; i < n; i++) last_position = larger(last_position, rows[i].position);

    size_t sizes[] = {
        n * sizeof(Row),
        n * padded(shape->dim) * sizeof(float),
        n * qkv_width(shape) * sizeof(float),
        n * q_width(shape) * sizeof(float),
        n * padded(shape->hidden_dim) * sizeof(float),
        n * widest_input(runtime, model),
        n * sizeof(Tile),
        attention_partial_bytes(runtime, shape, last_position),
    };
    void *at[8];
    if (!scratch_divide(&runtime->shared, sizes, at, 8)) return false;
    *activations = (Activations){at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]};
    return thread_scratch_reserve(runtime, linear_thread_bytes(shape)) &&
           thread_scratch_reserve(runtime, attention_thread_bytes(shape));
}

static void embed(const Runtime *runtime, const Model *model, const Activations *a, int n) {
    size_t width = padded(model->shape.dim), gathered_width = q_width(&model->shape);
    for (int i = 0; i < n; i++) {
        /* No later step writes the padding of these two. */
        memset(a->x + (i + 1) * width - PANEL, 0, PANEL * sizeof(float));
        memset(a->gathered + (i + 1) * gathered_width - PANEL, 0, PANEL * sizeof(float));
        matrix_row(runtime, &model->embedding, a->rows[i].token, a->x + i * width);
    }
}

/* Move the rows whose logits are wanted to the front, and count them. */
static int keep_wanted(const Shape *shape, const Activations *a, int n) {
    size_t width = padded(shape->dim), qkv = qkv_width(shape);
    int kept = 0;
    for (int i = 0; i < n; i++) {
        if (a->rows[i].wants_logits && kept < i) {
            a->rows[kept] = a->rows[i];
            memcpy(a->x + kept * width, a->x + i * width, width * sizeof(float));
            memcpy(a->qkv + kept * qkv, a->qkv + i * qkv, qkv * sizeof(float));
        }
        kept += a->rows[i].wants_logits;
    }
    return kept;
}

bool forward(Runtime *runtime, const Model *model, const Row *rows, int n, float *logits) {
    const Shape *shape = &model->shape;
    size_t dim = padded(shape->dim), hidden_dim = padded(shape->hidden_dim);
    float eps = shape->norm_eps;
    Activations a;
    if (!pool_revive(runtime->pool) || !reserve(runtime, model, rows, n, &a)) return false;
    memcpy(a.rows, rows, n * sizeof(Row));
    embed(runtime, model, &a, n);

    for (int index = 0; index < shape->n_layers; index++) {
        const Layer *layer = &model->layers[index];
        linear(runtime, (Linear){&layer->qkv, n, a.x, layer->attention_norm, eps, STORE, a.qkv,
                                 qkv_width(shape), a.prepared});
        Attention attention = {model, index, a.rows, n, a.qkv, a.gathered, a.tiles, a.partials};
        store_kv(runtime, &attention);

        /* Later tokens need only the keys and values of the last layer, which are now stored. */
        if (index == shape->n_layers - 1) attention.n_rows = n = keep_wanted(shape, &a, n);
        if (n == 0) return true;

        attend(runtime, &attention);
        linear(runtime, (Linear){&layer->wo, n, a.gathered, NULL, 0, ADD, a.x, dim, a.prepared});
        linear(runtime, (Linear){&layer->gate_up, n, a.x, layer->ffn_norm, eps, SWIGLU, a.hidden,
                                 hidden_dim, a.prepared});
        linear(runtime, (Linear){&layer->down, n, a.hidden, NULL, 0, ADD, a.x, dim, a.prepared});
    }
    linear(runtime, (Linear){&model->classifier, n, a.x, model->final_norm, eps, STORE, logits,
                             shape->vocab_size, a.prepared});
    return true;
}
