/* Each thread starts on its own contiguous share of the items, which keeps its memory reads
 * sequential, and then steals from the others' shares. The caller waits only for workers that
 * took up its offer, so one that the OS has descheduled holds nobody up.
 *
 * Moving a cache line between cores can take 100 ns, and a small model runs a loop every few
 * microseconds. So all that a worker needs is in one line of its own, and none is shared by all. */
#include "pool.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#include "platform.h"

enum { CACHE_LINE = 64, JOB_LINES = 4, PREFETCH_LINES = 8 };
enum { SPINS = 2000, YIELDS = 4000 }; /* about 50 us, then about 2 ms */
enum { MAX_MISSES = 3 }; /* After so many empty shares in a row, a worker stops stealing. */

enum { IDLE, OFFERED, WORKING, STOPPING };

typedef struct {
    alignas(CACHE_LINE) atomic_int state;
    atomic_int next; /* its share of the items is [next, end) */
    int end, threads;
    atomic_bool is_asleep;
    Task task;
    const void *_Atomic job;
    Pool *pool;
    Thread handle;
    alignas(CACHE_LINE) PrefetchHint hint; /* only its own thread touches this */
    Monitor monitor;
} Worker;

struct Pool {
    int size;
    int started; /* workers with a running thread, the caller included */
    int64_t process;
    Worker workers[];
};

static void relax(int attempt) {
    if (attempt >= SPINS) {
        thread_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* "yield" hardly pauses */
#endif
}

void pool_prefetch(Pool *pool, int thread, PrefetchHint hint) { pool->workers[thread].hint = hint; }

/* Fetch a little of what this thread will read next. False if there is no more. */
static bool prefetch_some(Worker *self) {
    PrefetchHint *next = &self->hint;
    if (next->bytes <= 0) return false;
    for (int line = 0; line < PREFETCH_LINES; line++, next->start += CACHE_LINE)
        for (int stream = 0; stream < next->streams; stream++)
            __builtin_prefetch((void *)(next->start + stream * next->stride), 0, 2);
    next->bytes -= PREFETCH_LINES * CACHE_LINE;
    return true;
}

static void work(Pool *pool, int thread, int max_misses) {
    const Worker *self = &pool->workers[thread];
    const void *job = atomic_load_explicit(&self->job, memory_order_relaxed);
    for (int offset = 0, misses = 0; offset < self->threads && misses < max_misses; offset++) {
        Worker *owner = &pool->workers[(thread + offset) % self->threads];
        misses++;
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int item = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (item < owner->end) self->task(job, item, thread);
            misses = 0;
        }
    }
}

/* A missed wake-up only keeps this worker out of one loop, since the next loop sends another. */
static void sleep_while_idle(Worker *self) {
    monitor_lock(&self->monitor);
    self->is_asleep = true;
    if (self->state == IDLE) monitor_wait(&self->monitor);
    self->is_asleep = false;
    monitor_unlock(&self->monitor);
}

static void wake(Worker *worker) {
    monitor_lock(&worker->monitor);
    worker->is_asleep = false; /* Later loops need not wake it again before it runs. */
    monitor_wake_all(&worker->monitor);
    monitor_unlock(&worker->monitor);
}

static ThreadResult serve(void *argument) {
    Worker *self = argument;
    Pool *pool = self->pool;
    for (int idle = 0, state; (state = self->state) != STOPPING; idle++) {
        if (state == OFFERED) {
            for (int line = 0; line < JOB_LINES; line++) /* fetched together, not one by one */
                __builtin_prefetch(
                    (const char *)atomic_load_explicit(&self->job, memory_order_relaxed) +
                    line * CACHE_LINE);
            if (atomic_compare_exchange_strong(&self->state, &state, WORKING)) {
                work(pool, (int)(self - pool->workers), MAX_MISSES);
                atomic_store_explicit(&self->state, IDLE, memory_order_release);
            }
            idle = 0;
        } else if (prefetch_some(self)) {
            idle = 0;
        } else if (idle < SPINS + YIELDS) {
            relax(idle);
        } else {
            sleep_while_idle(self);
            idle = 0;
        }
    }
    return 0;
}

void pool_run(Pool *pool, int threads, Task task, const void *job, int items) {
    if (threads == 1) {
        for (int item = 0; item < items; item++) task(job, item, 0);
        return;
    }
    Worker *workers = pool->workers;
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&workers[i].next, (int64_t)items * i / threads, memory_order_relaxed);
        workers[i].end = (int)((int64_t)items * (i + 1) / threads);
        workers[i].threads = threads;
        workers[i].task = task;
        atomic_store_explicit(&workers[i].job, job, memory_order_relaxed);
    }
    for (int i = 1; i < threads; i++) {
        atomic_store_explicit(&workers[i].state, OFFERED, memory_order_release);
        if (atomic_load_explicit(&workers[i].is_asleep, memory_order_relaxed)) wake(&workers[i]);
    }
    work(pool, 0, threads); /* The caller visits every share, so that no item is left over. */

    for (int i = 1; i < threads; i++) {
        atomic_int *state = &workers[i].state;
        int offered = OFFERED;
        if (*state == OFFERED) atomic_compare_exchange_strong(state, &offered, IDLE);
        for (int attempt = 0; *state != IDLE; attempt += attempt < SPINS)
            if (!prefetch_some(workers)) relax(attempt);
    }
}

bool pool_ensure_threads(Pool *pool) {
    if (pool->process != process_id()) {
        pool->process = process_id();
        pool->started = 1;
    }
    for (; pool->started < pool->size; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        worker->state = IDLE;
        worker->is_asleep = false;
        monitor_init(&worker->monitor);
        if (!thread_start(&worker->handle, serve, worker)) break;
    }
    return pool->started == pool->size;
}

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Worker);
    Pool *pool = allocate_aligned(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->size = threads;
    if (pool_ensure_threads(pool)) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    if (pool->process == process_id()) {
        for (int i = 1; i < pool->started; i++) {
            pool->workers[i].state = STOPPING;
            wake(&pool->workers[i]);
        }
        for (int i = 1; i < pool->started; i++) {
            thread_join(pool->workers[i].handle);
            monitor_destroy(&pool->workers[i].monitor);
        }
    }
    free_aligned(pool);
}
