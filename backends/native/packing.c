/* Filling a matrix's panels. */
#include "runtime.h"

size_t matrix_bytes(const Matrix *matrix) { return matrix->n_panels * panel_bytes(matrix); }

void pack_matrix(const Runtime *runtime, const Matrix *matrix, int panel, int step,
                 SourceRows rows) {
    for (int first = 0; first < rows.n_rows; first += PANEL, panel += step)
        runtime->formats[matrix->format].pack_panel(matrix, panel_at(matrix, panel), rows, first,
                                                    smaller(PANEL, rows.n_rows - first));
}

typedef struct {
    const Runtime *runtime;
    const Matrix *matrix, *source;
} Job;

static void quantize_item(const void *argument, int panel, int thread) {
    (void)thread;
    const Job *job = argument;
    job->runtime->formats[job->matrix->format].quantize_panel(job->matrix, job->source, panel);
}

bool quantize_matrix(Runtime *runtime, const Matrix *matrix, const Matrix *source) {
    if (!pool_revive(runtime->pool)) return false;
    Job job = {.runtime = runtime, .matrix = matrix, .source = source};
    parallel(runtime, quantize_item, &job, matrix->n_panels, matrix_bytes(source));
    return true;
}
