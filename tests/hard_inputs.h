/* Inputs modelled on faults reported against other libraries. */
#ifndef TESTS_HARD_INPUTS_H
#define TESTS_HARD_INPUTS_H

#include "trial.h"

typedef struct hard_input {
    const char *name;
    size_t count, channels;
    recipe recipe;
    method method;
} hard_input;

static const hard_input hard_inputs[] = {
    {"normal, mean 1e4", 65536, 16, {.offset = 1e4, .spread = 1}, TRAIN},
    {"normal, mean 100", 4194304, 2, {.offset = 100, .spread = 1}, TRAIN},
    {"normal, mean 1e6", 256, 64, {.offset = 1e6, .spread = 1}, TRAIN},
    {"all 100.1", 65536, 16, {.pattern = CONSTANT, .offset = 100.1}, TRAIN},
    {"normal, first row 1e4", 65536, 16, {.pattern = OUTLIER_FIRST, .spread = 1}, TRAIN},
    {"normal, mean 100, sorted",
     4194304,
     2,
     {.pattern = SORTED, .offset = 100, .spread = 1},
     TRAIN},
    {"normal, std 1e19", 4096, 16, {.spread = 1e19}, TRAIN},
    {"uniform in 1e38..3e38",
     4096,
     16,
     {.pattern = UNIFORM, .offset = 2e38, .spread = 1e38},
     TRAIN},
    /* x*scale + shift would cancel two numbers near 3e8 here. */
    {"eval, x = running mean = 1e6+0.1, variance 0, bias 0.3",
     256,
     3,
     {.pattern = CONSTANT, .offset = 1e6 + 0.1, .bias = 0.3},
     EVAL},
};

/* As rows {count, C, 1}, or as planes {4, C, count/4}. */
static inline trial hard_trial(const hard_input *input, size_t count, bool planes) {
    bnorm_shape shape = {BNORM_F32, planes ? 4 : count, input->channels, planes ? count / 4 : 1};
    return (trial){
        .shape = shape, .recipe = &input->recipe, .method = input->method, .omit = 1U << WEIGHT};
}

/* Every channel gets exactly the recipe's bias. */
static inline void open_hard_input(fixture *f, trial t) {
    fixture_open(f, &t);
    for (size_t c = 0; c < t.shape.channels; c++)
        tensor_write(&f->tensors[BIAS], c, 1, &t.recipe->bias);
}

#endif
