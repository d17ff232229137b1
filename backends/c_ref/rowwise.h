/* The float kernels that work on one vector at a time, for any instruction set.
 * ../native/kernels.h says what each does. */
#pragma once
#include <math.h>

#include "../native/kernels.h"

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
    vec top = vec_all(-INFINITY), total = {0};
    int i = 0;
    for (; i + LANES <= visible; i += LANES) top = vec_max(top, vec_load(scores + i));
    if (i < visible) {
        vec last =
            vec_select(vec_lane_numbers() < visible - i, vec_load(scores + i), vec_all(-INFINITY));
        vec_store(scores + i, last);
        top = vec_max(top, last);
    }
    float max = vec_largest(top);
    for (i = 0; i < visible; i += LANES) {
        vec weights = vec_exp(vec_load(scores + i) - max);
        vec_store(scores + i, weights);
        total += weights;
    }
    for (; i < n; i += LANES) vec_store(scores + i, vec_all(0));
    return (Softmax){.max = max, .sum = vec_sum(total)};
}

static void blend(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_load(x + i), vec_all(b), vec_load(y + i) * a));
}

static void apply_gate(float *out, const float *gate_up, int n, bool gelu) {
    for (int i = 0; i < n; i += PANEL, gate_up += 2 * PANEL)
        UNROLLED (v, PANEL_VECS) {
            vec gate = vec_load(gate_up + v * LANES), up = vec_load(gate_up + PANEL + v * LANES);
            vec_store(out + i + v * LANES, gate * vec_openness(gate, gelu) * up);
        }
}

static void narrow(uint16_t *out, int stride, const float *x, int n) {
    const vec limit = vec_all(65504);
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
            for (int lane = 0; lane < smaller(LANES, n - i); lane++)
                out[(i + lane) * stride] = rounded[lane];
    }
}
