/* A linear layer over all tokens, with an RMSNorm before it and an epilogue after it fused in. */
#pragma once
#include "runtime.h"

typedef enum {
    STORE,   /* out = W x */
    ADD,     /* out += scale W x */
    SWIGLU,  /* out = silu(gate x) (up x) */
    GEGLU,   /* out = gelu_tanh(gate x) (up x) */
    GELU,    /* out = gelu_erf(W x) */
    SOFTCAP, /* out = scale tanh(W x / scale) */
} Epilogue;

/* The adapters of a pass's tokens. Adjacent tokens with the same one are multiplied together. */
typedef struct {
    const Row *rows; /* NULL if no token has an adapter */
    float *low_rank; /* scratch for A x, (tokens, width) */
    int width;
} Adapters;

typedef struct {
    Operation operation;
    const Matrix *matrix;
    const float *bias; /* if set, it is added to W x before the epilogue */
    int tokens;
    const float *x;    /* (tokens, padded columns) */
    const float *norm; /* if set, x is first normalised, with these gains */
    float norm_eps;
    const int *x_rows; /* if set, each token's row of x; it needs a norm, and takes no adapter */
    Epilogue epilogue;
    float scale;
    float *out;       /* (tokens, out_width) */
    size_t out_width; /* the padded number of outputs; with STORE or SOFTCAP it may be the exact
                         number */
    void *prepared;   /* scratch of linear_input_bytes for each token */
    Adapters adapters;
} Linear;

size_t linear_input_bytes(const Runtime *runtime, const Matrix *matrix);
size_t linear_thread_bytes(const Shape *shape);
void linear(const Runtime *runtime, Linear linear);
