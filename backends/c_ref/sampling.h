/* Draws a token by the rule of harness/sampling.py, for the instruction set that includes this.
 *
 * Top-p needs two quantiles of the tokens in order of weight: where the nucleus ends, and where the
 * random number falls in it. Nothing is sorted. A histogram finds the bucket that holds a quantile,
 * and quickselect finds the token within that bucket. */
#pragma once
#include <math.h>

#include "../native/kernels.h"

/* Tokens that are too light to be in the nucleus go to 8 further buckets in turn. With only one,
 * each addition to it would wait for the one before. */
enum { BUCKETS = 248, LIGHT_BUCKETS = 8 };
static const uint8_t all_light[LIGHT_BUCKETS] = {248, 249, 250, 251, 252, 253, 254, 255};

typedef uint8_t bytevec __attribute__((vector_size(LANES)));
typedef double doublevec __attribute__((vector_size(8 * LANES)));

typedef struct {
    const float *logits;
    int n;
    float max, inverse_temperature;
    double *block_sums; /* of each SAMPLING_BLOCK weights */
    float *weights;     /* the largest is 1 */
    int *ids;
    uint8_t *buckets;
} Distribution;

INLINE vec load_logits(const float *logits, int first, int n) {
    if (first + LANES <= n) return vec_load(logits + first);
    vec tail = vec_splat(-INFINITY);
    if (first < n) memcpy(&tail, logits + first, (n - first) * sizeof(float));
    return tail;
}

/* NaN if any logit is. */
static float max_logit(const float *logits, int n) {
    vec top = vec_splat(-INFINITY);
    ivec is_nan = {0};
    for (int i = 0; i < n; i += LANES) {
        vec x = load_logits(logits, i, n);
        top = vec_max(top, x);
        is_nan |= x != x;
    }
    return vec_max_lane(vec_select(is_nan, vec_splat(1), vec_splat(0))) ? NAN : vec_max_lane(top);
}

/* Fill `weights` and `block_sums`, and return the total. */
static double weigh(Distribution d) {
    double total = 0;
    for (int block = 0; block * SAMPLING_BLOCK < d.n; block++) {
        doublevec sums = {0}; /* float32 would lose the lightest tokens beside the heaviest. */
        for (int i = block * SAMPLING_BLOCK; i < (block + 1) * SAMPLING_BLOCK; i += LANES) {
            vec weights = vec_exp((load_logits(d.logits, i, d.n) - d.max) * d.inverse_temperature);
            vec_store(d.weights + i, weights);
            sums += __builtin_convertvector(weights, doublevec);
        }
        double sum = 0;
        UNROLLED (lane, LANES) sum += sums[lane];
        total += d.block_sums[block] = sum;
    }
    return total;
}

/* The first token, in order of id, at which the running weight passes `target`. */
static int quantile_by_id(Distribution d, double target) {
    int block = 0, token = 0;
    double running = 0;
    while ((block + 1) * SAMPLING_BLOCK < d.n && running + d.block_sums[block] <= target)
        running += d.block_sums[block++];
    for (int i = block * SAMPLING_BLOCK; i < (block + 1) * SAMPLING_BLOCK && running <= target;
         i++) {
        running += d.weights[i];
        if (d.weights[i] > 0) token = i;
    }
    return token;
}

/* Put the tokens that weigh more than `floor` in buckets, heaviest first, and weigh each bucket. */
static void fill_buckets(Distribution d, double floor, double *masses) {
    float scale = d.inverse_temperature * (float)(BUCKETS / -log(floor));
    for (int i = 0; i < d.n || i % LIGHT_BUCKETS; i += LANES) {
        vec place = (d.max - load_logits(d.logits, i, d.n)) * scale;
        vec light = __builtin_convertvector(
            BUCKETS + ((vec_lane_numbers() + i) & (LIGHT_BUCKETS - 1)), vec);
        ivec whole =
            __builtin_convertvector(vec_select(place < (float)BUCKETS, place, light), ivec);
        bytevec buckets = __builtin_convertvector(whole, bytevec);
        memcpy(d.buckets + i, &buckets, sizeof buckets);
    }
    for (int i = 0; i < d.n; i += LIGHT_BUCKETS) {
        if (!memcmp(d.buckets + i, all_light, LIGHT_BUCKETS))
            continue; /* as most are, if trained */
        UNROLLED (k, LIGHT_BUCKETS) masses[d.buckets[i + k]] += d.weights[i + k];
    }
}

typedef struct {
    int token;
    double running; /* its weight, and that of all the tokens before it */
} Quantile;

/* Quickselect among `count` tokens, which come after others that weigh `running` in all. */
static Quantile select_token(Distribution d, int *ids, int count, double running, double target) {
    for (;;) {
        int pivot = ids[count / 2], before = 0;
        double mass = 0;
        ids[count / 2] = ids[count - 1];
        count--;
        for (int i = 0; i < count; i++) {
            int id = ids[i];
            float logit = d.logits[id];
            if (logit < d.logits[pivot] || (logit == d.logits[pivot] && id > pivot)) continue;
            ids[i] = ids[before];
            ids[before++] = id;
            mass += d.weights[id];
        }
        if (before && running + mass > target) {
            count = before;
            continue;
        }
        running += mass + d.weights[pivot];
        if (running > target || before == count) return (Quantile){pivot, running};
        ids += before, count -= before;
    }
}

/* The first token, in order of weight and then of id, at which the running weight passes `target`.
 */
static Quantile quantile_by_weight(Distribution d, const double *masses, double target) {
    int bucket = 0, count = 0;
    double before = 0, running = 0;
    for (int next = 0; next < BUCKETS && running <= target; running += masses[next++])
        if (masses[next] > 0) bucket = next, before = running;
    const uint8_t *at = d.buckets, *end = at + d.n;
    for (; (at = memchr(at, bucket, end - at)); at++) d.ids[count++] = (int)(at - d.buckets);
    return select_token(d, d.ids, count, before, target);
}

static int sample(const float *logits, int n, Sampling sampling, double uniform, void *scratch) {
    Distribution d = {.logits = logits, .n = n, .max = max_logit(logits, n)};
    if (!isfinite(d.max)) return NO_TOKEN;
    if (sampling.temperature == 0) {
        int best = 0;
        while (logits[best] != d.max) best++;
        return best;
    }
    int blocks = ceil_div(n, SAMPLING_BLOCK);
    d.inverse_temperature = (float)(1 / sampling.temperature);
    d.block_sums = scratch;
    d.weights = (float *)(d.block_sums + blocks);
    d.ids = (int *)(d.weights + blocks * SAMPLING_BLOCK);
    d.buckets = (uint8_t *)(d.ids + blocks * SAMPLING_BLOCK);
    double total = weigh(d);
    if (sampling.top_p <= 0 || sampling.top_p >= 1) return quantile_by_id(d, uniform * total);

    /* All the tokens below this floor weigh less than what the nucleus leaves out. */
    double floor = 0.9 * (1 - sampling.top_p) * total / n, masses[BUCKETS + LIGHT_BUCKETS] = {0};
    fill_buckets(d, floor, masses);
    double nucleus = quantile_by_weight(d, masses, sampling.top_p * total).running;
    return quantile_by_weight(d, masses, uniform * nucleus).token;
}
