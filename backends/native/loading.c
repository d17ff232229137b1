/* Reading weights from their files straight into panels. A chunk is small enough to stay in its
 * thread's cache from the read to the packing. No file is mapped, so none of its pages counts as
 * the process's memory, and a file that shrinks is a failed read and not SIGBUS. */
#include "runtime.h"

#include <string.h>

#include "platform.h"

enum { Q8_0_GROUP = 32, Q8_0_BYTES = 2 + Q8_0_GROUP };

/* Whether n 16-bit words, `stride` bytes apart, all lack some bit of the exponent's mask. */
static inline bool all_finite(const char *words, size_t n, size_t stride, uint16_t exponent) {
    uint16_t any = 0;
    for (size_t i = 0; i < n; i++) {
        uint16_t word;
        memcpy(&word, words + i * stride, 2);
        any |= (word & exponent) == exponent;
    }
    return !any;
}

/* Floats are checked in their high 16 bits, and quantised blocks in their float16 scales. */
static bool chunk_is_finite(const FileChunk *chunk, const char *rows) {
    const Matrix *matrix = &chunk->matrix;
    size_t depth = matrix_depth(matrix), n = chunk->n_rows * depth, size = chunk->row_bytes / depth;
    switch (matrix->format) {
    case W_F32: return all_finite(rows + 2, n, 4, 0x7f80);
    case W_BF16: return all_finite(rows, n, 2, 0x7f80);
    case W_F16: return all_finite(rows, n, 2, 0x7c00);
    case W_Q6_K: return all_finite(rows + size - 2, n, size, 0x7c00);
    default:
        return all_finite(rows, n, size, 0x7c00) &&
               (!format_layouts[matrix->format].offsets || all_finite(rows + 2, n, size, 0x7c00));
    }
}

/* Return `count` rows from `first` on, as the format's packer takes them. If the file has them in
 * another order or form, they are copied to `spare`, which holds PANEL rows. */
static SourceRows panel_rows(const FileChunk *chunk, const char *rows, int first, int count,
                             char *spare) {
    const size_t row_bytes = chunk->row_bytes;
    const bool is_q8_0 = chunk->matrix.format == W_INT8_F16;
    if (!is_q8_0 && !chunk->head_dim)
        return (SourceRows){.values = rows + first * row_bytes, .row_bytes = row_bytes};
    char *values = spare, *scales = spare + (is_q8_0 ? count * chunk->matrix.columns : 0);
    SourceRows copy = {.values = values, .scales = scales, .row_bytes = row_bytes};
    for (int row = first; row < first + count; row++) {
        int in_head = chunk->head_dim ? row % chunk->head_dim : 0;
        int stored = row - in_head + in_head / 2 + in_head % 2 * chunk->head_dim / 2;
        const char *from = rows + stored * row_bytes, *end = from + row_bytes;
        if (is_q8_0) {
            for (; from < end; from += Q8_0_BYTES, scales += 2, values += Q8_0_GROUP) {
                memcpy(scales, from, 2);
                memcpy(values, from + 2, Q8_0_GROUP);
            }
        } else {
            memcpy(values, from, row_bytes);
            values += row_bytes;
        }
    }
    return copy;
}

typedef struct {
    const Runtime *runtime;
    const FileLoad *load;
} Job;

static void load_chunk(const void *argument, int item, int thread) {
    const Job *job = argument;
    FileChunk *chunk = &job->load->chunks[item];
    const Matrix *matrix = &chunk->matrix;
    char *rows = thread_scratch(job->runtime, thread);
    size_t bytes = chunk->n_rows * chunk->row_bytes;
    if (__atomic_load_n(&job->load->cancelled, __ATOMIC_RELAXED) ||
        !file_read(chunk->file, rows, bytes, chunk->offset) || !chunk_is_finite(chunk, rows))
        return;
    for (int first = 0; first < chunk->n_rows; first += PANEL) {
        int count = min_int(PANEL, chunk->n_rows - first);
        char *panel = panel_at(matrix, chunk->panel + first / PANEL * chunk->step);
        SourceRows source = panel_rows(chunk, rows, first, count, rows + bytes);
        job->runtime->formats[matrix->format].pack_panel(matrix, panel, source, 0, count);
    }
    chunk->packed = true;
}

bool pack_from_files(Runtime *runtime, FileLoad *load) {
    size_t largest = 0, total = 0;
    for (int i = 0; i < load->n_chunks; i++) {
        size_t bytes = (load->chunks[i].n_rows + PANEL) * load->chunks[i].row_bytes;
        largest = bytes > largest ? bytes : largest;
        total += bytes;
    }
    if (!pool_ensure_threads(runtime->pool) || !thread_scratch_reserve(runtime, largest))
        return false;
    parallel(runtime, load_chunk, &(Job){runtime, load}, load->n_chunks, total);
    return true;
}
