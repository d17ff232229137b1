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
    int index;                 /* among the model's matrices */
} Matrix;

/* LoRA on one matrix, whose output gains B A x. Both are in a float format. */
typedef struct {
    Matrix a; /* the A of each tensor in the matrix, stacked. With no panels, there is no update. */
    Matrix b; /* times the scale, with the matrix's order of panels and `rank` columns */
    const int *offsets; /* for each panel of b, where its inputs start in A x */
} LowRankUpdate;

typedef struct {
    const LowRankUpdate *updates; /* by Matrix.index */
    int width;                    /* of the widest A x, padded */
} Adapter;

typedef struct {
    int dim, hidden_dim, n_layers, n_heads, n_kv_heads, head_dim, vocab_size;
    float norm_eps, embedding_scale, score_scale, residual_scale, logit_divisor;
    bool gelu, qk_norm, post_norms;
    NumberType cache_type; /* FLOAT32 or FLOAT16 */
} Shape;

typedef enum { ATTENTION_MIXER, CONV_MIXER, DELTA_MIXER } Mixer;

typedef struct {
    Matrix gate_up; /* a panel of gate, a panel of up, and so on */
    Matrix down;
} FeedForward;

/* Vectors are padded to whole panels. What a layer lacks is NULL or 0. */
typedef struct {
    Shape shape; /* the model's, with this layer's head size */
    Mixer mixer;
    const float *attention_norm, *ffn_norm, *attention_post_norm, *ffn_post_norm; /* (dim) */
    /* The mixer's input projections, such as wq, wk and wv, each starting a new panel. Neighbours
     * of one format are one matrix. */
    Matrix qkv[4];
    int n_qkv;
    Matrix wo;

    const float *wq_bias, *wk_bias, *wv_bias;
    const float *q_norm, *k_norm, *v_norm; /* (head_dim) */
    const float *rope_cos, *rope_sin;      /* (positions, rope_stride) */
    int rope_stride;
    int window;         /* the sliding window, in positions */
    int n_gates;        /* on attention's output: one for each head, or for each element */
    int kv_layers_back; /* It reads the keys and values of the layer this many before it. */

    /* (taps, dim), or for the delta rule (key heads, taps, the channels of a record in delta.c) */
    const float *conv;
    const float *delta_alpha_bias, *delta_rate, *delta_norm;

    FeedForward ffn;
    const FeedForward *experts; /* in place of ffn */
    Matrix router;
    const float *expert_bias;

    Matrix ple_gate, ple_down;
    const float *ple_post_norm, *layer_scale;

    /* lay_out sets these. */
    size_t qkv_width, cache_offset, span_bytes;
    int delta_index; /* among the layers that have a recurrent state */
} Layer;

#define MAX_CONV_TAPS 16

/* As harness.config.DeltaSpec. */
typedef struct {
    int n_key_heads, n_value_heads, key_dim, value_dim;
    const float *qk_gains; /* (2, key_dim): with these, an RMSNorm gives q and k their lengths */
} DeltaShape;

/* As harness.config.ExpertSpec. */
typedef struct {
    int count, used;
    bool sigmoid, normalised;
    float scale;
} Routing;

typedef struct {
    Shape shape;
    Matrix embedding, classifier;
    Layer *layers;
    const float *final_norm; /* divided by logit_divisor */
    float logit_softcap;
    int conv_taps;
    DeltaShape delta;
    Routing routing;
    int ple_dim;
    Matrix ple_projection;
    const float *ple_norm;

    /* lay_out sets these, and makes shape.head_dim the largest. */
    int qkv_width, mixed_width, hidden_width; /* of the widest layer */
    int last_cached_layer, n_delta_layers;
} Model;

/* Call this once, when the matrices have their sizes. */
void lay_out(Model *model);

/* The bytes of KV cache for that many positions. They are a prefix of any larger cache. */
size_t cache_bytes(size_t span_bytes, int positions);

/* A sequence's recurrent state, and where it starts from in one pass. delta.c has the layout. */
#define DELTA_HISTORY 32
typedef struct {
    float *state;
    const float *source; /* the state itself, or a snapshot to restore */
    int source_length;   /* The tokens from there to the first row's are replayed. */
    float *history;      /* the inputs of the latest DELTA_HISTORY positions */
} Recurrence;

size_t delta_state_bytes(const Model *model);
size_t delta_history_bytes(const Model *model);

/* One token of a forward pass. Those of a sequence are adjacent and in order. A row whose position
 * goes back starts another branch of a tree, and overwrites the cache from there on. A model with
 * recurrent state or shared KV caches takes no trees. */
typedef struct {
    char *cache;            /* its sequence's KV cache */
    const Adapter *adapter; /* its sequence's, or NULL */
    int token, position;
    bool wants_logits;
    /* NULL, or out, (n_layers + 1, dim): each layer's input, then the final norm's output. */
    float *hidden_states;
    const float *ple;             /* (n_layers, ple_dim): the token's per-layer embeddings */
    const Recurrence *recurrence; /* set in the first row of each sequence */
    float *snapshot;              /* NULL, or out: the recurrent state after this token */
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
