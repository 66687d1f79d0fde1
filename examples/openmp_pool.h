#pragma once

#include <stddef.h>

/* A bnorm_parallel_for on OpenMP's threads. It needs no pool. */
static inline void openmp_for(void *pool, void (*task)(void *, size_t), void *arg, size_t count) {
    (void)pool;
#pragma omp parallel for schedule(static)
    for (size_t i = 0; i < count; i++) task(arg, i);
}
