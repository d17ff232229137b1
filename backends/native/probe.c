/* Runs the bandwidth and peak-FLOPS loops on every thread, for `bench` to time. */
#include "runtime.h"

typedef struct {
    const Runtime *runtime;
    const float *floats;
    size_t each;
    int repeats, ahead;
} Job;

static void read_share(const void *argument, int item, int thread) {
    (void)thread;
    const Job *job = argument;
    for (int i = 0; i < job->repeats; i++)
        job->runtime->floats->read_floats(job->floats + item * job->each, job->each, job->ahead);
}

static void multiply_share(const void *argument, int item, int thread) {
    (void)item, (void)thread;
    const Job *job = argument;
    job->runtime->floats->multiply_add(job->each);
}

void probe_reads(const Runtime *runtime, const float *floats, size_t each, int repeats, int ahead) {
    pool_run(
        runtime->pool, runtime->threads, read_share,
        &(Job){
            .runtime = runtime, .floats = floats, .each = each, .repeats = repeats, .ahead = ahead},
        runtime->threads);
}

void probe_arithmetic(const Runtime *runtime, size_t each) {
    pool_run(runtime->pool, runtime->threads, multiply_share,
             &(Job){.runtime = runtime, .each = each}, runtime->threads);
}
