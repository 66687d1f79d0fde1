/* The kernels of rows.h, for a vector table. Lanes past the last channel load zeros, and their
 * arrays hold zeros, so they add nothing to any sum. */
#ifndef BNORM_ONLINE_VECTOR_ROWS_H
#define BNORM_ONLINE_VECTOR_ROWS_H

#include "online/rows.h"
#include "simd.h"

/* Values up to this can be squared, and the squares summed, within the range of `real`. */
#define ROW_SQUARABLE (sizeof(real) == sizeof(float) ? 0x1p56 : 0x1p500)

/* One row of the tile, and the arrays from the tile's first channel on. */
typedef struct row_walk {
    const element *x, *dy;
    element *output; /* NULL in a backward without dx */
    real *arrays[ROW_ARRAYS];
    vec eps;
} row_walk;

ALWAYS_INLINE row_walk row_start(const bnorm_rows *rows, const bnorm_tile *tile) {
    row_walk at = {.eps = splat((real)rows->job->layer->eps)};
    _Pragma("GCC unroll 16") for (int i = 0; i < ROW_ARRAYS; i++) at.arrays[i] =
        (real *)rows->arrays[i] + tile->first_channel;
    return at;
}

ALWAYS_INLINE element *row_of(const bnorm_job *job, bnorm_role role, const bnorm_tile *tile,
                              size_t row) {
    const bnorm_view *view = &job->tensors[role];
    return view->data ? element_at(view, tile->first_row + row, 0, tile->first_channel) : NULL;
}

ALWAYS_INLINE void row_seek(row_walk *at, const bnorm_job *job, const bnorm_tile *tile,
                            size_t row) {
    at->x = row_of(job, BNORM_X, tile, row);
    at->dy = row_of(job, BNORM_DY, tile, row);
    at->output = row_of(job, BNORM_OUTPUT, tile, row);
}

ALWAYS_INLINE vec row_get(const row_walk *at, bnorm_row_array which, size_t c) {
    return load_reals(at->arrays[which] + c);
}

ALWAYS_INLINE void row_put(const row_walk *at, bnorm_row_array which, size_t c, vec v) {
    store_reals(at->arrays[which] + c, v);
}

ALWAYS_INLINE void row_add(const row_walk *at, bnorm_row_array which, size_t c, vec v) {
    row_put(at, which, c, add(row_get(at, which, c), v));
}

/* A row's last lanes go through these, so that each loop is compiled only once. */
NEVER_INLINE void row_load_last(const element *from, size_t count, real *lanes) {
    store_reals(lanes, load_elements(from, count));
}

NEVER_INLINE void row_store_last(element *to, size_t count, const real *lanes) {
    store_elements(to, load_reals(lanes), count);
}

/* Runs `step` with c and count for each vector of a row. */
#define ROW_VECTORS(channels, step)                                                                \
    do {                                                                                           \
        size_t c = 0, count = LANES;                                                               \
        for (; c + LANES <= (channels); c += LANES) (step);                                        \
        count = (channels) % LANES;                                                                \
        if (count) (step);                                                                         \
    } while (0)

ALWAYS_INLINE vec row_load(const element *from, size_t count) {
    if (count == LANES) return load_elements(from, LANES);
    real lanes[LANES];
    row_load_last(from, count, lanes);
    return load_reals(lanes);
}

ALWAYS_INLINE void row_store(element *to, vec v, size_t count) {
    if (count == LANES) {
        store_elements(to, v, LANES);
        return;
    }
    real lanes[LANES];
    store_reals(lanes, v);
    row_store_last(to, count, lanes);
}

/* The compiler makes one instruction of the loop. */
ALWAYS_INLINE vec row_inverse_root(vec v) {
    real lanes[LANES];
    store_reals(lanes, v);
    for (size_t i = 0; i < LANES; i++) lanes[i] = REAL_FUNCTION(sqrt)(lanes[i]);
    return divide(splat(1), load_reals(lanes));
}

/* ---- Online Normalization -------------------------------------------------------------------- */

typedef struct row_controls {
    vec take, keep, minus_leak, limit;
    bool scaled;
    vec scale, pull; /* of layer scaling: y = scale*z, and the gradient at z is scale*dy + pull*y */
    vec passed_over; /* 1 in a lane that has passed over a sample */
} row_controls;

ALWAYS_INLINE row_controls row_controls_of(const bnorm_rows *rows) {
    return (row_controls){.take = splat((real)rows->take),
                          .keep = splat((real)(1 - rows->take)),
                          .minus_leak = splat((real)-rows->leak),
                          .limit = splat((real)rows->limit),
                          .scaled = rows->scaling_eps != 0};
}

typedef struct row_value {
    vec deviation, invstd, xhat, z;
} row_value;

/* Backward repeats exactly this arithmetic, so it lands on the same side of the clamp. */
ALWAYS_INLINE row_value row_normalize(const row_walk *at, size_t c, size_t count, bool inverted) {
    row_value v;
    v.deviation = subtract(subtract(row_load(at->x + c, count), row_get(at, ROW_MEAN, c)),
                           row_get(at, ROW_MEAN_LOW, c));
    v.invstd = inverted ? row_get(at, ROW_SPARE, c)
                        : row_inverse_root(add(row_get(at, ROW_VAR, c), at->eps));
    v.xhat = multiply(v.deviation, v.invstd);
    v.z = multiply_add(v.xhat, row_get(at, ROW_WEIGHT, c), row_get(at, ROW_BIAS, c));
    return v;
}

/* Moves the statistics, and gives the lanes in which it could. A step of the mean is a small part
 * of a deviation, and would be rounded away if the low part did not collect it. */
ALWAYS_INLINE mask row_advance(const row_walk *at, const row_controls *with, size_t c,
                               vec deviation) {
    const vec mean = row_get(at, ROW_MEAN, c), low = row_get(at, ROW_MEAN_LOW, c);
    const vec var = row_get(at, ROW_VAR, c), square = multiply(deviation, deviation);
    const mask moves = less_equal(square, splat(REAL_MAX));
    const vec step = multiply_add(with->take, deviation, low), moved = add(mean, step);
    const vec new_var = multiply_add(with->take, subtract(multiply(with->keep, square), var), var);
    row_put(at, ROW_MEAN, c, choose(moves, moved, mean));
    row_put(at, ROW_MEAN_LOW, c, choose(moves, subtract(step, subtract(moved, mean)), low));
    row_put(at, ROW_VAR, c, choose(moves, new_var, var));
    return moves;
}

ALWAYS_INLINE void row_measure_step(const row_walk *at, size_t c, size_t count, vec unit,
                                    vec *squares, vec *by_dy) {
    const row_value v = row_normalize(at, c, count, false);
    const vec z = multiply(v.z, unit);
    row_put(at, ROW_SPARE, c, v.invstd);
    *squares = multiply_add(z, z, *squares);
    if (at->dy) *by_dy = multiply_add(z, row_load(at->dy + c, count), *by_dy);
}

/* Gives layer scaling's two numbers for a row, and leaves its invstd in the spare array. */
NEVER_INLINE void row_measure(const bnorm_rows *rows, const bnorm_tile *tile, size_t row,
                              real *scale, real *pull) {
    enum { RUN = 32 * LANES };
    double unit = 1, squares = 0, by_dy = 0;
    for (size_t done = 0; done < tile->channels;) {
        bnorm_tile run = *tile;
        run.first_channel += done;
        run.channels = min_size(RUN, tile->channels - done);
        row_walk at = row_start(rows, &run);
        row_seek(&at, rows->job, &run, row);
        vec run_squares = splat(0), run_by_dy = splat(0);
        ROW_VECTORS(run.channels,
                    row_measure_step(&at, c, count, splat((real)unit), &run_squares, &run_by_dy));
        squares += sum_lanes(run_squares);
        by_dy += sum_lanes(run_by_dy);
        done += run.channels;
        if (unit == 1 && isinf(squares)) { /* start again, in a unit that the squares fit */
            unit = ROW_SQUARABLE / REAL_MAX;
            squares = by_dy = 0;
            done = 0;
        }
    }
    const double per_channel = 1 / (double)tile->channels;
    const double inverse = 1 / sqrt(squares * per_channel + rows->scaling_eps * unit * unit);
    *scale = (real)(inverse * unit);
    *pull = (real)(-by_dy * per_channel * inverse * (inverse * unit));
}

ALWAYS_INLINE void row_scale(row_controls *with, const bnorm_rows *rows, const bnorm_tile *tile,
                             size_t row) {
    if (!with->scaled) return;
    real scale, pull;
    row_measure(rows, tile, row, &scale, &pull);
    with->scale = splat(scale);
    with->pull = splat(pull);
}

ALWAYS_INLINE void row_online_output(const row_walk *at, row_controls *with, size_t c,
                                     size_t count) {
    const row_value v = row_normalize(at, c, count, with->scaled);
    const vec y = with->scaled
                      ? multiply(v.z, with->scale)
                      : at_most(at_least(v.z, subtract(splat(0), with->limit)), with->limit);
    const mask moved = row_advance(at, with, c, v.deviation);
    with->passed_over = choose(moved, with->passed_over, splat(1));
    row_store(at->output + c, y, count);
}

static bool row_online_forward(const bnorm_rows *rows, const bnorm_tile *tile) {
    const size_t channels = tile->channels;
    row_walk at = row_start(rows, tile);
    row_controls with = row_controls_of(rows);
    for (size_t row = 0; row < tile->rows; row++) {
        row_seek(&at, rows->job, tile, row);
        row_scale(&with, rows, tile, row);
        ROW_VECTORS(channels, row_online_output(&at, &with, c, count));
    }
    return sum_lanes(with.passed_over) == 0;
}

/* The statistics start as forward found them, and are moved again alongside the errors. */
ALWAYS_INLINE void row_online_gradient(const row_walk *at, row_controls *with, size_t c,
                                       size_t count) {
    const row_value v = row_normalize(at, c, count, with->scaled);
    const vec dy = row_load(at->dy + c, count);
    const vec g = with->scaled ? multiply_add(multiply(v.z, with->scale), with->pull,
                                              multiply(dy, with->scale))
                               : zero_where(less_equal(with->limit, magnitude(v.z)), dy);
    const vec weighted = multiply(g, row_get(at, ROW_WEIGHT, c));
    const vec error_y = row_get(at, ROW_ERROR_Y, c), error_1 = row_get(at, ROW_ERROR_1, c);
    const mask moved = row_advance(at, with, c, v.deviation);
    row_add(at, ROW_DBIAS, c, g);
    row_put(at, ROW_DWEIGHT, c, multiply_add(g, v.xhat, row_get(at, ROW_DWEIGHT, c)));

    const vec leak = multiply(with->minus_leak, v.xhat);
    const vec dx = multiply_add(multiply_add(leak, error_y, weighted), v.invstd,
                                multiply(with->minus_leak, error_1));
    const vec retained =
        at_least(multiply_add(leak, v.xhat, splat(1)), splat((real)BNORM_LEAST_RETAINED));
    const vec new_y = multiply_add(retained, error_y, multiply(weighted, v.xhat));
    const vec new_1 = add(error_1, dx);
    const vec size = choose(moved, add(magnitude(new_y), magnitude(new_1)), splat(INFINITY));
    const mask moves = less_equal(size, splat(REAL_MAX));
    row_put(at, ROW_ERROR_Y, c, choose(moves, new_y, error_y));
    row_put(at, ROW_ERROR_1, c, choose(moves, new_1, error_1));
    with->passed_over = choose(moves, with->passed_over, splat(1));
    if (at->output) row_store(at->output + c, dx, count);
}

static bool row_online_backward(const bnorm_rows *rows, const bnorm_tile *tile) {
    const size_t channels = tile->channels;
    row_walk at = row_start(rows, tile);
    row_controls with = row_controls_of(rows);
    for (size_t row = 0; row < tile->rows; row++) {
        row_seek(&at, rows->job, tile, row);
        row_scale(&with, rows, tile, row);
        ROW_VECTORS(channels, row_online_gradient(&at, &with, c, count));
    }
    return sum_lanes(with.passed_over) == 0;
}

/* ---- Delayed batch norm ---------------------------------------------------------------------- */

ALWAYS_INLINE void row_delayed_gradient(const row_walk *at, size_t c, size_t count) {
    const vec x = row_load(at->x + c, count), dy = row_load(at->dy + c, count);
    const vec deviation = subtract(x, row_get(at, ROW_MEAN, c));
    const vec scaled = multiply(dy, row_inverse_root(add(row_get(at, ROW_VAR, c), at->eps)));
    const vec delayed =
        multiply_add(deviation, row_get(at, ROW_SLOPE, c), row_get(at, ROW_OFFSET, c));
    const vec dx = multiply_add(scaled, row_get(at, ROW_WEIGHT, c), delayed);
    row_put(at, ROW_X, c, x);
    row_put(at, ROW_DY, c, dy);
    row_put(at, ROW_DY_XHAT, c, multiply(scaled, deviation));
    if (at->output) row_store(at->output + c, dx, count);
}

NEVER_INLINE bool row_collect(size_t channels, const real *restrict x, const real *restrict dy,
                              const real *restrict dy_xhat, double *restrict count,
                              double *restrict mean, double *restrict m2, double *restrict gradient,
                              double *restrict by_xhat) {
    int64_t finite = 1;
    for (size_t c = 0; c < channels; c++)
        finite &= bnorm_add_to_batch(count + c, mean + c, m2 + c, gradient + c, by_xhat + c,
                                     (bnorm_batch_part){1, x[c], 0, dy[c], dy_xhat[c]});
    return finite;
}

static bool row_delayed_backward(const bnorm_rows *rows, const bnorm_tile *tile) {
    const size_t channels = tile->channels, pitch = rows->job->shape.channels;
    double *batch = rows->batch + tile->first_channel;
    row_walk at = row_start(rows, tile);
    bool finite = true;
    for (size_t row = 0; row < tile->rows; row++) {
        row_seek(&at, rows->job, tile, row);
        ROW_VECTORS(channels, row_delayed_gradient(&at, c, count));
        finite &= row_collect(channels, at.arrays[ROW_X], at.arrays[ROW_DY], at.arrays[ROW_DY_XHAT],
                              batch + BATCH_COUNT * pitch, batch + BATCH_MEAN * pitch,
                              batch + BATCH_M2 * pitch, batch + BATCH_GRADIENT * pitch,
                              batch + BATCH_BY_XHAT * pitch);
    }
    return finite;
}

/* ---- Filter Response Normalization ----------------------------------------------------------- */

ALWAYS_INLINE row_value row_respond(const row_walk *at, size_t c, size_t count) {
    const vec x = row_load(at->x + c, count), bound = splat((real)ROW_SQUARABLE);
    row_value v;
    /* Beyond the bound xhat is the sign of x. Adding 0*x keeps an infinity from passing for one. */
    v.deviation = multiply_add(x, splat(0), at_most(at_least(x, subtract(splat(0), bound)), bound));
    v.invstd = row_inverse_root(multiply_add(v.deviation, v.deviation, at->eps));
    v.xhat = multiply(v.deviation, v.invstd);
    v.z = multiply_add(v.xhat, row_get(at, ROW_WEIGHT, c), row_get(at, ROW_BIAS, c));
    return v;
}

ALWAYS_INLINE void row_filter_output(const row_walk *at, size_t c, size_t count) {
    const vec z = row_respond(at, c, count).z, threshold = row_get(at, ROW_THRESHOLD, c);
    row_store(at->output + c, choose(less(z, threshold), threshold, z), count);
}

static bool row_filter_forward(const bnorm_rows *rows, const bnorm_tile *tile) {
    const size_t channels = tile->channels;
    row_walk at = row_start(rows, tile);
    for (size_t row = 0; row < tile->rows; row++) {
        row_seek(&at, rows->job, tile, row);
        ROW_VECTORS(channels, row_filter_output(&at, c, count));
    }
    return true;
}

ALWAYS_INLINE void row_filter_gradient(const row_walk *at, size_t c, size_t count) {
    const row_value v = row_respond(at, c, count);
    const vec dy = row_load(at->dy + c, count), threshold = row_get(at, ROW_THRESHOLD, c);
    const vec g = zero_where(less(v.z, threshold),
                             choose(less_equal(v.z, threshold), multiply(dy, splat(0.5F)), dy));
    /* 1 - xhat^2, without its cancellation. */
    const vec rest = multiply(multiply(at->eps, v.invstd), v.invstd);
    const vec dx = multiply(multiply(g, row_get(at, ROW_WEIGHT, c)), multiply(v.invstd, rest));
    row_add(at, ROW_DBIAS, c, g);
    row_add(at, ROW_DTHRESHOLD, c, subtract(dy, g));
    row_put(at, ROW_DWEIGHT, c, multiply_add(g, v.xhat, row_get(at, ROW_DWEIGHT, c)));
    if (at->output) row_store(at->output + c, dx, count);
}

static bool row_filter_backward(const bnorm_rows *rows, const bnorm_tile *tile) {
    const size_t channels = tile->channels;
    row_walk at = row_start(rows, tile);
    for (size_t row = 0; row < tile->rows; row++) {
        row_seek(&at, rows->job, tile, row);
        ROW_VECTORS(channels, row_filter_gradient(&at, c, count));
    }
    return true;
}

static const bnorm_row_kernels row_kernels = {row_online_forward, row_online_backward,
                                              row_delayed_backward, row_filter_forward,
                                              row_filter_backward};

#endif
