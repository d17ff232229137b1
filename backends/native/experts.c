/* A mixture of experts. Tokens are grouped by expert, so each chosen expert's weights are read once
 * in a pass and the others not at all. A token's outputs are added in the order of the experts. */
#include <math.h>
#include <string.h>

#include "forward.h"

/* Choose one token's experts and their weights. A tie goes to the first. */
static void route(const void *argument, int row, int thread) {
    (void)thread;
    const Pass *p = argument;
    const Routing *routing = &p->model->routing;
    const float *bias = p->layer->expert_bias;
    float *scores = p->router_logits + row * padded(routing->count), ranks[routing->count];
    bool is_chosen[routing->count];
    for (int e = 0; e < routing->count; e++) {
        if (routing->sigmoid) scores[e] = sigmoid(scores[e]);
        ranks[e] = bias ? scores[e] + bias[e] : scores[e], is_chosen[e] = false;
    }
    float top = -INFINITY, total = 0;
    for (int i = 0; i < routing->used; i++) {
        int best = -1;
        for (int e = 0; e < routing->count; e++)
            if (!is_chosen[e] && (best < 0 || ranks[e] > ranks[best])) best = e;
        is_chosen[best] = true, top = fmaxf(top, scores[best]);
    }
    Choice *choices = p->choices + row * routing->used, *choice = choices;
    for (int e = 0; e < routing->count; e++) {
        if (!is_chosen[e]) continue;
        float weight = routing->sigmoid ? scores[e] : expf(scores[e] - top);
        *choice++ = (Choice){.expert = e, .weight = weight};
        total += weight;
    }
    float divisor = !routing->sigmoid ? total : routing->normalised ? total + 1e-6f : 1;
    while (choice-- > choices) choice->weight = choice->weight / divisor * routing->scale;
}

/* The slots of one expert. */
typedef struct {
    const FeedForward *ffn;
    int first, count;
} Group;

/* Give each choice its slot, and return how many experts have any. */
static int sort_by_expert(const Pass *p, Group *groups) {
    const Routing *routing = &p->model->routing;
    int slots = p->n * routing->used, next[routing->count], n_groups = 0;
    memset(next, 0, sizeof next);
    for (int i = 0; i < slots; i++) next[p->choices[i].expert]++;
    for (int e = 0, first = 0; e < routing->count; e++) {
        int count = next[e];
        if (count) groups[n_groups++] = (Group){&p->layer->experts[e], first, count};
        next[e] = first, first += count;
    }
    for (int i = 0; i < slots; i++) {
        p->choices[i].slot = next[p->choices[i].expert]++;
        p->slot_rows[p->choices[i].slot] = i / routing->used;
    }
    return n_groups;
}

typedef struct {
    const Pass *pass;
    const Group *groups;
} Job;

static void run_expert(const Runtime *runtime, const Job *job, Group group) {
    const Pass *p = job->pass;
    const Shape *shape = &p->model->shape;
    size_t hidden_width = padded(group.ffn->down.columns), width = padded(shape->dim);
    float *hidden = p->hidden + group.first * hidden_width;
    void *prepared = (char *)p->prepared + group.first * p->input_bytes;
    linear(runtime, (Linear){
                        .operation = EXPERTS,
                        .matrix = &group.ffn->gate_up,
                        .tokens = group.count,
                        .x = p->x,
                        .x_rows = p->slot_rows + group.first,
                        .norm = p->layer->ffn_norm,
                        .norm_eps = shape->norm_eps,
                        .epilogue = shape->gelu ? GEGLU : SWIGLU,
                        .out = hidden,
                        .out_width = hidden_width,
                        .prepared = prepared,
                    });
    linear(runtime, (Linear){
                        .operation = EXPERTS,
                        .matrix = &group.ffn->down,
                        .tokens = group.count,
                        .x = hidden,
                        .epilogue = STORE,
                        .out = p->expert_out + group.first * width,
                        .out_width = width,
                        .prepared = prepared,
                    });
}

static void run_expert_alone(const void *argument, int item, int thread) {
    const Job *job = argument;
    Runtime alone = runtime_of_thread(job->pass->runtime, thread);
    alone.settings.trace = NULL;
    run_expert(&alone, job, job->groups[item]);
}

static void combine(const void *argument, int row, int thread) {
    (void)thread;
    const Pass *p = argument;
    int used = p->model->routing.used, width = padded(p->model->shape.dim);
    float *out = memset(p->block_out + (size_t)row * width, 0, width * sizeof(float));
    for (const Choice *it = p->choices + row * used, *end = it + used; it < end; it++)
        p->runtime->floats->axpby(out, 1, p->expert_out + (size_t)it->slot * width, it->weight,
                                  width);
}

void mixture_of_experts(const Pass *p) {
    const Runtime *runtime = p->runtime;
    const Routing *routing = &p->model->routing;
    linear(runtime, (Linear){
                        .operation = ROUTER,
                        .matrix = &p->layer->router,
                        .tokens = p->n,
                        .x = p->x,
                        .norm = p->layer->ffn_norm,
                        .norm_eps = p->model->shape.norm_eps,
                        .epilogue = STORE,
                        .out = p->router_logits,
                        .out_width = padded(routing->count),
                        .prepared = p->prepared,
                    });
    parallel(runtime, route, p, p->n, 16.0 * p->n * routing->used * routing->count);

    Group groups[routing->count];
    int n_groups = sort_by_expert(p, groups), dim = p->model->shape.dim;
    Job job = {.pass = p, .groups = groups};
    double slots = (double)p->n * routing->used, bytes = 0;
    double work = slots * 3 * dim * groups->ffn->down.columns;
    /* If the experts divide well among the threads, each takes whole ones, with one barrier. */
    int threads = threads_for(runtime, work);
    if (n_groups % threads == 0 || n_groups >= 4 * threads) {
        for (int i = 0; runtime->settings.trace && i < n_groups; i++)
            bytes += matrix_bytes(&groups[i].ffn->gate_up) + matrix_bytes(&groups[i].ffn->down);
        trace_operation(runtime->settings.trace, EXPERTS, bytes, 2 * work);
        parallel(runtime, run_expert_alone, &job, n_groups, work);
    } else {
        for (int i = 0; i < n_groups; i++) run_expert(runtime, &job, groups[i]);
    }
    parallel(runtime, combine, p, p->n, 4 * slots * dim);
}
