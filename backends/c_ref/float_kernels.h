/* The float kernels, for the instruction set whose header was included first.
 * ../native/kernels.h says what each does. */
#pragma once
#include <math.h>

#include "matmul.h"
#include "sampling.h"
#include "training/kernels.h"

static void rmsnorm(float *out, const float *x, const float *gains, int n, float epsilon) {
    vec squares = {0};
    for (int i = 0; i < n; i += LANES) squares = vec_fma(vec_load(x + i), vec_load(x + i), squares);
    float scale = 1 / sqrtf(vec_sum(squares) / n + epsilon);
    for (size_t i = 0; i < padded(n); i += LANES)
        vec_store(out + i, vec_load(x + i) * scale * vec_load(gains + i));
}

static void layernorm(float *x, const float *gains, const float *bias, int n, float epsilon) {
    vec total = {0}, squares = {0};
    for (int i = 0; i < n; i += LANES) total += vec_load(x + i);
    float mean = vec_sum(total) / n;
    for (int i = 0; i < n; i += LANES) {
        vec centred = vec_select(vec_lane_numbers() < n - i, vec_load(x + i) - mean, vec_splat(0));
        squares = vec_fma(centred, centred, squares);
    }
    float scale = 1 / sqrtf(vec_sum(squares) / n + epsilon);
    for (int i = 0; i < n; i += LANES)
        vec_store(x + i, vec_fma((vec_load(x + i) - mean) * scale, vec_load(gains + i),
                                 vec_load(bias + i)));
}

static void rope(float *restrict head, const float *restrict cos, const float *restrict sin,
                 int head_dim, float scale) {
    for (int pair = 0; pair < head_dim / 2; pair++) {
        float a = head[2 * pair] * scale, b = head[2 * pair + 1] * scale;
        head[2 * pair] = a * cos[pair] - b * sin[pair];
        head[2 * pair + 1] = a * sin[pair] + b * cos[pair];
    }
}

static Softmax softmax(float *scores, int visible, int n) {
    vec top = vec_splat(-INFINITY), total = {0};
    int i = 0;
    for (; i + LANES <= visible; i += LANES) top = vec_max(top, vec_load(scores + i));
    if (i < visible) {
        vec last = vec_select(vec_lane_numbers() < visible - i, vec_load(scores + i),
                              vec_splat(-INFINITY));
        vec_store(scores + i, last);
        top = vec_max(top, last);
    }
    float max = vec_max_lane(top);
    for (i = 0; i < visible; i += LANES) {
        vec weights = vec_exp(vec_load(scores + i) - max);
        vec_store(scores + i, weights);
        total += weights;
    }
    for (; i < n; i += LANES) vec_store(scores + i, vec_splat(0));
    return (Softmax){.max = max, .sum = vec_sum(total)};
}

static void axpby(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_load(x + i), vec_splat(b), vec_load(y + i) * a));
}

static void apply_gate(float *out, const float *gate_up, int n, bool gelu) {
    for (int i = 0; i < n; i += PANEL, gate_up += 2 * PANEL)
        UNROLLED (v, PANEL_VECS) {
            vec gate = vec_load(gate_up + v * LANES), up = vec_load(gate_up + PANEL + v * LANES);
            vec_store(out + i + v * LANES, gate * vec_gate_sigmoid(gate, gelu) * up);
        }
}

/* gelu(x) = max(x, 0) - |x| P(z > |x|), for a standard normal z. The logarithm of that probability
 * is a polynomial, fitted so that the result is within 6e-7 of the true one. */
static void gelu_erf(float *out, const float *x, int n) {
    const float terms[] = {4.98669827e-3f, -3.6134772e-2f, -0.318584472f, -0.797800064f,
                           -0.693150699f};
    for (int i = 0; i < n; i += LANES) {
        vec value = vec_load(x + i), size = vec_abs(value), log_tail = vec_splat(-3.37987265e-4f);
        UNROLLED (k, 5) log_tail = vec_fma(log_tail, size, vec_splat(terms[k]));
        vec_store(out + i, vec_fma(-size, vec_exp(log_tail), vec_max(value, vec_splat(0))));
    }
}

static void gated(float *out, const float *x, const float *gate, int n, Activation activation) {
    for (int i = 0; i < n; i += LANES) {
        vec value = vec_load(gate + i);
        if (activation == SIGMOID)
            value = vec_sigmoid(value);
        else
            value *= vec_gate_sigmoid(value, activation == GELU_TANH);
        vec_store(out + i, vec_load(x + i) * value);
    }
}

static void softcap(float *x, int n, float cap) {
    for (int i = 0; i < n; i += LANES) /* tanh(z) = 2 sigmoid(2 z) - 1 */
        vec_store(x + i, (vec_sigmoid(vec_load(x + i) * (2 / cap)) - 0.5f) * (2 * cap));
}

static void convolve(float *out, const float *const *inputs, const float *weights, size_t stride,
                     int taps, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec sum = {0};
        for (int tap = 0; tap < taps; tap++)
            if (inputs[tap])
                sum = vec_fma(vec_load(inputs[tap] + i), vec_load(weights + tap * stride + i), sum);
        vec_store(out + i, sum);
    }
}

/* The columns of S are independent, so it is stored in strips of (key_dim, vecs) vectors, which fit
 * the first-level cache. The first loop reads a strip for both k and q, and the second updates it.
 */
INLINE void delta_strip(float *out, float *strip, const DeltaStep *step, const float *v, float kq,
                        int vecs) {
    const float *q = step->q, *k = step->k, decay = step->decay;
    const int key_dim = step->key_dim;
    vec recalled[2 * PANEL_VECS] = {{0}}, read[2 * PANEL_VECS] = {{0}}, update[2 * PANEL_VECS];
    for (int i = 0; i < key_dim; i++)
        UNROLLED (j, vecs) {
            vec old = vec_load(strip + (i * vecs + j) * LANES);
            recalled[j] = vec_fma(old, vec_splat(k[i]), recalled[j]);
            read[j] = vec_fma(old, vec_splat(q[i]), read[j]);
        }
    UNROLLED (j, vecs) {
        update[j] = (vec_load(v + j * LANES) - recalled[j] * decay) * step->beta;
        vec_store(out + j * LANES, vec_fma(update[j], vec_splat(kq), read[j] * decay));
    }
    for (int i = 0; i < key_dim; i++) {
        vec key = vec_splat(k[i]);
        UNROLLED (j, vecs) {
            float *at = strip + (i * vecs + j) * LANES;
            if (j % PANEL_VECS == 0) prefetch_line((uintptr_t)(at + key_dim * vecs * LANES), false);
            vec_store(at, vec_fma(key, update[j], vec_load(at) * decay));
        }
    }
}

static void delta_step(float *out, float *state, const DeltaStep *step) {
    vec products = {0};
    for (int i = 0; i < step->key_dim; i += LANES)
        products = vec_fma(vec_load(step->k + i), vec_load(step->q + i), products);
    float kq = vec_sum(products);
    int at = 0;
    for (; at + 2 * PANEL <= step->value_dim; at += 2 * PANEL)
        delta_strip(out + at, state + at * step->key_dim, step, step->v + at, kq, 2 * PANEL_VECS);
    if (at < step->value_dim)
        delta_strip(out + at, state + at * step->key_dim, step, step->v + at, kq, PANEL_VECS);
}

static void to_f16(uint16_t *out, int stride, const float *x, int n) {
    const vec limit = vec_splat(65504);
    for (int i = 0; i < n; i += LANES) {
        vec values = {0};
        if (i + LANES <= n)
            values = vec_load(x + i);
        else
            memcpy(&values, x + i, (n - i) * sizeof(float));
        halves rounded = vec_to_f16(
            vec_select(values > limit, limit, vec_select(values < -limit, -limit, values)));
        if (stride == 1 && i + LANES <= n)
            memcpy(out + i, &rounded, sizeof rounded);
        else
            for (int lane = 0; lane < min_int(LANES, n - i); lane++)
                out[(i + lane) * stride] = rounded[lane];
    }
}

/* From row-major floats to panels, and back. */
INLINE void transpose(char *restrict panel, const char *restrict rows, int n_rows, int columns,
                      size_t size) {
    for (int column = 0; column < columns; column++)
        for (int row = 0; row < n_rows; row++)
            memcpy(panel + ((size_t)column * PANEL + row) * size,
                   rows + ((size_t)row * columns + column) * size, size);
}

static void pack_panel(const Matrix *matrix, char *panel, SourceRows rows, int first, int count) {
    size_t size = number_bytes(format_layouts[matrix->format].number);
    const char *from = (const char *)rows.values + size * first * matrix->columns;
    /* With constant sizes, a whole panel is transposed by vector shuffles. */
    if (count < PANEL)
        transpose(panel, from, count, matrix->columns, size);
    else if (size == 4)
        transpose(panel, from, PANEL, matrix->columns, 4);
    else
        transpose(panel, from, PANEL, matrix->columns, 2);
}

static void dequantize_panel(float *out, const Matrix *matrix, int panel) {
    NumberType type = format_layouts[matrix->format].number;
    const char *from = panel_at(matrix, panel);
    for (int v = 0; v < matrix->columns * PANEL_VECS; v++)
        vec_store(out + v * LANES, vec_load_as_f32(from, v, type));
}

/* Loops that only read, or only multiply, with which `bench` measures the machine's limits. */
static float read_floats(const float *from, size_t n, int ahead) {
    enum { STREAMS = 4 };
    vec sums[STREAMS * PANEL_VECS] = {{0}};
    size_t length = n / STREAMS;
    for (const float *end = from + length; from < end; from += PANEL)
        UNROLLED (s, STREAMS) {
            if (ahead) prefetch_line((uintptr_t)(from + s * length) + ahead, true);
            UNROLLED (v, PANEL_VECS)
                sums[s * PANEL_VECS + v] += vec_load(from + s * length + v * LANES);
        }
    UNROLLED (i, STREAMS * PANEL_VECS - 1) sums[0] += sums[i + 1];
    return vec_sum(sums[0]);
}

static float multiply_add(size_t n) {
    vec sums[ACCUMULATORS];
    UNROLLED (i, ACCUMULATORS) sums[i] = vec_splat(i + 3);
    for (size_t done = 0; done < n; done += ACCUMULATORS * LANES)
        UNROLLED (i, ACCUMULATORS) sums[i] = vec_fma(sums[i], vec_splat(0.5f), vec_splat(1));
    UNROLLED (i, ACCUMULATORS - 1) sums[0] += sums[i + 1];
    return vec_sum(sums[0]);
}

#define FLOAT_FORMAT(its_matmul)                                                                   \
    {.matmul = its_matmul, .pack_panel = pack_panel, .dequantize_panel = dequantize_panel}

#define FLOAT_KERNELS                                                                              \
    {                                                                                              \
        .formats[W_F32] = FLOAT_FORMAT(matmul_f32),                                                \
        .formats[W_F16] = FLOAT_FORMAT(matmul_f16),                                                \
        .formats[W_BF16] = FLOAT_FORMAT(matmul_bf16),                                              \
        .rmsnorm = rmsnorm,                                                                        \
        .layernorm = layernorm,                                                                    \
        .gelu_erf = gelu_erf,                                                                      \
        .rope = rope,                                                                              \
        .softmax = softmax,                                                                        \
        .axpby = axpby,                                                                            \
        .gate = apply_gate,                                                                        \
        .gated = gated,                                                                            \
        .softcap = softcap,                                                                        \
        .convolve = convolve,                                                                      \
        .delta_step = delta_step,                                                                  \
        .to_f16 = to_f16,                                                                          \
        .sample = sample,                                                                          \
        .read_floats = read_floats,                                                                \
        .multiply_add = multiply_add,                                                              \
        .training = TRAINING_KERNELS,                                                              \
    }
