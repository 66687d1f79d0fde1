/* bnorm on OpenMP's threads. */
#include "openmp_pool.h"
#include "same_bits.h"

#include <omp.h>

int main(void) {
    omp_set_num_threads(3);
    bnorm_context context = {.threads = (size_t)omp_get_max_threads(), .parallel_for = openmp_for};
    expect_same_bits_as_one_thread(&context);
    return 0;
}
