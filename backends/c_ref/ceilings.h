/* Loops that only read, or only multiply: the machine's limits, for any instruction set. */
#pragma once
#include "../native/kernels.h"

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
    UNROLLED (i, ACCUMULATORS) sums[i] = vec_all(i + 3);
    for (size_t done = 0; done < n; done += ACCUMULATORS * LANES)
        UNROLLED (i, ACCUMULATORS) sums[i] = vec_fma(sums[i], vec_all(0.5f), vec_all(1));
    UNROLLED (i, ACCUMULATORS - 1) sums[0] += sums[i + 1];
    return vec_sum(sums[0]);
}
