/* From row-major weights to int8 panels, a row at a time. */
#include "../native/runtime.h"
#include "../native/sizes.h"

static int packed_row(int row, int panel, int step) {
    return (panel + row / PANEL * step) * PANEL + row % PANEL;
}

void pack_quantizing(const Runtime *runtime, const Matrix *matrix, int panel, int step,
                     const float *rows, int n_rows) {
    for (int row = 0; row < n_rows; row++)
        runtime->int8->quantize_row(matrix, packed_row(row, panel, step),
                                    rows + (size_t)row * matrix->columns);
}

void pack_int8(const Runtime *runtime, const Matrix *matrix, int panel, int step,
               const int8_t *rows, const void *scales, int n_rows) {
    size_t row_scales = matrix_depth(matrix) * number_bytes(matrix->type);
    for (int row = 0; row < n_rows; row++)
        runtime->int8->pack_row(matrix, packed_row(row, panel, step),
                                rows + (size_t)row * matrix->columns,
                                (const char *)scales + row * row_scales);
}
