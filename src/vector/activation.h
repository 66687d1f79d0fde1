/* The activations on vectors. The cheap ones are inlined into the loops; the smooth ones are called
 * for a few vectors at a time, which keeps the compiled variants few. */
#ifndef BNORM_VECTOR_ACTIVATION_H
#define BNORM_VECTOR_ACTIVATION_H

#include "transcendental.h"

/* Beyond this every gate is exactly 0 or 1; stopping here avoids infinity times 0. */
#define SATURATED 1000

ALWAYS_INLINE vec clamp(vec z, vec low, vec high) { return at_most(at_least(z, low), high); }

/* A NaN limit cuts nothing off. */
ALWAYS_INLINE vec clamp_gradient(vec z, vec low, vec high, vec dy) {
    return zero_where(less_equal(high, z), zero_where(less_equal(z, low), dy));
}

/* At a tie, z and the threshold share the gradient, as in torch.maximum. */
ALWAYS_INLINE vec threshold_gradient(vec z, vec threshold, vec dy) {
    const vec shared = choose(less_equal(z, threshold), multiply(dy, splat(0.5F)), dy);
    return zero_where(less(z, threshold), shared);
}

ALWAYS_INLINE vec leaky(vec z, vec slope) {
    return choose(less(z, splat(0)), multiply(z, slope), z);
}

ALWAYS_INLINE vec leaky_gradient(vec z, vec slope, vec dy) {
    return choose(less(splat(0), z), dy, multiply(dy, slope));
}

ALWAYS_INLINE vec hardswish(vec z) {
    const vec ramp = multiply(add(z, splat(3)), splat((real)(1.0 / 6)));
    return multiply(at_least(z, splat(-3)), clamp(ramp, splat(0), splat(1)));
}

ALWAYS_INLINE vec hardswish_gradient(vec z, vec dy) {
    const vec middle = multiply(dy, multiply_add(z, splat((real)(1.0 / 3)), splat(0.5F)));
    return zero_where(less_equal(z, splat(-3)), choose(less_equal(splat(3), z), dy, middle));
}

/* A function that rises from 0 to 1 is value/over, and its slope is slope/over^2. The division
 * comes last, so that nothing waits for it. */
typedef struct gate {
    vec value[UNROLL], slope[UNROLL], over[UNROLL];
    bool divides;
} gate;

ALWAYS_INLINE gate sigmoid_gate(const vec *z) {
    gate result = {.divides = true};
    EACH(v) result.slope[v] = magnitude(z[v]);
    decay(result.slope);
    EACH(v) {
        result.value[v] = choose(less(z[v], splat(0)), result.slope[v], splat(1));
        result.over[v] = add(result.slope[v], splat(1));
    }
    return result;
}

ALWAYS_INLINE gate normal_gate(const vec *z) {
    vec a[UNROLL], bell[UNROLL], ratio[UNROLL];
    EACH(v) a[v] = at_most(magnitude(z[v]), splat(SATURATED));
    EACH(v) bell[v] = multiply(multiply(a[v], splat(0.5F)), a[v]);
    tail_over_bell(a, ratio);
    decay(bell);
    gate result = {.divides = false};
    EACH(v) {
        const vec tail = multiply(ratio[v], bell[v]);
        result.value[v] = choose(less(z[v], splat(0)), tail, subtract(splat(1), tail));
        result.slope[v] = multiply(bell[v], splat((real)0.39894228040143268));
    }
    return result;
}

ALWAYS_INLINE void gated(const vec *z, gate by, vec *result) {
    EACH(v) {
        result[v] = multiply(at_least(z[v], splat(-SATURATED)), by.value[v]);
        if (by.divides) result[v] = divide(result[v], by.over[v]);
    }
}

ALWAYS_INLINE void gated_slope(const vec *z, gate by, vec *result) {
    EACH(v) {
        const vec bounded = clamp(z[v], splat(-SATURATED), splat(SATURATED));
        const vec value = by.divides ? multiply(by.value[v], by.over[v]) : by.value[v];
        result[v] = multiply_add(bounded, by.slope[v], value);
        if (by.divides) result[v] = divide(result[v], multiply(by.over[v], by.over[v]));
    }
}

/* The bf16 store needs a NaN's low bits clear, as z's are and SLEEF's are not. */
ALWAYS_INLINE vec with_nan_of(vec z, vec result) {
    return sizeof(element) == 2 ? choose(less_equal(z, z), result, z) : result;
}

/* In place on UNROLL vectors, for any activation from BNORM_SIGMOID on. */
NEVER_INLINE void activate(bnorm_activation kind, vec *z) {
    vec y[UNROLL];
    switch (kind) {
    case BNORM_SIGMOID: {
        const gate sigmoid = sigmoid_gate(z);
        EACH(v) y[v] = divide(sigmoid.value[v], sigmoid.over[v]);
        break;
    }
    case BNORM_TANH: hyperbolic_tangent(z, y); break;
    case BNORM_SILU: gated(z, sigmoid_gate(z), y); break;
    default: gated(z, normal_gate(z), y);
    }
    EACH(v) z[v] = with_nan_of(z[v], y[v]);
}

/* Turns dy into the gradient at z, for the same activations. */
NEVER_INLINE void pass_gradient(bnorm_activation kind, const vec *z, vec *dy) {
    vec slope[UNROLL];
    switch (kind) {
    case BNORM_SIGMOID:
    case BNORM_TANH: {
        /* tanh(z) = 2*sigmoid(2z) - 1 */
        const real stretch = kind == BNORM_TANH ? 2 : 1;
        EACH(v) slope[v] = multiply(z[v], splat(stretch));
        const gate sigmoid = sigmoid_gate(slope);
        EACH(v)
        slope[v] = divide(multiply(sigmoid.slope[v], splat(stretch * stretch)),
                          multiply(sigmoid.over[v], sigmoid.over[v]));
        break;
    }
    case BNORM_SILU: gated_slope(z, sigmoid_gate(z), slope); break;
    default: gated_slope(z, normal_gate(z), slope);
    }
    EACH(v) dy[v] = multiply(dy[v], with_nan_of(z[v], slope[v]));
}

#endif
