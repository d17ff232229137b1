/* Each thread starts on its own contiguous share of the items, which keeps its memory reads
 * sequential, and then helps with the others' shares. The caller waits only for workers that
 * joined the loop, so one that the system has put aside holds nobody up. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CACHE_LINE = 64, SPINS = 2000, YIELDS = 4000 }; /* about 50 us, then about 2 ms */

/* The gate packs the loop's serial number, whether it may be joined, and how many are inside. */
#define ONE_LOOP ((uint64_t)1 << 32)
#define OPEN ((uint64_t)1 << 31)
#define INSIDE (OPEN - 1)

typedef struct {
    alignas(CACHE_LINE) atomic_int next; /* its share of the items is [next, end) */
    int end;
    Pool *pool;
    pthread_t handle;
} Member;

struct Pool {
    alignas(CACHE_LINE) _Atomic uint64_t gate;
    Task task;
    const void *job;

    alignas(CACHE_LINE) int size;
    int started; /* members with a running thread, the caller included */
    pid_t process;
    atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    Member members[];
};

static void relax(int attempt) {
    if (attempt >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work(Pool *pool, int thread) {
    for (int offset = 0; offset < pool->size; offset++) {
        Member *owner = &pool->members[(thread + offset) % pool->size];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int item = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (item < owner->end) pool->task(pool->job, item, thread);
        }
    }
}

static void sleep_until_next_loop(Pool *pool, uint64_t loop) {
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (pool->gate / ONE_LOOP == loop && !pool->stopping)
        pthread_cond_wait(&pool->wake, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(Pool *pool) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *serve(void *argument) {
    Member *self = argument;
    Pool *pool = self->pool;
    uint64_t seen = 0;
    for (int idle = 0; !pool->stopping;) {
        uint64_t gate = pool->gate;
        if (gate / ONE_LOOP != seen) {
            if (gate & OPEN) {
                if (!atomic_compare_exchange_weak(&pool->gate, &gate, gate + 1)) continue;
                work(pool, (int)(self - pool->members));
                pool->gate--;
            }
            seen = gate / ONE_LOOP;
            idle = 0;
        } else if (idle < SPINS + YIELDS) {
            relax(idle++);
        } else {
            sleep_until_next_loop(pool, seen);
        }
    }
    return NULL;
}

void pool_run(Pool *pool, Task task, const void *job, int items) {
    for (int i = 0; i < pool->size; i++) {
        int first = (int)((int64_t)items * i / pool->size);
        atomic_store_explicit(&pool->members[i].next, first, memory_order_relaxed);
        pool->members[i].end = (int)((int64_t)items * (i + 1) / pool->size);
    }
    pool->task = task;
    pool->job = job;
    pool->gate += ONE_LOOP + OPEN;
    if (pool->sleepers) wake_sleepers(pool);
    work(pool, 0);
    pool->gate -= OPEN;
    for (int attempt = 0; pool->gate & INSIDE; attempt += attempt < SPINS) relax(attempt);
}

bool pool_revive(Pool *pool) {
    if (pool->process != getpid()) {
        pool->process = getpid();
        pool->gate = 0;
        pool->sleepers = 0;
        pool->started = 1;
        pthread_mutex_init(&pool->mutex, NULL);
        pthread_cond_init(&pool->wake, NULL);
    }
    if (pool->started == pool->size) return true;

    sigset_t all, previous; /* workers inherit a full mask, so that Ctrl-C reaches Python */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (; pool->started < pool->size; pool->started++) {
        Member *member = &pool->members[pool->started];
        member->pool = pool;
        if (pthread_create(&member->handle, NULL, serve, member)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool->started == pool->size;
}

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Member);
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->size = threads;
    if (pool_revive(pool)) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    if (pool->process == getpid()) {
        pool->stopping = true;
        wake_sleepers(pool);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].handle, NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->mutex);
    }
    free(pool);
}
