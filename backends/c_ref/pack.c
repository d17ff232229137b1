/* From row-major floats to panels. */
#include <string.h>

#include "../native/sizes.h"

static inline void transpose(char *panel, const char *rows, int n_rows, int columns, size_t size) {
    for (int column = 0; column < columns; column++)
        for (int row = 0; row < n_rows; row++)
            memcpy(panel + ((size_t)column * PANEL + row) * size,
                   rows + ((size_t)row * columns + column) * size, size);
}

void pack_floats(const Matrix *matrix, int panel, int step, const void *rows, int n_rows) {
    size_t size = number_bytes(matrix->type);
    for (int row = 0; row < n_rows; row += PANEL, panel += step) {
        char *to = panel_at(matrix, panel);
        const char *from = (const char *)rows + size * row * matrix->columns;
        int count = smaller(PANEL, n_rows - row);
        /* A constant size turns each memcpy into one move. */
        if (size == 4) transpose(to, from, count, matrix->columns, 4);
        if (size == 2) transpose(to, from, count, matrix->columns, 2);
    }
}
