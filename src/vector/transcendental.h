/* exp, tanh and the normal distribution on vectors: from SLEEF, or lane by lane from libm.
 * exp is within 1 ulp and tanh within 3.5. */
#ifndef BNORM_VECTOR_TRANSCENDENTAL_H
#define BNORM_VECTOR_TRANSCENDENTAL_H

#include "simd.h"
#include <math.h>

#if defined(BNORM_WITH_SLEEF) && defined(SLEEF)
#include <sleef.h>
#define EACH_LANE(name, ulps, v) SLEEF(name, ulps)(v)
#else
#define EACH_LANE(name, ulps, v) each_lane(REAL_FUNCTION(name), v)

static inline vec each_lane(real (*function)(real), vec v) {
    real lanes[LANES];
    store_reals(lanes, v);
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = function(lanes[lane]);
    return load_reals(lanes);
}
#endif

ALWAYS_INLINE vec exponential(vec v) { return EACH_LANE(exp, u10, v); }
ALWAYS_INLINE vec hyperbolic_tangent(vec v) { return EACH_LANE(tanh, u35, v); }

/* exp(-a*a/2) */
ALWAYS_INLINE vec bell(vec a) { return exponential(multiply(multiply(a, splat(-0.5F)), a)); }

/* The normal distribution's mass above a >= 0, given bell(a). */
ALWAYS_INLINE vec normal_tail(vec a, vec bell_of_a) {
#if defined(BNORM_TABLE_F64)
    (void)bell_of_a;
    return multiply(splat(0.5), EACH_LANE(erfc, u15, multiply(a, splat(0.70710678118654752))));
#else
    /* SLEEF's erf is several times slower than its exp. This is a minimax fit of tail/bell in
     * t = 1/(1 + 0.3125a), within 2.1e-7 relative up to a = 15, beyond which the bell is 0. */
    static const real coefficients[] = {0.0353801596F, -0.136028483F, 0.14076419F,  -0.00491521328F,
                                        0.105619861F,  0.109603019F,  0.124915022F, 0.124661549F};
    const vec t = divide(splat(1), multiply_add(a, splat(0.3125F), splat(1)));
    vec ratio = splat(coefficients[0]);
    UNROLLED for (int k = 1; k < 8; k++) ratio = multiply_add(ratio, t, splat(coefficients[k]));
    return multiply(multiply(ratio, t), bell_of_a);
#endif
}

#endif
