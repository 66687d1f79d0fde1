/* The kernels of sweep.h, for a vector table. */
#ifndef BNORM_ONLINE_VECTOR_SWEEP_H
#define BNORM_ONLINE_VECTOR_SWEEP_H

#include "online/sweep.h"
#include "simd.h"
#include <string.h>

/* Sums stay in `real` only for a few terms in a row, which is what bounds their error. */
enum { SWEEP_RUN = 32 * LANES, SWEEP_BAND = 4, SWEEP_BLOCK = 16 * SWEEP_BAND };

typedef struct sweep_state {
    bool backward, writes;
    const real *factors;
    size_t pitch;
    vec ceiling, tie, rest;
    /* Of the current plane or columns: */
    vec mean, invstd, xhat_at_mean, scale, shift, floor, slope, offset;
    vec first, second, other_first, other_second; /* two of each, which take turns */
} sweep_state;

ALWAYS_INLINE vec sweep_factor(const sweep_state *s, size_t which, size_t c, bool for_plane) {
    const real *value = s->factors + which * s->pitch + c;
    return for_plane ? splat(*value) : load_reals(value);
}

ALWAYS_INLINE void sweep_seek(sweep_state *s, size_t c, bool for_plane) {
    s->mean = sweep_factor(s, SWEEP_MEAN, c, for_plane);
    s->invstd = sweep_factor(s, SWEEP_INVSTD, c, for_plane);
    s->xhat_at_mean =
        multiply(subtract(splat(0), sweep_factor(s, SWEEP_MEAN_LOW, c, for_plane)), s->invstd);
    const vec weight = sweep_factor(s, SWEEP_WEIGHT, c, for_plane);
    s->scale = multiply(weight, s->invstd);
    s->shift = multiply_add(weight, s->xhat_at_mean, sweep_factor(s, SWEEP_BIAS, c, for_plane));
    s->floor = sweep_factor(s, SWEEP_FLOOR, c, for_plane);
    s->slope = sweep_factor(s, SWEEP_SLOPE, c, for_plane);
    s->offset = sweep_factor(s, SWEEP_OFFSET, c, for_plane);
    s->first = s->second = s->other_first = s->other_second = splat(0);
}

ALWAYS_INLINE void sweep_add(sweep_state *s, vec value, vec a, vec b) {
    const vec first = add(s->first, value), second = multiply_add(a, b, s->second);
    s->first = s->other_first;
    s->second = s->other_second;
    s->other_first = first;
    s->other_second = second;
}

/* Backward repeats exactly forward's arithmetic, so it lands on the same side of a kink. */
ALWAYS_INLINE void sweep_step(sweep_state *s, const element *x, const element *dy, element *output,
                              size_t count) {
    const vec deviation = subtract(load_elements(x, count), s->mean);
    const vec z = multiply_add(deviation, s->scale, s->shift);
    vec xhat = multiply_add(deviation, s->invstd, s->xhat_at_mean);
    if (count < LANES) xhat = keep_first(xhat, count);
    if (!s->backward) {
        sweep_add(s, xhat, xhat, xhat);
        store_elements(output, at_most(at_least(z, s->floor), s->ceiling), count);
        return;
    }
    const vec given = load_elements(dy, count);
    const vec tied = zero_where(less(z, s->floor), multiply(given, s->tie));
    const vec g =
        zero_where(less_equal(s->ceiling, z), choose(less_equal(z, s->floor), tied, given));
    sweep_add(s, multiply_add(given, s->rest, g), g, xhat);
    if (s->writes)
        store_elements(output, multiply_add(g, s->scale, multiply_add(xhat, s->slope, s->offset)),
                       count);
}

/* The tile's corner in a tensor. An absent one follows x, and is never touched. */
ALWAYS_INLINE bnorm_view sweep_view(const bnorm_job *job, const bnorm_tile *tile, bnorm_role role) {
    bnorm_view view = job->tensors[job->tensors[role].data ? role : BNORM_X];
    view.data = element_at(&view, tile->first_row, tile->first_channel, tile->first_inner);
    return view;
}

ALWAYS_INLINE void sweep_planes(sweep_state *s, const bnorm_view *views, const bnorm_tile *tile,
                                double *first, double *second) {
    const size_t inner = tile->inner, channels = tile->channels;
    for (size_t c = 0; c < channels; c++) {
        const element *x = element_at(&views[0], 0, c, 0), *dy = element_at(&views[1], 0, c, 0);
        element *output = element_at(&views[2], 0, c, 0);
        double sums[2] = {0, 0};
        for (size_t i = 0; i < inner;) {
            const size_t end = min_size(i + SWEEP_RUN, inner);
            sweep_seek(s, c, true);
            for (; i + LANES <= end; i += LANES) sweep_step(s, x + i, dy + i, output + i, LANES);
            if (i < end) sweep_step(s, x + i, dy + i, output + i, (end - i) % LANES);
            i = end;
            sums[0] += sum_lanes(add(s->first, s->other_first));
            sums[1] += sum_lanes(add(s->second, s->other_second));
        }
        first[c] = sums[0];
        second[c] = sums[1];
    }
}

/* Adds `rows` rows of `count` columns, from `c` on, to the columns' sums. */
ALWAYS_INLINE void sweep_down(sweep_state *s, const bnorm_view *views, size_t row, size_t rows,
                              size_t c, size_t count, real *first, real *second) {
    sweep_seek(s, c, false);
    for (size_t r = row; r < row + rows; r++)
        sweep_step(s, element_at(&views[0], r, 0, c), element_at(&views[1], r, 0, c),
                   element_at(&views[2], r, 0, c), count);
    store_reals(first + c, add(load_reals(first + c), add(s->first, s->other_first)));
    store_reals(second + c, add(load_reals(second + c), add(s->second, s->other_second)));
}

NEVER_INLINE void sweep_last_columns(sweep_state *s, const bnorm_view *views, size_t row,
                                     size_t rows, size_t channels, real *first, real *second) {
    sweep_down(s, views, row, rows, channels / LANES * LANES, channels % LANES, first, second);
}

NEVER_INLINE void sweep_flush(size_t channels, real *restrict sums, double *restrict totals) {
    for (size_t c = 0; c < round_up(channels, LANES); c++) {
        totals[c] += sums[c];
        sums[c] = 0;
    }
}

ALWAYS_INLINE void sweep(const bnorm_job *job, const bnorm_tile *tile, const bnorm_sweep *asked,
                         bool backward, double *first, double *second, void *scratch) {
    sweep_state s = {.backward = backward,
                     .writes = asked->writes,
                     .factors = (const real *)asked->factors + tile->first_channel,
                     .pitch = bnorm_pitch(job->shape.channels),
                     .ceiling = splat((real)asked->ceiling),
                     .tie = splat((real)asked->tie),
                     .rest = splat(asked->sums_rest ? -1 : 0)};
    const bnorm_view views[] = {sweep_view(job, tile, BNORM_X), sweep_view(job, tile, BNORM_DY),
                                sweep_view(job, tile, BNORM_OUTPUT)};
    if (job->shape.inner > 1) {
        sweep_planes(&s, views, tile, first, second);
        return;
    }
    const size_t channels = tile->channels, padded = round_up(channels, LANES), rows = tile->rows;
    real *sums = memset(scratch, 0, 2 * padded * sizeof(real));
    memset(first, 0, padded * sizeof *first);
    memset(second, 0, padded * sizeof *second);
    sweep_state for_last = s;
    for (size_t block = 0; block < rows; block += SWEEP_BLOCK) {
        const size_t end = min_size(block + SWEEP_BLOCK, rows);
        for (size_t row = block; row < end; row += SWEEP_BAND) {
            const size_t band = min_size(SWEEP_BAND, end - row);
            for (size_t c = 0; c + LANES <= channels; c += LANES)
                sweep_down(&s, views, row, band, c, LANES, sums, sums + padded);
            if (channels % LANES) {
                const bnorm_view copies[] = {views[0], views[1], views[2]};
                sweep_last_columns(&for_last, copies, row, band, channels, sums, sums + padded);
            }
        }
        sweep_flush(channels, sums, first);
        sweep_flush(channels, sums + padded, second);
    }
}

static void sweep_forward(const bnorm_job *job, const bnorm_tile *tile, const bnorm_sweep *asked,
                          double *first, double *second, void *scratch) {
    sweep(job, tile, asked, false, first, second, scratch);
}

static void sweep_backward(const bnorm_job *job, const bnorm_tile *tile, const bnorm_sweep *asked,
                           double *first, double *second, void *scratch) {
    sweep(job, tile, asked, true, first, second, scratch);
}

#endif
