/* exp, tanh and the normal distribution on vectors. exp and tanh come from SLEEF, within 1 and 3.5
 * ulp, or else from the series here, within 1.5 and 3.5. */
#ifndef BNORM_VECTOR_TRANSCENDENTAL_H
#define BNORM_VECTOR_TRANSCENDENTAL_H

#include "simd.h"
#include <math.h>
#include <string.h>

#define POLYNOMIAL(coefficients, x) horner(coefficients, sizeof(coefficients) / sizeof(real), x)

/* The highest power comes first. */
ALWAYS_INLINE vec horner(const real *coefficients, size_t count, vec x) {
    vec sum = splat(coefficients[0]);
    UNROLLED for (size_t k = 1; k < count; k++) sum = multiply_add(sum, x, splat(coefficients[k]));
    return sum;
}

#if defined(BNORM_WITH_SLEEF) && defined(SLEEF)
#include <sleef.h>

ALWAYS_INLINE vec exponential(vec v) { return SLEEF(exp, u10)(v); }
ALWAYS_INLINE vec hyperbolic_tangent(vec v) { return SLEEF(tanh, u35)(v); }

#else

/* The series is that of (exp(r) - 1 - r)/r^2. ln 2 is split so that n times its first part is
 * exact. Below EXP_FLOOR the power of two has the exponent field 0, and so exp is 0. */
#if defined(BNORM_TABLE_F64)
typedef uint64_t real_bits;
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, EXP_FLOOR = -709 };
static const real ln2[] = {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
static const real series[] = {1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800,
                              1.0 / 362880,     1.0 / 40320,     1.0 / 5040,     1.0 / 720,
                              1.0 / 120,        1.0 / 24,        1.0 / 6,        1.0 / 2};
#else
typedef uint32_t real_bits;
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127, EXP_FLOOR = -88 };
static const real ln2[] = {0x1.62e4p-1F, 0x1.7f7d1cp-20F};
static const real series[] = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2};
#endif

/* exp(v) = power*(1 + excess) */
typedef struct exp_parts {
    vec power, excess;
} exp_parts;

/* For v <= 0. Adding `rounder` leaves n = round(v/ln 2), biased, in the low bits. */
ALWAYS_INLINE exp_parts split_exponential(vec v) {
    const vec rounder = splat((real)(((real_bits)1 << FRACTION_BITS) + EXPONENT_BIAS));
    v = at_least(v, splat(EXP_FLOOR));
    const vec rounded = multiply_add(v, splat((real)1.4426950408889634), rounder);
    const vec n = subtract(rounded, rounder);
    const vec r = multiply_add(n, splat(-ln2[1]), multiply_add(n, splat(-ln2[0]), v));
    /* Compilers turn these lines into one vector shift. */
    real_bits lanes[LANES];
    memcpy(lanes, &rounded, sizeof lanes);
    for (int lane = 0; lane < LANES; lane++) lanes[lane] <<= FRACTION_BITS;
    exp_parts parts = {.excess = multiply_add(POLYNOMIAL(series, r), multiply(r, r), r)};
    memcpy(&parts.power, lanes, sizeof lanes);
    return parts;
}

/* For v <= 0. */
ALWAYS_INLINE vec exponential(vec v) {
    const exp_parts e = split_exponential(v);
    return multiply_add(e.power, e.excess, e.power);
}

/* From exp - 1, which keeps its digits near 0. */
ALWAYS_INLINE vec hyperbolic_tangent(vec v) {
    const exp_parts e = split_exponential(multiply(magnitude(v), splat(-2)));
    const vec less_one = multiply_add(e.power, e.excess, subtract(e.power, splat(1)));
    const vec negative = divide(less_one, add(less_one, splat(2)));
    return choose(less(v, splat(0)), negative, magnitude(negative));
}

#endif

/* exp(-a*a/2) */
ALWAYS_INLINE vec bell(vec a) { return exponential(multiply(multiply(a, splat(-0.5F)), a)); }

/* The normal distribution's mass above a >= 0, given bell(a). SLEEF's erf is several times slower
 * than its exp, so this is a fit of tail/bell in t = 1/(1 + scale*a), up to where the bell is 0. */
ALWAYS_INLINE vec normal_tail(vec a, vec bell_of_a) {
#if defined(BNORM_TABLE_F64)
    const real scale = 0.25; /* within 1e-14 relative up to a = 39 */
    static const real fit[] = {
        -0.0027579155927665647, 0.028386049317722213, -0.1320837698558316,  0.3649829704037312,
        -0.6626920777230764,    0.8319484046767199,   -0.7537575447266591,  0.5224154881002824,
        -0.28514068293045686,   0.11088775546477891,  -0.04181758685900039, 0.01721385457176094,
        0.02137966041918132,    0.04355674624138395,  0.06346741246820532,  0.08103816376694653,
        0.09350192630105046,    0.09973557594673757,  0.09973557000928904};
#else
    const real scale = 0.3125F; /* within 2.1e-7 relative up to a = 15 */
    static const real fit[] = {0.0353801596F, -0.136028483F, 0.14076419F,  -0.00491521328F,
                               0.105619861F,  0.109603019F,  0.124915022F, 0.124661549F};
#endif
    const vec t = divide(splat(1), multiply_add(a, splat(scale), splat(1)));
    return multiply(multiply(POLYNOMIAL(fit, t), t), bell_of_a);
}

#endif
