/* Takes the thread pool through its states, for ThreadSanitizer. The tasks use plain memory, so a
 * missing ordering between the caller and a worker is a reported race. */
#include <stdio.h>
#include <unistd.h>

#include "../../backends/native/pool.h"

enum { MAX_THREADS = 64, MAX_ITEMS = 150, LOOPS = 1500, LOOPS_BETWEEN_NAPS = 500 };
enum { NAP_MICROSECONDS = 50000 }; /* long enough for the workers to fall asleep */

static int visits[MAX_ITEMS];
static long items_done_by[MAX_THREADS];

static void visit(const void *job, int item, int thread) {
    for (volatile int delay = 0; delay < 100; delay++) continue;
    visits[item] += *(const int *)job;
    items_done_by[thread]++;
}

static long items_done_from(int first_thread) {
    long total = 0;
    for (int thread = first_thread; thread < MAX_THREADS; thread++) total += items_done_by[thread];
    return total;
}

/* Each item must be done once, and by one of the threads that were asked. */
static bool loop_is_right(Pool *pool, int threads, int loop) {
    int items = loop % MAX_ITEMS + 1;
    long by_others = items_done_from(threads);
    for (int i = 0; i < MAX_ITEMS; i++) visits[i] = 0;
    pool_run(pool, threads, visit, &loop, items);
    for (int i = 0; i < MAX_ITEMS; i++)
        if (visits[i] != (i < items ? loop : 0)) return false;
    return items_done_from(threads) == by_others;
}

int main(void) {
    for (int size = 1; size <= MAX_THREADS; size *= size < 4 ? 2 : 4) {
        pool_destroy(pool_create(size)); /* while the workers are still starting */
        Pool *pool = pool_create(size);
        for (int loop = 1; loop <= LOOPS; loop++) {
            if (!loop_is_right(pool, loop % 2 ? size : 1 + loop / 2 * 7 % size, loop)) {
                printf("FAILED pool of %d: an item was missed, repeated or misplaced\n", size);
                return 1;
            }
            if (loop % LOOPS_BETWEEN_NAPS == 0) usleep(NAP_MICROSECONDS);
        }
        pool_destroy(pool); /* while they sleep */
    }
    long helped = items_done_from(1);
    printf("%s pool: workers took %ld items\n", helped ? "ok    " : "FAILED", helped);
    return !helped;
}
