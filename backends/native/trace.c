#include "trace.h"

#include <stdalign.h>
#include <string.h>

#include "platform.h"

double monotonic_seconds(void) { return clock_seconds(); }

typedef struct {
    alignas(64) double seconds; /* Each thread's total has a cache line of its own. */
} Busy;

typedef struct {
    Task task;
    const void *job;
    Busy *busy;
    double *item_seconds; /* may be NULL */
    double worker_delay;
} TimedJob;

static void timed_item(const void *argument, int item, int thread) {
    const TimedJob *timed = argument;
    double start = monotonic_seconds();
    timed->task(timed->job, item, thread);
    double seconds = monotonic_seconds() - start, delay = thread ? timed->worker_delay : 0;
    while (seconds < delay) seconds = monotonic_seconds() - start;
    timed->busy[thread].seconds += seconds;
    if (timed->item_seconds) timed->item_seconds[item] = seconds;
}

void trace_loop(Trace *trace, Pool *pool, int threads, Task task, const void *job, int items) {
    bool records = trace->n_loops < trace->max_loops && items <= trace->max_items - trace->n_items;
    int running = trace->loops ? 1 : threads;
    Busy busy[running];
    memset(busy, 0, sizeof busy);
    TimedJob timed = {task, job, busy, records ? trace->item_seconds + trace->n_items : NULL,
                      trace->worker_delay};

    double start = monotonic_seconds();
    if (running > 1 || records)
        pool_run(pool, running, timed_item, &timed, items);
    else
        pool_run(pool, 1, task, job, items);
    double end = monotonic_seconds(), idle = running > 1 ? end - start : 0;

    for (int i = 0; running > 1 && i < running; i++) idle -= busy[i].seconds / running;
    trace->barrier_seconds += idle;
    trace->seconds[trace->operation] += end - trace->last_end - idle;
    if (records) {
        trace->loops[trace->n_loops++] = (LoopRecord){threads, items, start - trace->last_end};
        trace->n_items += items;
    }
    trace->last_end = end;
}
