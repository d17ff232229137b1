/* What Python sees. cffi reads this file too, so it holds plain declarations only.
 * Python owns every buffer and checks every size and token id before a call. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Matrices are stored as panels of this many rows, with the rows across the vector lanes. Each
 * output is then one chain of multiply-adds in input order, however the work is divided. */
#define PANEL 16

typedef enum { FLOAT32, FLOAT16, BFLOAT16 } NumberType;

/* formats.h has their sizes, and each product.h draws their panels. */
typedef enum {
    W_F32,
    W_F16,
    W_BF16,
    W_INT8_F32, /* int8 as a file stores it, with float32 scales */
    W_INT8_F16, /* or with float16 scales */
    W_INT8_OWN, /* quantised while loading: groups of OWN_GROUP, with bfloat16 scales */
    W_Q4_0,     /* from here on, GGUF's block types */
    W_Q4_1,
    W_Q5_0,
    W_Q5_1,
    W_Q4_K,
    W_Q5_K,
    W_Q6_K,
    W_IQ4_NL,
    W_IQ4_XS,
    N_WEIGHT_FORMATS
} WeightFormat;

#define OWN_GROUP 32

/* Rows and columns past the end are zero. */
typedef struct Matrix {
    char *panels;
    int n_panels, columns;
    WeightFormat format;
    int group;   /* the columns that share a header: 1 for floats, and else a multiple of 4 */
    bool paired; /* each two panels give one of output, as in gate_up */
    const struct Matrix *next; /* in the order of use, for prefetching; may be NULL */
} Matrix;

typedef struct {
    const float *attention_norm, *ffn_norm; /* (dim), padded to whole panels like all vectors */
    /* wq, wk and wv, each starting a new panel. Neighbours of one format are one matrix. */
    Matrix qkv[3];
    int n_qkv;
    Matrix wo;
    Matrix gate_up; /* a panel of gate, a panel of up, and so on */
    Matrix down;
} Layer;

typedef struct {
    int dim, hidden_dim, n_layers, n_heads, n_kv_heads, head_dim, vocab_size;
    float norm_eps;
    NumberType cache_type; /* FLOAT32 or FLOAT16 */
} Shape;

typedef struct {
    Shape shape;
    Matrix embedding, classifier;
    const Layer *layers;
    const float *final_norm;
    const float *rope_cos, *rope_sin; /* (positions, head_dim / 2) */
} Model;

/* One token of a forward pass. Those of a sequence are adjacent and in order. */
typedef struct {
    char *cache;
    int token, position;
    bool wants_logits;
} Row;

/* Kernel sets are numbered from the most preferred. The name is NULL past the last. */
const char *kernel_set_name(int set);
bool kernel_set_supported(int set);
bool kernel_set_has_bf16(int set);

/* Threads and scratch memory, for one caller at a time. NULL if either ran out. */
typedef struct Runtime Runtime;
Runtime *runtime_create(int kernel_set, int threads);
void runtime_destroy(Runtime *runtime);

/* Row-major weights, as a format's packer reads them. */
typedef struct {
    const void *values; /* (n_rows, columns), or rows of GGUF blocks */
    const void *scales; /* (n_rows, columns / group), if the values are int8 */
    int n_rows;
    size_t row_bytes; /* of GGUF blocks */
} SourceRows;

/* Pack them into panels `panel`, `panel + step` and so on.
 * This and the next return false if memory or threads ran out. */
bool pack_matrix(Runtime *runtime, const Matrix *matrix, int panel, int step, SourceRows rows);

/* Fill a draft's matrix from another of the same shape. */
bool quantize_matrix(Runtime *runtime, const Matrix *matrix, const Matrix *source);

size_t matrix_bytes(const Matrix *matrix);

/* The size of a zeroed cache for that many positions, and of the part of one that they use. */
size_t cache_bytes(const Shape *shape, int positions);

/* Write the rows' keys and values to their caches, and the wanted logits, (wanted, vocab_size).
 * False if memory or threads ran out. */
bool forward(Runtime *runtime, const Model *model, const Row *rows, int n_rows, float *logits);

/* On every thread: read its own `each` floats (a multiple of 64), or do `each` multiply-adds. */
void probe_reads(const Runtime *runtime, const float *floats, size_t each, int repeats, int ahead);
void probe_arithmetic(const Runtime *runtime, size_t each);

/* Where each tensor starts in a TrainingModel's buffers: a multiple of PANEL, after zero padding.
 */
typedef struct {
    size_t attention_norm, wq, wk, wv, wo, ffn_norm, gate, up, down;
} LayerOffsets;

/* A model in training. Its four buffers hold row-major tensors, laid out alike. */
typedef struct {
    Shape shape;
    float *parameters, *gradients, *first_moments, *second_moments;
    size_t embedding, final_norm, classifier;
    const LayerOffsets *layers;
    const float *rope_cos, *rope_sin; /* (positions / PANEL, head_dim / 2, PANEL) */
    bool bf16; /* round the inputs of the weights' products; the kernel set must have it */
} TrainingModel;

/* As harness.trainer.AdamStep. */
typedef struct {
    float rate, beta1, beta2, second_scale, epsilon, keep, gradient_scale;
} AdamStep;

/* These three return false if memory or threads ran out. `count` is a multiple of PANEL.
 * `loss` is the sum over (sequences, time) of the cross-entropy where the target is not negative.
 * Going backward adds `weight` times its gradient. */
bool train_pass(Runtime *runtime, const TrainingModel *model, const int32_t *tokens,
                const int32_t *targets, int sequences, int time, bool backward, float weight,
                double *loss);
bool gradient_squares(Runtime *runtime, const TrainingModel *model, size_t offset, size_t count,
                      double *sum);
bool adam_update(Runtime *runtime, const TrainingModel *model, size_t offset, size_t count,
                 AdamStep step);
