/* Calls whose arrays lie anywhere in one buffer, judged byte by byte. */
#ifndef TESTS_OVERLAP_H
#define TESTS_OVERLAP_H

#include "checks.h"

/* The fuzzer's input, or random bytes. */
typedef struct choices {
    const uint8_t *next;
    size_t left;
} choices;

/* Below `limit`; 0 once the bytes have run out. */
static inline size_t choose(choices *from, size_t limit) {
    size_t value = 0;
    for (size_t reach = 1; reach < limit && from->left; reach <<= 8, from->left--)
        value = value << 8 | *from->next++;
    return limit > 1 ? value % limit : 0;
}

/* Checks that an overlap is refused, that disjoint slices of one tensor are not, and that only the
 * outputs change. Gives the call's status. */
bool overlap_is_judged_rightly(choices *from, bnorm_status *status, report *r);

#endif
