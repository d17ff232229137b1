/* What a pass runs on: a kernel set, threads, and memory that is kept from call to call. */
#pragma once
#include "kernels.h"
#include "trace.h"

/* Scratch memory that only grows, so a steady workload allocates nothing. */
typedef struct {
    char *bytes;
    size_t size;
} Scratch;

struct Runtime {
    const FloatKernels *floats;
    const TrainingKernels *training;
    FormatKernels formats[N_WEIGHT_FORMATS];
    const GemmKernels *bf16;
    int threads;       /* in the pool */
    Settings settings; /* of the current pass; between passes, they use every thread */
    Pool *pool;
    Scratch shared;     /* activations */
    Scratch per_thread; /* `threads` equal parts */
};

typedef struct {
    void *pointer; /* the address of a pointer of any type, which is set to the part's start */
    size_t bytes;
} ScratchPart;

/* Make room for n aligned parts, or for every thread. Contents are lost on growing.
 * False if memory ran out. */
bool scratch_divide(Scratch *scratch, const ScratchPart *parts, int n);
bool thread_scratch_reserve(Runtime *runtime, size_t size_each);

static inline void *thread_scratch(const Runtime *runtime, int thread) {
    return runtime->per_thread.bytes + runtime->per_thread.size / runtime->threads * thread;
}

/* A runtime for a task, whose loops all stay on the task's own thread. */
static inline Runtime runtime_of_thread(const Runtime *runtime, int thread) {
    Runtime alone = *runtime;
    alone.threads = alone.settings.threads = 1;
    alone.per_thread.bytes = thread_scratch(runtime, thread);
    return alone;
}

/* The threads worth using on `work` multiply-adds: waking the others takes time. */
int threads_for(const Runtime *runtime, double work);

/* Run the task for every item, on as many threads as the work is worth. */
void parallel(const Runtime *runtime, Task task, const void *job, int items, double work);

size_t float_panel_bytes(int columns);

/* One row of the matrix as float32, (columns). The thread's scratch must hold a float panel. */
void matrix_row(const Runtime *runtime, const Matrix *matrix, int row, float *out, int thread);
