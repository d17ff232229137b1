#pragma once
#include "runtime.h"

size_t float_panel_bytes(int columns);

/* One row of the matrix as float32, (columns). The thread's scratch must hold a float panel. */
void matrix_row(const Runtime *runtime, const Matrix *matrix, int row, float *out, int thread);
