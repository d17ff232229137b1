#include "runtime.h"

#include <stdlib.h>
#include <string.h>

#include "platform.h"

enum { ALIGNMENT = 64 };
enum { MIN_PARALLEL_WORK = 48 * 1024, MIN_WORK_PER_THREAD = 12 * 1024 }; /* multiply-adds */

static size_t aligned(size_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

Runtime *runtime_create(int kernel_set, int threads) {
    Runtime *runtime = malloc(sizeof *runtime);
    if (!runtime) return NULL;
    const KernelSet *set = &kernel_sets[kernel_set];
    *runtime = (Runtime){
        .floats = set->floats,
        .training = &set->floats->training,
        .bf16 = set->bf16,
        .threads = threads,
        .settings = {.threads = threads, .streams = 1},
        .pool = pool_create(threads),
    };
    for (int format = 0; format < N_WEIGHT_FORMATS; format++) {
        const FormatKernels *floats = &set->floats->formats[format];
        runtime->formats[format] = floats->matmul ? *floats : set->integers[format];
    }
    if (runtime->pool) return runtime;
    free(runtime);
    return NULL;
}

void runtime_destroy(Runtime *runtime) {
    pool_destroy(runtime->pool);
    free_aligned(runtime->shared.bytes);
    free_aligned(runtime->per_thread.bytes);
    free(runtime);
}

void runtime_free_activations(Runtime *runtime) {
    free_aligned(runtime->shared.bytes);
    runtime->shared = (Scratch){0};
}

static bool scratch_reserve(Scratch *scratch, size_t size) {
    if (size <= scratch->size) return true;
    char *grown = allocate_aligned(ALIGNMENT, aligned(size)), *old = scratch->bytes;
    if (!grown) return false;
    prefer_huge_pages(grown, size);
    *scratch = (Scratch){.bytes = grown, .size = aligned(size)};
    free_aligned(old);
    return true;
}

bool scratch_divide(Scratch *scratch, const ScratchPart *parts, int n) {
    size_t total = 0;
    for (int i = 0; i < n; i++) total += aligned(parts[i].bytes);
    if (!scratch_reserve(scratch, total)) return false;
    char *next = scratch->bytes;
    for (int i = 0; i < n; next += aligned(parts[i++].bytes))
        memcpy(parts[i].pointer, &next, sizeof next);
    return true;
}

bool thread_scratch_reserve(Runtime *runtime, size_t size_each) {
    return scratch_reserve(&runtime->per_thread, aligned(size_each) * runtime->threads);
}

int threads_for(const Runtime *runtime, double work) {
    if (work < MIN_PARALLEL_WORK) return 1;
    double most = work / MIN_WORK_PER_THREAD;
    return most < runtime->settings.threads ? (int)most : runtime->settings.threads;
}

void parallel(const Runtime *runtime, Task task, const void *job, int items, double work) {
    int threads = items > 1 ? min_int(items, threads_for(runtime, work)) : 1;
    if (runtime->settings.trace)
        trace_loop(runtime->settings.trace, runtime->pool, threads, task, job, items);
    else
        pool_run(runtime->pool, threads, task, job, items);
}
