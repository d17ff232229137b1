/* Laying out the operands of a product, a square of LANES words at a time, for any instruction
 * set. A file that puts two numbers in a word defines PER_WORD and `to_words` first. */
#pragma once
#include "../../native/kernels.h"

#ifndef PER_WORD
#define PER_WORD 1
#define to_words(first, second) (first)
#endif

enum { SQUARE_DEPTH = LANES * PER_WORD };

INLINE void transpose_square(vec square[LANES]) {
    UNROLLED (round, __builtin_ctz(LANES)) {
        vec zipped[LANES];
        UNROLLED (i, LANES) zipped[i] = vec_zip(square[i / 2], square[i / 2 + LANES / 2], i % 2);
        UNROLLED (i, LANES) square[i] = zipped[i];
    }
}

/* A vector for each row, or for each word of depth if the source is transposed. */
INLINE void load_square(vec square[LANES], const float *from, size_t stride, bool transposed) {
    UNROLLED (i, LANES) {
        const float *first = from + i * (transposed ? PER_WORD : 1) * stride;
        vec a = vec_load(first), b = a;
        if (PER_WORD > 1) b = vec_load(first + (transposed ? stride : LANES));
        bool zip = PER_WORD > 1 && transposed;
        square[i] = to_words(zip ? vec_zip(a, b, false) : a, zip ? vec_zip(a, b, true) : b);
    }
}

/* A square that overhangs the matrix is read from a copy that is filled out with zeros. */
static void copy_edge(float *spare, const float *from, size_t stride, int lines, int length) {
    memset(spare, 0, SQUARE_DEPTH * SQUARE_DEPTH * sizeof(float));
    for (int i = 0; i < lines && length > 0; i++)
        memcpy(spare + i * SQUARE_DEPTH, from + i * stride, length * sizeof(float));
}

/* to_stride is 0 for panels. */
INLINE void pack_square(float *to, size_t to_stride, const Operand *m, int row, int k,
                        bool transposed, bool panels) {
    int rows = smaller(LANES, m->rows - row), depth = smaller(SQUARE_DEPTH, m->depth - k);
    size_t stride = m->stride;
    const float *from = m->values + (rows <= 0    ? 0
                                     : transposed ? k * stride + row
                                                  : row * stride + k);
    float spare[SQUARE_DEPTH * SQUARE_DEPTH];
    if (rows < LANES || depth < SQUARE_DEPTH) {
        copy_edge(spare, from, stride, transposed ? depth : rows, transposed ? rows : depth);
        from = spare, stride = SQUARE_DEPTH;
    } else { /* the same square in the lines that are read next */
        int lines = transposed ? SQUARE_DEPTH : LANES;
        UNROLLED (i, lines)
            UNROLLED (part, SQUARE_DEPTH / lines)
                prefetch_line((uintptr_t)from + 4 * ((lines + i) * stride + part * LANES), false);
    }
    vec square[LANES];
    load_square(square, from, stride, transposed);
    if (panels != transposed) transpose_square(square);

    int word = k / PER_WORD, words = divide_up(depth, PER_WORD);
    if (panels) {
        to += ((size_t)(row / PANEL) * divide_up(m->depth, PER_WORD) + word) * PANEL + row % PANEL;
        UNROLLED (i, LANES)
            if (i < words) vec_store(to + i * PANEL, square[i]);
    } else if (to += row * to_stride + word, rows == LANES && words == LANES) {
        UNROLLED (i, LANES) vec_store(to + i * to_stride, square[i]);
    } else {
        UNROLLED (i, LANES) vec_store(spare + i * LANES, square[i]);
        for (int i = 0; i < rows; i++)
            memcpy(to + i * to_stride, spare + i * LANES, words * sizeof(float));
    }
}

/* The source is read in the order of its memory. */
INLINE void pack(float *to, size_t to_stride, const Operand *m, bool panels) {
    int rows = panels ? (int)padded(m->rows) : m->rows;
    if (m->transposed)
        for (int k = 0; k < m->depth; k += SQUARE_DEPTH)
            for (int row = 0; row < rows; row += LANES)
                pack_square(to, to_stride, m, row, k, true, panels);
    else
        for (int row = 0; row < rows; row += LANES)
            for (int k = 0; k < m->depth; k += SQUARE_DEPTH)
                pack_square(to, to_stride, m, row, k, false, panels);
}

static void pack_panels(float *to, Operand from) { pack(to, 0, &from, true); }
static void pack_rows(float *to, size_t stride, Operand from) { pack(to, stride, &from, false); }
