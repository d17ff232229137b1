/* The arithmetic that is compiled once for each instruction set. Kernels allocate nothing, and
 * a result never depends on what else is computed in the same call. */
#pragma once
#include <math.h>

#include "engine_api.h"
#include "formats.h"
#include "training.h"

/* out (tokens, n_panels * PANEL) = x (tokens, depth) times the transposed panels.
 * A whole group counts as one column, and x is as the format's InputKernels leave it. */
typedef struct {
    float *out;
    const void *x;
    const char *panels;
    int group; /* as in Matrix */
    int tokens, n_panels, depth;
    size_t out_stride, x_stride;      /* 32-bit words from one token to the next */
    size_t panel_bytes, column_bytes; /* from one panel to the next, and one column to the next */
    bool accumulate;                  /* continue the sums that are in out */
    ptrdiff_t prefetch_bytes;         /* prefetch the panels that lie this many bytes further on */
} Matmul;

/* How inputs are quantised for a matmul. */
typedef struct {
    /* Turn an input of the matrix into group_words(group) words for each group. */
    void (*quantize)(uint32_t *out, const Matrix *matrix, const float *x);
    int (*group_words)(int group);
} InputKernels;

/* All that differs from one weight format to another. Integer weights and inputs are encoded to
 * suit each set's dot product, so only the set that wrote them can read them. */
typedef struct {
    const InputKernels *input; /* NULL if the matmul takes floats */
    void (*matmul)(const Matmul *matmul);
    /* Pack `count` rows from `first` on, at most PANEL. NULL if no file stores this format. */
    void (*pack_panel)(const Matrix *matrix, char *panel, SourceRows rows, int first, int count);
    /* Convert a panel to float32, (columns, PANEL), and back. The second is NULL unless we
     * quantise to this format. Both go on to the end of the last group. */
    void (*dequantize_panel)(float *out, const Matrix *matrix, int panel);
    void (*quantize_panel)(char *panel, const float *columns, int n);
} FormatKernels;

/* Softmax weights before their division: weights[i] = exp(score[i] - max), which add to sum. */
typedef struct {
    float max, sum;
} Softmax;

typedef enum { SIGMOID, SILU, GELU_TANH } Activation;

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

/* One token's inputs to one value head of the gated delta rule. */
typedef struct {
    const float *q, *k, *v;
    int key_dim, value_dim; /* The second is padded. */
    float decay, beta;
} DeltaStep;

/* The scratch for sampling from n logits: a sum for each block, and 9 bytes for each token. */
enum { SAMPLING_BLOCK = 256 };
static inline size_t sampling_bytes(int n) {
    return ceil_div(n, SAMPLING_BLOCK) * (sizeof(double) + 9 * SAMPLING_BLOCK);
}

/* Vectors are padded to whole panels. */
typedef struct {
    FormatKernels formats[N_WEIGHT_FORMATS]; /* the float ones */
    void (*rmsnorm)(float *out, const float *x, const float *gains, int n, float epsilon);
    /* In place. The padding of x, gains and bias is zero. */
    void (*layernorm)(float *x, const float *gains, const float *bias, int n, float epsilon);
    /* Rotate the adjacent pairs of one head, and scale them. Needs no padding. */
    void (*rope)(float *head, const float *cos, const float *sin, int head_dim, float scale);
    /* Turn the first `visible` scores into weights, and the rest of the n into zeros. */
    Softmax (*softmax)(float *scores, int visible, int n);
    /* y = a y + b x */
    void (*axpby)(float *y, float a, const float *x, float b, int n);
    /* out (n) = silu(gate) up or gelu_tanh(gate) up, from alternating panels of gate and up (2 n).
     */
    void (*gate)(float *out, const float *gate_up, int n, bool gelu);
    void (*gelu_erf)(float *out, const float *x, int n);
    /* out = x activation(gate) */
    void (*gated)(float *out, const float *x, const float *gate, int n, Activation activation);
    /* x = cap tanh(x / cap) */
    void (*softcap)(float *x, int n, float cap);
    /* out = the sum over the taps of inputs[tap] weights[tap], whose rows are `stride` apart. An
     * input that is NULL counts as zeros. */
    void (*convolve)(float *out, const float *const *inputs, const float *weights, size_t stride,
                     int taps, int n);
    /* S = decay S; S += beta k (v - S^T k)^T; out = S^T q. S has key_dim * value_dim floats, in an
     * order that only this kernel knows. */
    void (*delta_step)(float *out, float *state, const DeltaStep *step);
    /* Round to float16, `stride` apart, clamping to its range. Needs no padding. */
    void (*to_f16)(uint16_t *out, int stride, const float *x, int n);
    /* As sample_token in engine_api.h. Needs no padding. */
    int (*sample)(const float *logits, int n, Sampling sampling, double uniform, void *scratch);
    /* For measuring the machine: add up n floats, prefetching if ahead is not 0; do n
     * multiply-adds. */
    float (*read_floats)(const float *from, size_t n, int ahead);
    float (*multiply_add)(size_t n);
    TrainingKernels training;
} FloatKernels;

typedef struct {
    const char *name;
    bool (*supported)(void);
    const FloatKernels *floats;
    const FormatKernels *integers; /* (N_WEIGHT_FORMATS): the formats that `floats` lacks */
    const GemmKernels *bf16;       /* for training; may be NULL */
} KernelSet;

extern const KernelSet kernel_sets[];

/* Rearrange rows of GGUF blocks as ../quant_int8/codes.h draws them. No weight changes. */
void pack_gguf_blocks(const Matrix *matrix, char *panel, SourceRows rows, int first, int count);
