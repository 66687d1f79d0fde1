/* What the kernels do to a few vectors of one row. The loops in map.h and reduce.h are compiled
 * with constant `features` for the common cases, and once with variable ones for all the rest. */
#ifndef BNORM_VECTOR_STEP_H
#define BNORM_VECTOR_STEP_H

#include "activation.h"
#include "factors.h"
#include "pairs.h"

enum { CHUNK_ELEMENTS = UNROLL * LANES };

enum {
    BACKWARD = 1 << 0,
    WITH_RESIDUAL = 1 << 1,
    WITH_RELU = 1 << 2,
    WITH_CLAMP = 1 << 3,
    WITH_THRESHOLD = 1 << 4,
    WITH_LEAK = 1 << 5,
    WITH_HARDSWISH = 1 << 6,
    WITH_CALL = 1 << 7, /* an activation that is not inlined */
    WITH_SLOPE = 1 << 8,
    TO_OUTPUT = 1 << 9,
    TO_DRESIDUAL = 1 << 10,
    VARIABLE = 1 << 11, /* the other features are not constants */
    ACTIVATED = WITH_RELU | WITH_CLAMP | WITH_THRESHOLD | WITH_LEAK | WITH_HARDSWISH | WITH_CALL
};

/* A position in each of the job's tensors. An absent one follows another, and is never touched. */
typedef struct cursor {
    element *at[BNORM_ROLES];
} cursor;

typedef struct strides {
    size_t of[BNORM_ROLES];
} strides;

ALWAYS_INLINE cursor advance(cursor from, const strides *by, size_t times) {
    UNROLLED for (int role = 0; role < BNORM_ROLES; role++) from.at[role] += by->of[role] * times;
    return from;
}

/* A tile as the loops see it: rows of columns that each have their own factors, or rows of planes
 * that each have one channel's. The rows of a band are walked side by side. They lie far apart,
 * since a CPU fetches several long streams much faster than one, or than many short ones. */
typedef struct grid {
    cursor start;
    strides row, plane, within_band;
    size_t rows, planes, width;  /* no planes: by columns */
    size_t first_band, end_band; /* band b starts at row b */
    size_t height, tall_bands;   /* the bands after the tall ones have one row less */
    factor_arrays factors;
    unsigned features;
    const bnorm_job *job;
} grid;

/* Some rows from the same column on, with that column's factors; or some planes of one channel. */
typedef struct band {
    cursor start;
    size_t rows;
    strides step;
    factor_arrays factors;
} band;

ALWAYS_INLINE void move_right(band *rows, size_t columns) {
    UNROLLED for (int role = 0; role < BNORM_ROLES; role++) rows->start.at[role] += columns;
    rows->factors.first += columns;
}

ALWAYS_INLINE band band_of(const grid *tile, size_t index) {
    return (band){advance(tile->start, &tile->row, index),
                  tile->height - (index >= tile->tall_bands), tile->within_band, tile->factors};
}

/* How many vectors of columns can keep their factors in registers while a band is walked. */
ALWAYS_INLINE size_t column_vectors(unsigned features) {
    return REGISTERS < 32 && (features & (BACKWARD | VARIABLE)) == BACKWARD ? UNROLL / 2 : UNROLL;
}

/* What stays the same through a loop, held apart from the grid so that stores cannot alias it. */
typedef struct settings {
    unsigned features;
    vec low, high, leak;
    bnorm_activation kind;
} settings;

ALWAYS_INLINE settings settings_of(const grid *tile, unsigned features) {
    const bnorm_layer *layer = tile->job->layer;
    return (settings){features, splat((real)layer->clamp_min), splat((real)layer->clamp_max),
                      splat((real)layer->negative_slope), layer->activation};
}

/* The elements of one step: `vectors` vectors, with `count` lanes in each. */
typedef struct span {
    size_t vectors, count;
} span;

#define EACH_VECTOR(v, where) UNROLLED for (size_t v = 0; (v) < (where).vectors; (v)++)

#define EACH_PAIR(v, where) UNROLLED for (size_t v = 0; (v) + 1 < (where).vectors; (v) += 2)

ALWAYS_INLINE void load_at(cursor row, bnorm_role role, span where, vec *values) {
    if (where.vectors == 1) values[0] = load_elements(row.at[role], where.count);
    EACH_PAIR(v, where) load_pair(row.at[role] + v * LANES, values + v);
}

/* A number for each column, in the lanes that load_at() gives that column. */
ALWAYS_INLINE void load_columns(const real *from, span where, vec *values) {
    if (where.vectors == 1) values[0] = load_reals(from);
    EACH_PAIR(v, where) load_pair_of_reals(from + v * LANES, values + v);
}

ALWAYS_INLINE void store_columns(real *to, span where, const vec *values) {
    if (where.vectors == 1) store_reals(to, values[0]);
    EACH_PAIR(v, where) store_pair_of_reals(to + v * LANES, values + v);
}

/* Those of a span of columns, or of one plane. With constant features they are held in registers,
 * and the compiler drops the unused ones; otherwise each is loaded where it is used. */
typedef struct factors {
    factor_arrays arrays;
    bool for_plane, held;
    vec values[THRESHOLD + 1][UNROLL];
} factors;

ALWAYS_INLINE void get_factor(const factors *f, int which, span where, vec *values) {
    if (f->held)
        EACH_VECTOR(v, where) values[v] = f->values[which][v];
    else if (f->for_plane)
        EACH_VECTOR(v, where) values[v] = splat(*factor(f->arrays, which));
    else
        load_columns(factor(f->arrays, which), where, values);
}

ALWAYS_INLINE void load_factors(unsigned features, factor_arrays arrays, span where, bool for_plane,
                                factors *f) {
    f->arrays = arrays;
    f->for_plane = for_plane;
    f->held = false;
    if (features & VARIABLE) return;
    const int last = features & BACKWARD ? OFFSET : SHIFT;
    UNROLLED for (int which = 0; which <= last; which++)
        get_factor(f, which, where, f->values[which]);
    f->held = true;
}

ALWAYS_INLINE void load_plane_factors(unsigned features, factor_arrays arrays, size_t channel,
                                      factors *f) {
    arrays.first += channel;
    load_factors(features, arrays, (span){UNROLL, LANES}, true, f);
}

ALWAYS_INLINE void deviations(cursor row, span where, const factors *f, vec *d) {
    vec centre[UNROLL];
    get_factor(f, CENTRE, where, centre);
    load_at(row, BNORM_X, where, d);
    EACH_VECTOR(v, where) d[v] = subtract(d[v], centre[v]);
}

/* d*slope + intercept, for two of the factors. */
ALWAYS_INLINE void linear(const factors *f, int slope, int intercept, span where, const vec *d,
                          vec *result) {
    vec by[UNROLL];
    get_factor(f, slope, where, by);
    get_factor(f, intercept, where, result);
    EACH_VECTOR(v, where) result[v] = multiply_add(d[v], by[v], result[v]);
}

/* Backward repeats exactly this arithmetic, so it lands on the same side of a kink. */
ALWAYS_INLINE void before_activation(settings with, cursor row, span where, const factors *f,
                                     const vec *d, vec *z) {
    linear(f, SCALE, SHIFT, where, d, z);
    if (!(with.features & WITH_RESIDUAL)) return;
    vec residual[UNROLL];
    load_at(row, BNORM_RESIDUAL, where, residual);
    EACH_VECTOR(v, where) z[v] = add(z[v], residual[v]);
}

/* A call takes UNROLL vectors, in memory. */
ALWAYS_INLINE void fill_up(const vec *some, span where, vec *all) {
    EACH(v) all[v] = v < where.vectors ? some[v] : splat(0);
}

ALWAYS_INLINE void outputs(settings with, cursor row, span where, const factors *f, vec *y) {
    vec d[UNROLL];
    deviations(row, where, f, d);
    before_activation(with, row, where, f, d, y);
    if (with.features & WITH_CALL) {
        vec all[UNROLL];
        fill_up(y, where, all);
        activate(with.kind, all);
        EACH_VECTOR(v, where) y[v] = all[v];
    } else if (with.features & WITH_THRESHOLD) {
        vec threshold[UNROLL];
        get_factor(f, THRESHOLD, where, threshold);
        EACH_VECTOR(v, where) y[v] = at_least(y[v], threshold[v]);
    } else if (with.features & WITH_CLAMP)
        EACH_VECTOR(v, where) y[v] = clamp(y[v], with.low, with.high);
    else if (with.features & WITH_LEAK)
        EACH_VECTOR(v, where) y[v] = leaky(y[v], with.leak);
    else if (with.features & WITH_HARDSWISH)
        EACH_VECTOR(v, where) y[v] = hardswish(y[v]);
    else if (with.features & WITH_RELU)
        EACH_VECTOR(v, where) y[v] = at_least(y[v], splat(0));
}

/* The gradient at the activation's input. `d` is read only if there is an activation. */
ALWAYS_INLINE void gradients(settings with, cursor row, span where, const factors *f, const vec *d,
                             vec *g) {
    load_at(row, BNORM_DY, where, g);
    if (!(with.features & ACTIVATED)) return;
    vec z[UNROLL];
    before_activation(with, row, where, f, d, z);
    if (with.features & WITH_CALL) {
        vec all_z[UNROLL], all_g[UNROLL];
        fill_up(z, where, all_z);
        fill_up(g, where, all_g);
        pass_gradient(with.kind, all_z, all_g);
        EACH_VECTOR(v, where) g[v] = all_g[v];
    } else if (with.features & WITH_THRESHOLD) {
        vec threshold[UNROLL];
        get_factor(f, THRESHOLD, where, threshold);
        EACH_VECTOR(v, where) g[v] = threshold_gradient(z[v], threshold[v], g[v]);
    } else if (with.features & WITH_CLAMP)
        EACH_VECTOR(v, where) g[v] = clamp_gradient(z[v], with.low, with.high, g[v]);
    else if (with.features & WITH_LEAK)
        EACH_VECTOR(v, where) g[v] = leaky_gradient(z[v], with.leak, g[v]);
    else if (with.features & WITH_HARDSWISH)
        EACH_VECTOR(v, where) g[v] = hardswish_gradient(z[v], g[v]);
    else
        EACH_VECTOR(v, where) g[v] = zero_where(less_equal(z[v], splat(0)), g[v]);
}

#endif
