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

/* formats.h has their sizes, and each matmul header draws their panels. */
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

/* Vectors are padded to whole panels. Those that a model lacks are NULL. */
typedef struct {
    const float *attention_norm, *ffn_norm, *attention_post_norm, *ffn_post_norm; /* (dim) */
    const float *wq_bias, *wk_bias, *wv_bias;
    const float *q_norm, *k_norm;     /* (head_dim) */
    const float *rope_cos, *rope_sin; /* (positions, head_dim / 2) */
    int window;                       /* the sliding window, in positions */
    /* wq, wk and wv, each starting a new panel. Neighbours of one format are one matrix. */
    Matrix qkv[3];
    int n_qkv;
    Matrix wo;
    Matrix gate_up; /* a panel of gate, a panel of up, and so on */
    Matrix down;
} Layer;

typedef struct {
    int dim, hidden_dim, n_layers, n_heads, n_kv_heads, head_dim, vocab_size;
    float norm_eps, embedding_scale, score_scale, residual_scale, logit_divisor;
    bool gelu, qk_norm, post_norms;
    NumberType cache_type; /* FLOAT32 or FLOAT16 */
} Shape;

typedef struct {
    Shape shape;
    Matrix embedding, classifier;
    const Layer *layers;
    const float *final_norm; /* divided by logit_divisor */
} Model;

/* One token of a forward pass. Those of a sequence are adjacent and in order. */
typedef struct {
    char *cache; /* its sequence's KV cache */
    int token, position;
    bool wants_logits;
    /* NULL, or out, (n_layers + 1, dim): each layer's input, then the final norm's output. */
    float *hidden_states;
} Row;

/* Kernel sets are numbered from the most preferred. The name is NULL past the last. */
const char *kernel_set_name(int set);
bool kernel_set_supported(int set);
bool kernel_set_has_bf16(int set);

/* Threads and scratch memory, for one caller at a time. NULL if either ran out. */
typedef struct Runtime Runtime;
Runtime *runtime_create(int kernel_set, int threads);
void runtime_destroy(Runtime *runtime);
void runtime_free_activations(Runtime *runtime);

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

/* Whole rows of a file, in the number type or the GGUF blocks of the matrix's format. For
 * W_INT8_F16 those are Q8_0's blocks. */
typedef struct {
    Matrix matrix;
    int step; /* this and `panel` are as for pack_matrix */
    int file; /* a descriptor */
    size_t row_bytes;
    int head_dim; /* if not 0, the two halves of each head of this many rows are interleaved */
    int panel, n_rows;
    int64_t offset;
    bool packed; /* out: it stays false if the rows cannot be read, or hold NaN or infinity */
} FileChunk;

typedef struct {
    FileChunk *chunks;
    int n_chunks;
    bool cancelled; /* another thread may set this, to skip the chunks that have not begun */
} FileLoad;

/* Read and pack the chunks on all threads. False, with none packed, if memory or threads ran out.
 */
bool pack_from_files(Runtime *runtime, FileLoad *load);

/* Fill a self-draft model's matrix by re-quantising another of the same shape. */
bool quantize_matrix(Runtime *runtime, const Matrix *matrix, const Matrix *source);

size_t matrix_bytes(const Matrix *matrix);

/* The bytes of KV cache for that many positions. They are a prefix of any larger cache. */
size_t cache_bytes(const Shape *shape, int positions);

/* Write the rows' keys and values to their KV caches, any hidden states, and the wanted logits,
 * (wanted, vocab_size). False if memory or threads ran out. */
bool forward(Runtime *runtime, const Model *model, const Row *rows, int n_rows, float *logits);

/* On every thread: read its own `each` floats (a multiple of 64), or do `each` multiply-adds. */
void probe_reads(const Runtime *runtime, const float *floats, size_t each, int repeats, int ahead);
void probe_arithmetic(const Runtime *runtime, size_t each);

/* A row-major tensor, padded to whole panels. If the model lacks it `values` is NULL, and if it is
 * frozen `gradient` is. */
typedef struct {
    float *values, *gradient;
} Parameter;

typedef struct {
    Parameter weights, bias;
    const Matrix *frozen;     /* in place of `weights`, in any format */
    Parameter lora_a, lora_b; /* (rank, inputs) and (outputs, rank) */
    int outputs, inputs;
} TrainingMatrix;

typedef struct {
    Parameter attention_norm, ffn_norm, attention_post_norm, ffn_post_norm, q_norm, k_norm;
    TrainingMatrix qkv[3], wo, gate_up[2], down;
    const float *rope_cos, *rope_sin; /* (positions / PANEL, head_dim / 2, PANEL), or NULL */
    int window;
} TrainingLayer;

/* A model in training. What is trained lies in four buffers, laid out alike. */
typedef struct {
    Shape shape;
    float *parameters, *gradients, *first_moments, *second_moments;
    TrainingMatrix embedding, classifier;
    Parameter final_norm;
    const TrainingLayer *layers;
    int rank; /* of the adapters, or 0 */
    float adapter_scale;
    bool bf16; /* round the inputs of the weights' matmuls; the kernel set must have it */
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
