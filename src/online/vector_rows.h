/* The kernels of rows.h, for a vector table. */
#ifndef BNORM_ONLINE_VECTOR_ROWS_H
#define BNORM_ONLINE_VECTOR_ROWS_H

#include "online/rows.h"
#include "online/vector_sweep.h"

/* Values up to this can be squared, and the squares summed, within the range of `real`. */
#define ROW_SQUARABLE (sizeof(real) == sizeof(float) ? 0x1p56 : 0x1p500)

/* Stores to vectors may alias anything, so a kernel works on a copy of what it was given. */
typedef struct row_walk {
    bnorm_rows of;
    size_t row;
    vec eps;
    vec spoiled; /* NaN in a lane that has passed over a sample, and otherwise 0 */
} row_walk;

ALWAYS_INLINE row_walk row_start(const bnorm_rows *rows, size_t row) {
    return (row_walk){*rows, row, splat((real)rows->eps), splat(0)};
}

ALWAYS_INLINE vec row_load(const row_walk *at, const bnorm_view *tensor, size_t c) {
    return load_elements(element_at(tensor, at->row, 0, c), LANES);
}

ALWAYS_INLINE void row_output(const row_walk *at, size_t c, vec v) {
    store_elements(element_at(&at->of.output, at->row, 0, c), v, LANES);
}

ALWAYS_INLINE vec row_get(const row_walk *at, bnorm_row_array which, size_t c) {
    return load_reals((const real *)at->of.arrays[which] + c);
}

ALWAYS_INLINE void row_put(const row_walk *at, bnorm_row_array which, size_t c, vec v) {
    store_reals((real *)at->of.arrays[which] + c, v);
}

ALWAYS_INLINE void row_add(const row_walk *at, bnorm_row_array which, size_t c, vec v) {
    row_put(at, which, c, add(row_get(at, which, c), v));
}

/* The compiler makes one instruction of the loop. */
ALWAYS_INLINE vec row_inverse_root(vec v) {
    real lanes[LANES];
    store_reals(lanes, v);
    for (size_t i = 0; i < LANES; i++) lanes[i] = REAL_FUNCTION(sqrt)(lanes[i]);
    return divide(splat(1), load_reals(lanes));
}

typedef struct row_value {
    vec deviation, invstd, xhat, z;
} row_value;

ALWAYS_INLINE row_value row_affine(const row_walk *at, size_t c, vec deviation, vec invstd) {
    const vec xhat = multiply(deviation, invstd);
    const vec z = multiply_add(xhat, row_get(at, ROW_WEIGHT, c), row_get(at, ROW_BIAS, c));
    return (row_value){deviation, invstd, xhat, z};
}

/* ---- Online Normalization -------------------------------------------------------------------- */

/* The divider works this far ahead, wrapping round into the next row, so that nothing waits for it.
 */
enum { ROW_LEAD = 8 * LANES };

ALWAYS_INLINE void row_invert(const row_walk *at, size_t c) {
    row_put(at, ROW_INVSTD, c, row_inverse_root(add(row_get(at, ROW_VAR, c), at->eps)));
}

/* Moves the statistics, in the lanes that it gives. A step of the mean is a small part of a
 * deviation, and would be rounded away if the low part did not collect it. */
ALWAYS_INLINE mask row_advance(row_walk *at, size_t c, vec deviation) {
    const vec take = splat((real)at->of.take), keep = splat((real)(1 - at->of.take));
    const vec mean = row_get(at, ROW_MEAN, c), var = row_get(at, ROW_VAR, c);
    const vec square = multiply(deviation, deviation);
    const mask moves = less_equal(square, splat(REAL_MAX));
    const vec step =
        multiply_add(take, choose(moves, deviation, splat(0)), row_get(at, ROW_MEAN_LOW, c));
    const vec new_mean = add(mean, step), growth = subtract(multiply(keep, square), var);
    row_put(at, ROW_MEAN, c, new_mean);
    row_put(at, ROW_MEAN_LOW, c, subtract(step, subtract(new_mean, mean)));
    row_put(at, ROW_VAR, c, multiply_add(take, choose(moves, growth, splat(0)), var));
    at->spoiled = multiply_add(square, splat(0), at->spoiled);
    return moves;
}

/* Normalizes a row and moves the statistics. Either it writes y, or it leaves xhat and the invstd
 * that went into it, which is negative where the row was passed over. Backward starts from the
 * statistics that forward found and repeats this, so it lands on the same side of the clamp. */
NEVER_INLINE bool row_observe(const bnorm_rows *rows, size_t row, bool writes) {
    row_walk at = row_start(rows, row);
    const size_t channels = at.of.channels, lead = min_size(channels, ROW_LEAD);
    const size_t last_ahead = row + 1 < at.of.rows ? SIZE_MAX : channels;
    const vec low = splat((real)-at.of.limit), high = splat((real)at.of.limit);
    for (size_t c = 0; row == 0 && c < lead; c += LANES) row_invert(&at, c);
    for (size_t c = 0, ahead = lead; c < channels; c += LANES, ahead += LANES) {
        const vec rough = subtract(row_load(&at, &at.of.x, c), row_get(&at, ROW_MEAN, c));
        const row_value v = row_affine(&at, c, subtract(rough, row_get(&at, ROW_MEAN_LOW, c)),
                                       row_get(&at, ROW_INVSTD, c));
        const mask moved = row_advance(&at, c, v.deviation);
        if (writes) {
            row_output(&at, c, at_most(at_least(v.z, low), high));
        } else {
            row_put(&at, ROW_XHAT, c, v.xhat);
            row_put(&at, ROW_USED_INVSTD, c, choose(moved, v.invstd, subtract(splat(0), v.invstd)));
        }
        if (ahead < last_ahead) row_invert(&at, ahead < channels ? ahead : ahead - channels);
    }
    return sum_lanes(at.spoiled) == 0;
}

ALWAYS_INLINE vec row_z(const row_walk *at, size_t c) {
    return multiply_add(row_get(at, ROW_XHAT, c), row_get(at, ROW_WEIGHT, c),
                        row_get(at, ROW_BIAS, c));
}

/* Of a row: y = scale*z, and the gradient at z is scale*dy + pull*y. */
typedef struct row_scaling {
    real scale, pull;
} row_scaling;

NEVER_INLINE row_scaling row_measure(const bnorm_rows *rows, size_t row) {
    const row_walk at = row_start(rows, row);
    const bnorm_view dy = rows->dy.data ? rows->dy : rows->x;
    double unit = 1, squares = 0, by_dy = 0;
    for (size_t c = 0; c < at.of.channels;) {
        vec run_squares = splat(0), run_by_dy = splat(0);
        for (const size_t end = min_size(c + SWEEP_RUN, at.of.channels); c < end; c += LANES) {
            const vec z = multiply(row_z(&at, c), splat((real)unit));
            run_squares = multiply_add(z, z, run_squares);
            run_by_dy = multiply_add(z, row_load(&at, &dy, c), run_by_dy);
        }
        squares += sum_lanes(run_squares);
        by_dy += sum_lanes(run_by_dy);
        if (unit == 1 && isinf(squares)) { /* start again, in a unit that the squares fit */
            unit = ROW_SQUARABLE / REAL_MAX;
            squares = by_dy = 0;
            c = 0;
        }
    }
    const double per_channel = 1 / (double)rows->width;
    const double inverse = 1 / sqrt(squares * per_channel + rows->scaling_eps * unit * unit);
    return (row_scaling){(real)(inverse * unit),
                         (real)(-by_dy * per_channel * inverse * (inverse * unit))};
}

static bool row_online_forward(const bnorm_rows *rows) {
    const bool scaled = rows->scaling_eps != 0;
    bool finite = true;
    for (size_t row = 0; row < rows->rows; row++) {
        finite &= row_observe(rows, row, !scaled);
        if (!scaled) continue;
        const vec scale = splat(row_measure(rows, row).scale);
        const row_walk at = row_start(rows, row);
        for (size_t c = 0; c < at.of.channels; c += LANES)
            row_output(&at, c, multiply(row_z(&at, c), scale));
    }
    return finite;
}

/* From the gradient at z, writes dx and moves the errors. */
ALWAYS_INLINE void row_steer(row_walk *at, size_t c, vec g) {
    const vec xhat = row_get(at, ROW_XHAT, c), invstd = row_get(at, ROW_USED_INVSTD, c);
    const vec minus_leak = splat((real)-at->of.leak), leak = multiply(minus_leak, xhat);
    const vec weighted = multiply(g, row_get(at, ROW_WEIGHT, c));
    const vec error_y = row_get(at, ROW_ERROR_Y, c), error_1 = row_get(at, ROW_ERROR_1, c);
    row_add(at, ROW_DBIAS, c, g);
    row_put(at, ROW_DWEIGHT, c, multiply_add(g, xhat, row_get(at, ROW_DWEIGHT, c)));

    const vec dx = multiply_add(multiply_add(leak, error_y, weighted), magnitude(invstd),
                                multiply(minus_leak, error_1));
    const vec retained =
        at_least(multiply_add(leak, xhat, splat(1)), splat((real)BNORM_LEAST_RETAINED));
    const vec new_y = multiply_add(retained, error_y, multiply(weighted, xhat));
    const vec new_1 = add(error_1, dx), both = add(new_y, new_1),
              zero_or_nan = subtract(both, both);
    const mask moves = less(zero_or_nan, invstd);
    row_put(at, ROW_ERROR_Y, c, choose(moves, new_y, error_y));
    row_put(at, ROW_ERROR_1, c, choose(moves, new_1, error_1));
    at->spoiled = add(at->spoiled, zero_or_nan);
    row_output(at, c, dx);
}

NEVER_INLINE bool row_control(const bnorm_rows *rows, size_t row) {
    const bool scaled = rows->scaling_eps != 0;
    const row_scaling by = scaled ? row_measure(rows, row) : (row_scaling){1, 0};
    row_walk at = row_start(rows, row);
    const vec scale = splat(by.scale), pull = splat(by.pull), limit = splat((real)at.of.limit);
    for (size_t c = 0; c < at.of.channels; c += LANES) {
        const vec z = row_z(&at, c), dy = row_load(&at, &at.of.dy, c);
        row_steer(&at, c,
                  scaled ? multiply_add(multiply(z, scale), pull, multiply(dy, scale))
                         : zero_where(less_equal(limit, magnitude(z)), dy));
    }
    return sum_lanes(at.spoiled) == 0;
}

static bool row_online_backward(const bnorm_rows *rows) {
    bool finite = true;
    for (size_t row = 0; row < rows->rows; row++) {
        finite &= row_observe(rows, row, false);
        finite &= row_control(rows, row);
    }
    return finite;
}

/* ---- Delayed batch norm ---------------------------------------------------------------------- */

NEVER_INLINE void row_collect(const bnorm_rows *rows, double *restrict count, double *restrict mean,
                              double *restrict m2, double *restrict gradient,
                              double *restrict by_xhat) {
    const real *taken = rows->arrays[ROW_COUNT], *x = rows->arrays[ROW_X];
    const real *dy = rows->arrays[ROW_DY], *dy_xhat = rows->arrays[ROW_DY_XHAT];
    const size_t channels = rows->channels / LANES * LANES; /* which it is: no loop for the rest */
    for (size_t c = 0; c < channels; c++)
        bnorm_add_to_batch(count + c, mean + c, m2 + c, gradient + c, by_xhat + c,
                           (bnorm_batch_part){taken[c], x[c], 0, dy[c], dy_xhat[c]});
}

static bool row_delayed_backward(const bnorm_rows *rows) {
    row_walk at = row_start(rows, 0);
    for (; at.row < at.of.rows; at.row++) {
        for (size_t c = 0; c < at.of.channels; c += LANES) {
            const vec x = row_load(&at, &at.of.x, c), dy = row_load(&at, &at.of.dy, c);
            const vec deviation = subtract(x, row_get(&at, ROW_MEAN, c));
            const vec g = multiply(dy, row_inverse_root(add(row_get(&at, ROW_VAR, c), at.eps)));
            const vec delayed =
                multiply_add(deviation, row_get(&at, ROW_SLOPE, c), row_get(&at, ROW_OFFSET, c));
            const vec dy_xhat = multiply(g, deviation);
            const vec both = multiply_add(deviation, deviation, dy_xhat);
            const mask taken = less_equal(magnitude(both), splat(REAL_MAX));
            at.spoiled = multiply_add(both, splat(0), at.spoiled);
            row_put(&at, ROW_COUNT, c, choose(taken, splat(1), splat(0)));
            row_put(&at, ROW_X, c, choose(taken, x, splat(0)));
            row_put(&at, ROW_DY, c, choose(taken, dy, splat(0)));
            row_put(&at, ROW_DY_XHAT, c, choose(taken, dy_xhat, splat(0)));
            row_output(&at, c, multiply_add(g, row_get(&at, ROW_WEIGHT, c), delayed));
        }
        double *batch = rows->batch;
        const size_t pitch = rows->batch_pitch;
        row_collect(rows, batch + BATCH_COUNT * pitch, batch + BATCH_MEAN * pitch,
                    batch + BATCH_M2 * pitch, batch + BATCH_GRADIENT * pitch,
                    batch + BATCH_BY_XHAT * pitch);
    }
    return sum_lanes(at.spoiled) == 0;
}

/* ---- Filter Response Normalization ----------------------------------------------------------- */

ALWAYS_INLINE row_value row_respond(const row_walk *at, size_t c) {
    const vec x = row_load(at, &at->of.x, c);
    const vec low = splat((real)-ROW_SQUARABLE), high = splat((real)ROW_SQUARABLE);
    /* Beyond those xhat is the sign of x. Adding 0*x keeps an infinity from passing for one. */
    const vec bounded = multiply_add(x, splat(0), at_most(at_least(x, low), high));
    return row_affine(at, c, bounded, row_inverse_root(multiply_add(bounded, bounded, at->eps)));
}

static bool row_filter_forward(const bnorm_rows *rows) {
    for (row_walk at = row_start(rows, 0); at.row < at.of.rows; at.row++)
        for (size_t c = 0; c < at.of.channels; c += LANES)
            row_output(&at, c, at_least(row_respond(&at, c).z, row_get(&at, ROW_THRESHOLD, c)));
    return true;
}

static bool row_filter_backward(const bnorm_rows *rows) {
    for (row_walk at = row_start(rows, 0); at.row < at.of.rows; at.row++)
        for (size_t c = 0; c < at.of.channels; c += LANES) {
            const row_value v = row_respond(&at, c);
            const vec dy = row_load(&at, &at.of.dy, c), floor = row_get(&at, ROW_THRESHOLD, c);
            const vec g = zero_where(less(v.z, floor),
                                     choose(less_equal(v.z, floor), multiply(dy, splat(0.5F)), dy));
            /* 1 - xhat^2, without its cancellation. */
            const vec rest = multiply(multiply(at.eps, v.invstd), v.invstd);
            const vec weighted = multiply(g, row_get(&at, ROW_WEIGHT, c));
            row_add(&at, ROW_DBIAS, c, g);
            row_add(&at, ROW_DTHRESHOLD, c, subtract(dy, g));
            row_put(&at, ROW_DWEIGHT, c, multiply_add(g, v.xhat, row_get(&at, ROW_DWEIGHT, c)));
            row_output(&at, c, multiply(weighted, multiply(v.invstd, rest)));
        }
    return true;
}

/* The 16-bit tables go without sweeps, which would add 30 KiB to the library. */
static const bnorm_row_kernels row_kernels = {
    .online_forward = row_online_forward,
    .online_backward = row_online_backward,
    .delayed_backward = row_delayed_backward,
    .filter_forward = row_filter_forward,
    .filter_backward = row_filter_backward,
    .sweep_forward = sizeof(element) == sizeof(real) ? sweep_forward : NULL,
    .sweep_backward = sizeof(element) == sizeof(real) ? sweep_backward : NULL};

#endif
