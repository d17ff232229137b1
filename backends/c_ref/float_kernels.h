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
        .rope = rope,                                                                              \
        .softmax = softmax,                                                                        \
        .axpby = axpby,                                                                            \
        .gate = apply_gate,                                                                        \
        .to_f16 = to_f16,                                                                          \
        .sample = sample,                                                                          \
        .read_floats = read_floats,                                                                \
        .multiply_add = multiply_add,                                                              \
        .training = TRAINING_KERNELS,                                                              \
    }
