/* What Python sees of the BERT encoder. cffi reads this file too. */
#pragma once
#include "api.h"

typedef struct {
    const float *gains, *bias; /* (dim) */
} LayerNorm;

/* Vectors are padded to whole panels. */
typedef struct {
    Matrix qkv[3]; /* as in Layer */
    int n_qkv;
    Matrix wo, up, down;
    const float *qkv_bias, *wo_bias, *up_bias, *down_bias;
    LayerNorm attention_out_norm, ffn_out_norm;
} EncoderLayer;

typedef struct {
    Shape shape;
    Matrix embedding;
    const float *position_embedding, *token_type_embedding; /* (rows, padded dim) */
    LayerNorm embedding_norm;
    const EncoderLayer *layers;
} EncoderModel;

/* As harness.encoder.PackedTexts. */
typedef struct {
    const int32_t *tokens, *types, *starts;
    int n_texts;
} PackedTexts;

/* Write the last layer's output: (tokens, dim), or with `first_only` (n_texts, dim).
 * False if memory or threads ran out. */
bool encode(Runtime *runtime, const EncoderModel *model, const PackedTexts *texts, bool first_only,
            float *out);
