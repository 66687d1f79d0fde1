/* The summing loops: of d and d*d for the moments, of g and g*d*invstd in backward. Sums stay in
 * `real` only for a few terms in a row, which is what bounds their error. */
#ifndef BNORM_VECTOR_REDUCE_H
#define BNORM_VECTOR_REDUCE_H

#include "step.h"

enum {
    BAND_ROWS = 8,                     /* summed in registers */
    BLOCK_ROWS = 16 * BAND_ROWS,       /* summed in `real`, band by band */
    RUN_ELEMENTS = 16 * CHUNK_ELEMENTS /* of a plane, summed in registers */
};

typedef struct sums {
    vec first[UNROLL], second[UNROLL];
} sums;

ALWAYS_INLINE sums no_sums(void) {
    sums none;
    UNROLLED for (int v = 0; v < UNROLL; v++) none.first[v] = none.second[v] = splat(0);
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
        EACH_VECTOR(v, where) d[v] = multiply(d[v], f[v].invstd);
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

ALWAYS_INLINE void reduce_span(settings with, cursor row, const strides *step, size_t rows,
                               factor_arrays arrays, span where, totals to) {
    factors f[UNROLL];
    EACH_VECTOR(v, where) f[v] = factors_at(with.features, arrays, where.column + v * LANES, false);
    sums total = no_sums();
    do {
        reduce_step(with, row, where, f, &total);
        row = advance(row, step, 1);
    } while (--rows);
    real *first = to.columns[0] + where.column, *second = to.columns[1] + where.column;
    if (to.accumulate)
        EACH_VECTOR(v, where) {
            total.first[v] = add(total.first[v], load_reals(first + v * LANES));
            total.second[v] = add(total.second[v], load_reals(second + v * LANES));
        }
    EACH_VECTOR(v, where) {
        store_reals(first + v * LANES, total.first[v]);
        store_reals(second + v * LANES, total.second[v]);
    }
}

ALWAYS_INLINE void reduce_columns(settings with, const grid *tile, totals to) {
    const size_t width = tile->width;
    const strides step = tile->row;
    const factor_arrays arrays = tile->factors;
    for (size_t r = 0; r < tile->rows; r += BAND_ROWS, to.accumulate = true) {
        const cursor row = advance(tile->start, &step, r);
        const size_t rows = min_size(BAND_ROWS, tile->rows - r);
        size_t j = 0;
        for (; j + CHUNK_ELEMENTS <= width; j += CHUNK_ELEMENTS)
            reduce_span(with, row, &step, rows, arrays, (span){j, UNROLL, LANES}, to);
        for (; j + LANES <= width; j += LANES)
            reduce_span(with, row, &step, rows, arrays, (span){j, 1, LANES}, to);
        if (j < width) reduce_span(with, row, &step, rows, arrays, (span){j, 1, width % LANES}, to);
    }
}

ALWAYS_INLINE double sum_all(const vec *v) {
    return sum_lanes(add(add(v[0], v[1]), add(v[2], v[3])));
}

ALWAYS_INLINE void reduce_planes(settings with, const grid *tile, totals to) {
    const size_t planes = tile->planes, width = tile->width;
    const strides next_plane = tile->plane;
    const factor_arrays arrays = tile->factors;
    for (size_t r = 0; r < tile->rows; r++) {
        cursor plane = advance(tile->start, &tile->row, r);
        for (size_t c = 0; c < planes; c++, plane = advance(plane, &next_plane, 1)) {
            factors f[UNROLL];
            UNROLLED for (int v = 0; v < UNROLL; v++) f[v] =
                factors_at(with.features, arrays, c, true);
            for (size_t start = 0; start < width; start += RUN_ELEMENTS) {
                const size_t end = min_size(start + RUN_ELEMENTS, width);
                sums total = no_sums();
                size_t j = start;
                for (; j + CHUNK_ELEMENTS <= end; j += CHUNK_ELEMENTS)
                    reduce_step(with, plane, (span){j, UNROLL, LANES}, f, &total);
                for (; j + LANES <= end; j += LANES)
                    reduce_step(with, plane, (span){j, 1, LANES}, f, &total);
                if (j < end) reduce_step(with, plane, (span){j, 1, end % LANES}, f, &total);
                to.planes[0][c] += sum_all(total.first);
                to.planes[1][c] += sum_all(total.second);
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
REDUCE_VARIANT(reduce_any_gradient, BACKWARD | tile->features)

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
