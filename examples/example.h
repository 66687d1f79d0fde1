/* What the examples need to make data and check their own results. */
#pragma once

#include <bnorm.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static inline void expect(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(EXIT_FAILURE);
}

/* A positive status is a notice, not an error. */
static inline void must(bnorm_status status) { expect(status >= 0, bnorm_status_string(status)); }

static inline void expect_close(const float *got, const float *want, size_t count,
                                const char *what) {
    for (size_t i = 0; i < count; i++)
        expect(fabsf(got[i] - want[i]) <= 2e-5F * (1 + fabsf(want[i])), what);
}

/* In (0, 1), and the same sequence on every platform. */
static inline double uniform(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return ((double)(state >> 32) + 0.5) / 0x1p32;
}

static inline float normal(void) {
    double radius = sqrt(-2 * log(uniform()));
    return (float)(radius * cos(6.283185307179586 * uniform()));
}

static inline void fill_normal(float *values, size_t count, float mean, float deviation) {
    for (size_t i = 0; i < count; i++) values[i] = mean + deviation * normal();
}
