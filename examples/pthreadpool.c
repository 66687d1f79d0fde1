/* bnorm on the threads of a pthreadpool. */
#include "same_bits.h"

#include <pthreadpool.h>

static void pthreadpool_for(void *pool, void (*task)(void *, size_t), void *arg, size_t count) {
    pthreadpool_parallelize_1d(pool, task, arg, count, 0);
}

int main(void) {
    pthreadpool_t pool = pthreadpool_create(3);
    bnorm_context context = {.threads = pthreadpool_get_threads_count(pool),
                             .parallel_for = pthreadpool_for,
                             .pool = pool};
    expect_same_bits_as_one_thread(&context);
    pthreadpool_destroy(pool);
    return 0;
}
