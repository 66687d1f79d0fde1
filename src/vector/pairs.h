/* Two vectors of neighbouring elements at once, made of single loads and stores. An ISA that does
 * better defines HAS_PAIRS and these four. It may then put the elements into any lanes, as long as
 * all four agree. */
#ifndef BNORM_VECTOR_PAIRS_H
#define BNORM_VECTOR_PAIRS_H

#include "simd.h"

#ifndef HAS_PAIRS
ALWAYS_INLINE void load_pair(const element *from, vec *pair) {
    pair[0] = load_elements(from, LANES);
    pair[1] = load_elements(from + LANES, LANES);
}

ALWAYS_INLINE void store_pair(element *to, const vec *pair, bool stream) {
    UNROLLED for (size_t v = 0; v < 2; v++) {
        if (stream)
            stream_elements(to + v * LANES, pair[v]);
        else
            store_elements(to + v * LANES, pair[v], LANES);
    }
}

ALWAYS_INLINE void load_pair_of_reals(const real *from, vec *pair) {
    pair[0] = load_reals(from);
    pair[1] = load_reals(from + LANES);
}

ALWAYS_INLINE void store_pair_of_reals(real *to, const vec *pair) {
    store_reals(to, pair[0]);
    store_reals(to + LANES, pair[1]);
}
#endif

#endif
