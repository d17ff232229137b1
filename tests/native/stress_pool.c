/* Takes the thread pool through its states, for ThreadSanitizer. The tasks use plain memory, so a
 * missing ordering between the caller and a worker is a reported race. */
#include <stdio.h>
#include <unistd.h>

#include "../../backends/native/pool.h"

enum { MAX_THREADS = 5, MAX_ITEMS = 40, LOOPS = 3000, LOOPS_BETWEEN_NAPS = 1000 };
enum { NAP_MICROSECONDS = 50000 }; /* long enough for the workers to fall asleep */

static int visits[MAX_ITEMS];
static long items_done_by[MAX_THREADS];

static void visit(const void *job, int item, int thread) {
    for (volatile int delay = 0; delay < 100; delay++) continue;
    visits[item] += *(const int *)job;
    items_done_by[thread]++;
}

static bool each_item_is_done_once(Pool *pool, int loop) {
    int items = loop % MAX_ITEMS + 1;
    for (int i = 0; i < MAX_ITEMS; i++) visits[i] = 0;
    pool_run(pool, visit, &loop, items);
    for (int i = 0; i < MAX_ITEMS; i++)
        if (visits[i] != (i < items ? loop : 0)) return false;
    return true;
}

int main(void) {
    for (int threads = 1; threads <= MAX_THREADS; threads++) {
        pool_destroy(pool_create(threads)); /* while the workers are still starting */
        Pool *pool = pool_create(threads);
        for (int loop = 1; loop <= LOOPS; loop++) {
            if (!each_item_is_done_once(pool, loop)) {
                printf("FAILED pool of %d: an item was missed or repeated\n", threads);
                return 1;
            }
            if (loop % LOOPS_BETWEEN_NAPS == 0) usleep(NAP_MICROSECONDS);
        }
        pool_destroy(pool); /* while they sleep */
    }
    long helped = 0;
    for (int thread = 1; thread < MAX_THREADS; thread++) helped += items_done_by[thread];
    printf("%s pool: workers took %ld items\n", helped ? "ok    " : "FAILED", helped);
    return !helped;
}
