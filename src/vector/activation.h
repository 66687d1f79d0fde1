/* The activations on vectors. ReLU and the clamp are inlined into the loops; the rest are called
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

/* A function that rises from 0 to 1, and its slope. */
typedef struct gate {
    vec value, slope;
} gate;

ALWAYS_INLINE gate sigmoid_gate(vec z) {
    const vec odds = exponential(subtract(splat(0), magnitude(z)));
    const vec upper = divide(splat(1), add(odds, splat(1))), lower = multiply(odds, upper);
    return (gate){choose(less(z, splat(0)), lower, upper), multiply(lower, upper)};
}

ALWAYS_INLINE gate normal_gate(vec z) {
    const vec a = at_most(magnitude(z), splat(SATURATED)), height = bell(a);
    const vec tail = normal_tail(a, height);
    return (gate){choose(less(z, splat(0)), tail, subtract(splat(1), tail)),
                  multiply(height, splat((real)0.39894228040143268))};
}

ALWAYS_INLINE vec gated(vec z, gate by) {
    return multiply(at_least(z, splat(-SATURATED)), by.value);
}

ALWAYS_INLINE vec gated_slope(vec z, gate by) {
    return multiply_add(clamp(z, splat(-SATURATED), splat(SATURATED)), by.slope, by.value);
}

/* The bf16 store needs a NaN's low bits clear, as z's are and SLEEF's are not. */
ALWAYS_INLINE vec with_nan_of(vec z, vec result) {
    return sizeof(element) == 2 ? choose(less_equal(z, z), result, z) : result;
}

ALWAYS_INLINE vec hardswish(vec z) {
    const vec ramp = multiply(add(z, splat(3)), splat((real)(1.0 / 6)));
    return multiply(at_least(z, splat(-3)), clamp(ramp, splat(0), splat(1)));
}

ALWAYS_INLINE vec hardswish_gradient(vec z, vec dy) {
    const vec middle = multiply(dy, multiply_add(z, splat((real)(1.0 / 3)), splat(0.5F)));
    return zero_where(less_equal(z, splat(-3)), choose(less_equal(splat(3), z), dy, middle));
}

ALWAYS_INLINE vec smooth(bnorm_activation kind, vec z) {
    switch (kind) {
    case BNORM_SIGMOID: return sigmoid_gate(z).value;
    case BNORM_TANH: return hyperbolic_tangent(z);
    case BNORM_SILU: return gated(z, sigmoid_gate(z));
    default: return gated(z, normal_gate(z));
    }
}

ALWAYS_INLINE vec smooth_slope(bnorm_activation kind, vec z) {
    switch (kind) {
    case BNORM_SIGMOID: return sigmoid_gate(z).slope;
    case BNORM_TANH: return multiply(splat(4), sigmoid_gate(add(z, z)).slope);
    case BNORM_SILU: return gated_slope(z, sigmoid_gate(z));
    default: return gated_slope(z, normal_gate(z));
    }
}

/* In place, for any activation from BNORM_LEAKY_RELU on. */
NEVER_INLINE void activate(const bnorm_layer *layer, vec *z, size_t vectors) {
    const bnorm_activation kind = layer->activation;
    if (kind == BNORM_LEAKY_RELU) {
        const vec slope = splat((real)layer->negative_slope);
        for (size_t v = 0; v < vectors; v++)
            z[v] = choose(less(z[v], splat(0)), multiply(z[v], slope), z[v]);
    } else if (kind == BNORM_HARDSWISH) {
        for (size_t v = 0; v < vectors; v++) z[v] = hardswish(z[v]);
    } else {
        for (size_t v = 0; v < vectors; v++) z[v] = with_nan_of(z[v], smooth(kind, z[v]));
    }
}

/* Turns dy into the gradient at z, for the same activations. */
NEVER_INLINE void pass_gradient(const bnorm_layer *layer, const vec *z, vec *dy, size_t vectors) {
    const bnorm_activation kind = layer->activation;
    if (kind == BNORM_LEAKY_RELU) {
        const vec slope = splat((real)layer->negative_slope);
        for (size_t v = 0; v < vectors; v++)
            dy[v] = choose(less(splat(0), z[v]), dy[v], multiply(dy[v], slope));
    } else if (kind == BNORM_HARDSWISH) {
        for (size_t v = 0; v < vectors; v++) dy[v] = hardswish_gradient(z[v], dy[v]);
    } else {
        for (size_t v = 0; v < vectors; v++)
            dy[v] = multiply(dy[v], with_nan_of(z[v], smooth_slope(kind, z[v])));
    }
}

#endif
