/* Timing each loop of a pass, for `bench --profile` and for simulating more cores. */
#pragma once
#include "engine_api.h"
#include "pool.h"

double monotonic_seconds(void);

/* Count the loops that follow as this operation, which reads and computes so much. `trace` may be
 * NULL. */
static inline void trace_operation(Trace *trace, Operation operation, double bytes, double flops) {
    if (!trace) return;
    trace->operation = operation;
    trace->bytes[operation] += bytes;
    trace->flops[operation] += flops;
}

/* pool_run, with the loop and its items timed. */
void trace_loop(Trace *trace, Pool *pool, int threads, Task task, const void *job, int items);
