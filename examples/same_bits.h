/* The check that both thread-pool examples make. */
#pragma once

#include "example.h"

#include <string.h>

enum { ROWS = 8192, C = 96, SIZE = ROWS * C };

static const bnorm_context *real_context;
static size_t most_tasks;

static void counting_for(void *pool, void (*task)(void *, size_t), void *arg, size_t count) {
    if (count > most_tasks) most_tasks = count;
    real_context->parallel_for(pool, task, arg, count);
}

static void expect_same_bits_as_one_thread(const bnorm_context *threaded) {
    static float x[SIZE], alone[SIZE], together[SIZE];
    fill_normal(x, SIZE, 5, 2);
    bnorm_layer bn = bnorm_layer_default(C);
    bnorm_forward_args args = {.shape = {BNORM_F32, ROWS, C, 1}, .x = x, .y = alone};
    must(bnorm_forward_train(&bn, &args, NULL));

    real_context = threaded;
    bnorm_context context = *threaded;
    context.parallel_for = counting_for;
    context.workspace_size = bnorm_workspace_size(&args.shape, context.threads);
    context.workspace = malloc(context.workspace_size);
    args.y = together;
    must(bnorm_forward_train(&bn, &args, &context));
    free(context.workspace);

    expect(most_tasks > 1, "the pool gets work");
    expect(memcmp((void *)alone, (void *)together, sizeof alone) == 0, "the bits are the same");
    printf("%zu tasks gave the same bits as one thread\n", most_tasks);
}
