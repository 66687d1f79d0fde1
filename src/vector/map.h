/* The elementwise loops: y in forward, dx and dresidual in backward. */
#ifndef BNORM_VECTOR_MAP_H
#define BNORM_VECTOR_MAP_H

#include "step.h"

/* Shorter rows do not repay a step that aligns the stores after it. */
enum { ALIGNED_FROM_ELEMENTS = 1024 / sizeof(element) };

ALWAYS_INLINE void store_at(cursor row, bnorm_role role, span where, const vec *values,
                            bool stream) {
    element *to = row.at[role];
    if (where.vectors == 1) store_elements(to, values[0], where.count);
    EACH_PAIR(v, where) store_pair(to + v * LANES, values + v, stream);
}

/* All loads come before the stores, which is what lets a call work in place. */
ALWAYS_INLINE void map_step(settings with, cursor row, span where, const factors *f, bool stream) {
    vec result[UNROLL];
    if (!(with.features & BACKWARD)) {
        outputs(with, row, where, f, result);
        store_at(row, BNORM_OUTPUT, where, result, stream);
        return;
    }
    vec d[UNROLL], g[UNROLL];
    EACH_VECTOR(v, where) d[v] = splat(0);
    if (with.features & (WITH_SLOPE | ACTIVATED)) deviations(row, where, f, d);
    gradients(with, row, where, f, d, g);
    if (with.features & TO_OUTPUT) {
        vec scale[UNROLL];
        get_factor(f, SCALE, where, scale);
        if (with.features & WITH_SLOPE) {
            linear(f, SLOPE, OFFSET, where, d, result);
            EACH_VECTOR(v, where) result[v] = multiply_add(g[v], scale[v], result[v]);
        } else {
            EACH_VECTOR(v, where) result[v] = multiply(g[v], scale[v]);
        }
        store_at(row, BNORM_OUTPUT, where, result, stream);
    }
    if (with.features & TO_DRESIDUAL) store_at(row, BNORM_DRESIDUAL, where, g, false);
}

/* Writes a span of each row and moves past it. `plane` holds the factors of a plane; without it,
 * they are the columns' own. */
ALWAYS_INLINE void map_span(settings with, band *rows, const factors *plane, span where,
                            bool stream) {
    factors columns;
    if (!plane) load_factors(with.features, rows->factors, where, false, &columns);
    cursor row = rows->start;
    size_t left = rows->rows;
    do {
        map_step(with, row, where, plane ? plane : &columns, stream);
        row = advance(row, &rows->step, 1);
    } while (--left);
    move_right(rows, where.vectors * where.count);
}

static inline size_t elements_before(const element *from, size_t alignment) {
    return (0 - (uintptr_t)from) % alignment / sizeof(element);
}

ALWAYS_INLINE void map_band(settings with, band rows, const factors *plane, size_t width) {
    const size_t vectors = plane ? UNROLL : column_vectors(with.features);
    size_t edge = 0;
    if (width >= ALIGNED_FROM_ELEMENTS)
        edge = elements_before(rows.start.at[BNORM_OUTPUT], sizeof(vec));
    /* The short steps at both ends share their code. */
    for (;; edge = width) {
        width -= edge;
        for (; edge >= LANES; edge -= LANES) map_span(with, &rows, plane, (span){1, LANES}, false);
        if (edge) map_span(with, &rows, plane, (span){1, edge}, false);
        if (!width) return;
        for (; width >= vectors * LANES; width -= vectors * LANES)
            map_span(with, &rows, plane, (span){vectors, LANES}, false);
    }
}

ALWAYS_INLINE void map_grid(const grid *tile, unsigned features) {
    const settings with = settings_of(tile, features);
    const size_t planes = tile->planes, width = tile->width;
    if (!planes) {
        for (size_t b = 0; b < tile->end_band; b++) map_band(with, band_of(tile, b), NULL, width);
        return;
    }
    const strides next_plane = tile->plane;
    for (size_t r = 0; r < tile->rows; r++) {
        band plane = {advance(tile->start, &tile->row, r), 1, {{0}}, tile->factors};
        for (size_t c = 0; c < planes; c++, plane.start = advance(plane.start, &next_plane, 1)) {
            factors f;
            load_plane_factors(features, plane.factors, c, &f);
            map_band(with, plane, &f, width);
        }
    }
}

/* Whole cache lines of one row or plane, to be written past the cache. `channel` and `column` are
 * where their factors are. */
typedef struct stretch {
    cursor start;
    size_t channel, column, end;
} stretch;

/* Stretches take turns of this length. In shorter ones, streams that lie a multiple of the page
 * size apart slow each other down severalfold; longer ones leave the prefetchers idle. */
enum { STRETCHES = 4, TURN_ELEMENTS = 512 / sizeof(element) };

ALWAYS_INLINE void stream_stretches(const grid *tile, const stretch *stretches, unsigned features) {
    const settings with = settings_of(tile, features);
    const factor_arrays arrays = tile->factors;
    const bool by_planes = tile->planes;
    for (size_t done = 0; done < tile->width; done += TURN_ELEMENTS)
        for (const stretch *one = stretches; one < stretches + STRETCHES; one++) {
            band row = {one->start, 1, {{0}}, arrays};
            const size_t first = one->column + done;
            if (first >= one->end) continue;
            size_t chunks = min_size(TURN_ELEMENTS, one->end - first) / CHUNK_ELEMENTS;
            move_right(&row, first);
            if (by_planes) {
                factors f;
                load_plane_factors(features, arrays, one->channel, &f);
                for (; chunks; chunks--) map_span(with, &row, &f, (span){UNROLL, LANES}, true);
            } else {
                for (; chunks; chunks--) map_span(with, &row, NULL, (span){UNROLL, LANES}, true);
            }
        }
}

enum {
    FORWARD = TO_OUTPUT,
    FROZEN = BACKWARD | TO_OUTPUT,
    TRAINING = BACKWARD | TO_OUTPUT | WITH_SLOPE,
    RESIDUAL_RELU = WITH_RESIDUAL | WITH_RELU
};

#define MAP_VARIANT(name, features)                                                                \
    NEVER_INLINE void name(const grid *tile, const stretch *stretches) {                           \
        if (HAS_STREAMING && stretches)                                                            \
            stream_stretches(tile, stretches, features);                                           \
        else                                                                                       \
            map_grid(tile, features);                                                              \
    }

MAP_VARIANT(map_forward, FORWARD)
MAP_VARIANT(map_forward_relu, FORWARD | WITH_RELU)
MAP_VARIANT(map_forward_residual_relu, FORWARD | RESIDUAL_RELU)
MAP_VARIANT(map_any_forward, FORWARD | VARIABLE | (tile->features & (WITH_RESIDUAL | ACTIVATED)))
MAP_VARIANT(map_frozen, FROZEN)
MAP_VARIANT(map_training, TRAINING)
MAP_VARIANT(map_training_relu, TRAINING | WITH_RELU)
MAP_VARIANT(map_training_residual_relu, TRAINING | RESIDUAL_RELU | TO_DRESIDUAL)
MAP_VARIANT(map_any_backward, BACKWARD | VARIABLE | tile->features)

/* Writes the grid, or only the STRETCHES stretches of it that are given. */
static void map(const grid *tile, const stretch *stretches) {
    switch (tile->features) {
    case FORWARD: map_forward(tile, stretches); break;
    case FORWARD | WITH_RELU: map_forward_relu(tile, stretches); break;
    case FORWARD | RESIDUAL_RELU: map_forward_residual_relu(tile, stretches); break;
    case FROZEN: map_frozen(tile, stretches); break;
    case TRAINING: map_training(tile, stretches); break;
    case TRAINING | WITH_RELU: map_training_relu(tile, stretches); break;
    case TRAINING | RESIDUAL_RELU | TO_DRESIDUAL:
        map_training_residual_relu(tile, stretches);
        break;
    default: (tile->features & BACKWARD ? map_any_backward : map_any_forward)(tile, stretches);
    }
}

#endif
