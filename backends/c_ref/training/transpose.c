/* Training changes the weights at every step, so it packs a block just before using it. */
#include "transpose.h"

#include <string.h>

#include "../../native/sizes.h"

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...)                                                                         \
    __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

static inline void transpose_4x4(float *to, size_t to_stride, const float *from, size_t stride) {
    four a = *(const four *)from, b = *(const four *)(from + stride);
    four c = *(const four *)(from + 2 * stride), d = *(const four *)(from + 3 * stride);
    four ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    four cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(four *)to = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(four *)(to + to_stride) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(four *)(to + 2 * to_stride) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(four *)(to + 3 * to_stride) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

void transpose(float *to, size_t to_stride, const float *from, size_t from_stride, int rows,
               int columns) {
    int even_rows = rows / 4 * 4, even_columns = columns / 4 * 4;
    for (int first = 0; first < even_rows; first += PANEL) /* whole cache lines of `to` */
        for (int column = 0; column < even_columns; column += 4)
            for (int row = first; row < smaller(first + PANEL, even_rows); row += 4)
                transpose_4x4(to + column * to_stride + row, to_stride,
                              from + row * from_stride + column, from_stride);
    for (int row = 0; row < rows; row++)
        for (int column = row < even_rows ? even_columns : 0; column < columns; column++)
            to[column * to_stride + row] = from[row * from_stride + column];
}

static void clear_last_panel(float *panels, int depth, int n) {
    if (n % PANEL)
        memset(panels + (size_t)(n / PANEL) * depth * PANEL, 0, depth * PANEL * sizeof(float));
}

void pack_columns(float *panels, const float *b, size_t stride, int depth, int n) {
    clear_last_panel(panels, depth, n);
    for (int k = 0; k < depth; k++, b += stride) {
        float *to = panels + k * PANEL;
        int i = 0;
        for (; i + PANEL <= n; i += PANEL, to += depth * PANEL) {
            __builtin_prefetch((void *)((uintptr_t)(b + i) + 8 * stride * sizeof(float)));
            memcpy(to, b + i, PANEL * sizeof(float));
        }
        if (i < n) memcpy(to, b + i, (n - i) * sizeof(float));
    }
}

void pack_rows(float *panels, const float *transposed, size_t stride, int depth, int n) {
    clear_last_panel(panels, depth, n);
    for (int i = 0; i < n; i += PANEL)
        transpose(panels + (size_t)i * depth, PANEL, transposed + i * stride, stride,
                  smaller(PANEL, n - i), depth);
}
