/* The summing loops: of d and d*d for the moments, of g and g*d*invstd in backward. Sums stay in
 * `real` only for a few terms in a row, which is what bounds their error. */
#ifndef BNORM_VECTOR_REDUCE_H
#define BNORM_VECTOR_REDUCE_H

#include "step.h"

enum {
    BLOCK_BANDS = 24, /* of columns, summed in `real` */
    RUN_STEPS = 24    /* of a plane, summed in registers */
};

typedef struct sums {
    vec first[UNROLL], second[UNROLL];
} sums;

ALWAYS_INLINE sums no_sums(void) {
    sums none;
    EACH(v) none.first[v] = none.second[v] = splat(0);
    return none;
}

ALWAYS_INLINE void reduce_step(settings with, cursor row, span where, const factors *f,
                               sums *total) {
    vec d[UNROLL], g[UNROLL];
    deviations(row, where, f, d);
    /* Spare lanes hold 0 - centre, which must not reach a sum. */
    if (where.count < LANES) d[0] = keep_first(d[0], where.count);
    if (with.features & BACKWARD) {
        gradients(with, row, where, f, d, g);
        vec invstd[UNROLL];
        get_factor(f, INVSTD, where, invstd);
        EACH_VECTOR(v, where) d[v] = multiply(d[v], invstd[v]);
    } else {
        EACH_VECTOR(v, where) g[v] = d[v];
    }
    EACH_VECTOR(v, where) {
        total->first[v] = add(total->first[v], g[v]);
        total->second[v] = multiply_add(g[v], d[v], total->second[v]);
    }
}

/* Where sums go: to `real` for each column, or to double for each plane. */
typedef struct totals {
    real *columns[2];
    double *planes[2];
    bool accumulate; /* onto what the columns hold */
} totals;

/* Sums a span of each row and moves past it. */
ALWAYS_INLINE void reduce_band(settings with, band *rows, span where, const factors *f,
                               sums *total) {
    cursor row = rows->start;
    size_t left = rows->rows;
    do {
        reduce_step(with, row, where, f, total);
        row = advance(row, &rows->step, 1);
    } while (--left);
    move_right(rows, where.vectors * where.count);
}

ALWAYS_INLINE void add_to_columns(real **columns, bool accumulate, span where, vec *values) {
    if (accumulate) {
        vec before[UNROLL];
        load_columns(*columns, where, before);
        EACH_VECTOR(v, where) values[v] = add(values[v], before[v]);
    }
    store_columns(*columns, where, values);
    *columns += where.vectors * LANES;
}

ALWAYS_INLINE void reduce_span(settings with, band *rows, span where, totals *to) {
    factors f;
    load_factors(with.features, rows->factors, where, false, &f);
    sums total = no_sums();
    reduce_band(with, rows, where, &f, &total);
    add_to_columns(&to->columns[0], to->accumulate, where, total.first);
    add_to_columns(&to->columns[1], to->accumulate, where, total.second);
}

ALWAYS_INLINE void reduce_columns(settings with, const grid *tile, totals to) {
    const size_t vectors = column_vectors(with.features);
    for (size_t b = tile->first_band; b < tile->end_band; b++, to.accumulate = true) {
        band rows = band_of(tile, b);
        totals next = to;
        size_t left = tile->width;
        for (; left >= vectors * LANES; left -= vectors * LANES)
            reduce_span(with, &rows, (span){vectors, LANES}, &next);
        for (; left >= LANES; left -= LANES) reduce_span(with, &rows, (span){1, LANES}, &next);
        if (left) reduce_span(with, &rows, (span){1, left}, &next);
    }
}

ALWAYS_INLINE double sum_all(const vec *v) {
    return sum_lanes(add(add(v[0], v[1]), add(v[2], v[3])));
}

/* Hands the next step another accumulator, so that it need not wait for the last. */
ALWAYS_INLINE void rotate(vec *v) {
    const vec first = v[0];
    UNROLLED for (int k = 1; k < UNROLL; k++) v[k - 1] = v[k];
    v[UNROLL - 1] = first;
}

ALWAYS_INLINE sums reduce_run(settings with, band *rows, size_t left, const factors *f) {
    sums total = no_sums();
    for (; left >= CHUNK_ELEMENTS; left -= CHUNK_ELEMENTS)
        reduce_band(with, rows, (span){UNROLL, LANES}, f, &total);
    for (; left >= LANES; left -= LANES) {
        reduce_band(with, rows, (span){1, LANES}, f, &total);
        rotate(total.first);
        rotate(total.second);
    }
    if (left) reduce_band(with, rows, (span){1, left}, f, &total);
    return total;
}

ALWAYS_INLINE void reduce_planes(settings with, const grid *tile, totals to) {
    const size_t planes = tile->planes, width = tile->width;
    const size_t run = RUN_STEPS / tile->height * CHUNK_ELEMENTS;
    const strides next_plane = tile->plane;
    for (size_t b = 0; b < tile->end_band; b++) {
        band start = band_of(tile, b);
        for (size_t c = 0; c < planes; c++, start.start = advance(start.start, &next_plane, 1)) {
            factors f;
            load_plane_factors(with.features, start.factors, c, &f);
            band rows = start;
            for (size_t left = width; left;) {
                const size_t part = left < run + CHUNK_ELEMENTS ? left : run;
                const sums total = reduce_run(with, &rows, part, &f);
                to.planes[0][c] += sum_all(total.first);
                to.planes[1][c] += sum_all(total.second);
                left -= part;
            }
        }
    }
}

#define REDUCE_VARIANT(name, features)                                                             \
    NEVER_INLINE void name(const grid *tile, const totals *to) {                                   \
        if (tile->planes)                                                                          \
            reduce_planes(settings_of(tile, features), tile, *to);                                 \
        else                                                                                       \
            reduce_columns(settings_of(tile, features), tile, *to);                                \
    }

REDUCE_VARIANT(reduce_deviations, 0)
REDUCE_VARIANT(reduce_gradient, BACKWARD)
REDUCE_VARIANT(reduce_gradient_relu, BACKWARD | WITH_RELU)
REDUCE_VARIANT(reduce_gradient_residual_relu, BACKWARD | WITH_RESIDUAL | WITH_RELU)
REDUCE_VARIANT(reduce_any_gradient, BACKWARD | VARIABLE | tile->features)

static void reduce(const grid *tile, const totals *to) {
    switch (tile->features) {
    case 0: reduce_deviations(tile, to); break;
    case BACKWARD: reduce_gradient(tile, to); break;
    case BACKWARD | WITH_RELU: reduce_gradient_relu(tile, to); break;
    case BACKWARD | WITH_RESIDUAL | WITH_RELU: reduce_gradient_residual_relu(tile, to); break;
    default: reduce_any_gradient(tile, to);
    }
}

#endif
