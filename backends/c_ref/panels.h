/* From row-major floats to panels, and back. */
#pragma once
#include "../native/kernels.h"

INLINE void transpose(char *panel, const char *rows, int n_rows, int columns, size_t size) {
    for (int column = 0; column < columns; column++)
        for (int row = 0; row < n_rows; row++)
            memcpy(panel + ((size_t)column * PANEL + row) * size,
                   rows + ((size_t)row * columns + column) * size, size);
}

static void pack_panel(const Matrix *matrix, char *panel, SourceRows rows, int first, int count) {
    size_t size = number_bytes(format_layouts[matrix->format].number);
    const char *from = (const char *)rows.values + size * first * matrix->columns;
    /* A constant size turns each memcpy into one move. */
    if (size == 4) transpose(panel, from, count, matrix->columns, 4);
    if (size == 2) transpose(panel, from, count, matrix->columns, 2);
}

static void widen_panel(float *out, const Matrix *matrix, int panel) {
    NumberType type = format_layouts[matrix->format].number;
    const char *from = panel_at(matrix, panel);
    for (int v = 0; v < matrix->columns * PANEL_VECS; v++)
        vec_store(out + v * LANES, vec_widen(from, v, type));
}
