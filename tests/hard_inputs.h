/* Inputs modelled on faults reported against other libraries. pytorch_errors.py has the same. */
#ifndef TESTS_HARD_INPUTS_H
#define TESTS_HARD_INPUTS_H

#include "trial.h"

typedef struct hard_input {
    const char *name;
    size_t count, channels;
    recipe recipe;
} hard_input;

static const hard_input hard_inputs[] = {
    {"normal, mean 1e4", 65536, 16, {.offset = 1e4, .spread = 1}},
    {"normal, mean 100", 4194304, 2, {.offset = 100, .spread = 1}},
    {"normal, mean 1e6", 256, 64, {.offset = 1e6, .spread = 1}},
    {"all 100.1", 65536, 16, {.pattern = CONSTANT, .offset = 100.1}},
    {"normal, first row 1e4", 65536, 16, {.pattern = OUTLIER_FIRST, .spread = 1}},
    {"normal, mean 100, sorted", 4194304, 2, {.pattern = SORTED, .offset = 100, .spread = 1}},
    {"normal, std 1e19", 4096, 16, {.spread = 1e19}},
    {"uniform in 1e38..3e38", 4096, 16, {.pattern = UNIFORM, .offset = 2e38, .spread = 1e38}},
};

/* As rows {count, C, 1}, or as planes {4, C, count/4}; with neither weight nor bias. */
static inline trial hard_trial(const hard_input *input, size_t count, bool planes) {
    bnorm_shape shape = {BNORM_F32, planes ? 4 : count, input->channels, planes ? count / 4 : 1};
    return (trial){.shape = shape, .recipe = &input->recipe, .omit = 1U << WEIGHT | 1U << BIAS};
}

#endif
