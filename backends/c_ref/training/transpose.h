#pragma once
#include <stddef.h>

/* to (columns, rows) = from (rows, columns). Strides are in floats. */
void transpose(float *to, size_t to_stride, const float *from, size_t from_stride, int rows,
               int columns);

/* Pack B (depth, n), or its transpose (n, depth), into panels along n: (panels, depth, PANEL). */
void pack_columns(float *panels, const float *b, size_t stride, int depth, int n);
void pack_rows(float *panels, const float *transposed, size_t stride, int depth, int n);
