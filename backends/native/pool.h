/* Persistent threads that share the items of one loop at a time. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct Pool Pool;

/* `thread` is below the pool's size, and no two tasks run with the same one at once. */
typedef void (*Task)(const void *job, int item, int thread);

Pool *pool_create(int threads); /* the caller counts as one; NULL on failure */
void pool_destroy(Pool *pool);

/* A forked child has the pool but not its threads: start them again. False on failure. */
bool pool_ensure_threads(Pool *pool);

/* Run the task for every item below `items` on the first `threads`, and return when all are done.
 * The other threads are left alone. */
void pool_run(Pool *pool, int threads, Task task, const void *job, int items);

/* Memory that a thread will soon read: `bytes` from `start`, and from each `stride` after that. */
typedef struct {
    uintptr_t start, stride;
    int streams, bytes;
} PrefetchHint;

/* From a task: let its thread prefetch this while it would otherwise wait. */
void pool_prefetch(Pool *pool, int thread, PrefetchHint hint);
