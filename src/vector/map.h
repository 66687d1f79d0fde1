/* The elementwise loops: y in forward, dx and dresidual in backward. */
#ifndef BNORM_VECTOR_MAP_H
#define BNORM_VECTOR_MAP_H

#include "step.h"

/* Shorter rows do not repay a step that aligns the stores after it. */
enum { ALIGNED_FROM_ELEMENTS = 1024 / sizeof(element) };

ALWAYS_INLINE void store_at(cursor row, bnorm_role role, span where, const vec *values,
                            bool stream) {
    element *to = row.at[role] + where.column;
    if (stream)
        EACH_VECTOR(v, where) stream_elements(to + v * LANES, values[v]);
    else
        EACH_VECTOR(v, where) store_elements(to + v * LANES, values[v], where.count);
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
    if (with.features & WITH_SLOPE)
        EACH_VECTOR(v, where)
            result[v] = multiply_add(g[v], f[v].scale, multiply_add(d[v], f[v].slope, f[v].offset));
    else
        EACH_VECTOR(v, where) result[v] = multiply(g[v], f[v].scale);
    if (with.features & TO_OUTPUT) store_at(row, BNORM_OUTPUT, where, result, stream);
    if (with.features & TO_DRESIDUAL) store_at(row, BNORM_DRESIDUAL, where, g, stream);
}

/* Some rows of the same columns, with their factors: a plane's, or else the columns' own. */
typedef struct band {
    cursor start;
    size_t rows;
    strides step;
    const factors *plane;
    factor_arrays columns;
} band;

ALWAYS_INLINE void map_span(settings with, const band *rows, span where, bool stream) {
    factors f[UNROLL];
    EACH_VECTOR(v, where) {
        f[v] = rows->plane
                   ? *rows->plane
                   : factors_at(with.features, rows->columns, where.column + v * LANES, false);
    }
    cursor row = rows->start;
    size_t left = rows->rows;
    do {
        map_step(with, row, where, f, stream);
        row = advance(row, &rows->step, 1);
    } while (--left);
}

ALWAYS_INLINE void map_edge(settings with, const band *rows, size_t column, size_t end) {
    for (; column + LANES <= end; column += LANES)
        map_span(with, rows, (span){column, 1, LANES}, false);
    if (column < end) map_span(with, rows, (span){column, 1, (end - column) % LANES}, false);
}

ALWAYS_INLINE void map_band(settings with, const band *rows, size_t width, bool stream) {
    size_t column = 0;
    if (width >= ALIGNED_FROM_ELEMENTS) {
        const uintptr_t address = (uintptr_t)rows->start.at[BNORM_OUTPUT];
        const uintptr_t other = (uintptr_t)rows->start.at[BNORM_DRESIDUAL];
        column = (0 - address) % BNORM_LINE_BYTES / sizeof(element);
        map_edge(with, rows, 0, column);
        if (with.features & TO_DRESIDUAL && (address - other) % sizeof(vec)) stream = false;
        if (stream && rows->rows == 1)
            for (; column + CHUNK_ELEMENTS <= width; column += CHUNK_ELEMENTS)
                map_span(with, rows, (span){column, UNROLL, LANES}, true);
    }
    for (; column + CHUNK_ELEMENTS <= width; column += CHUNK_ELEMENTS)
        map_span(with, rows, (span){column, UNROLL, LANES}, false);
    map_edge(with, rows, column, width);
}

ALWAYS_INLINE void map_grid(const grid *tile, unsigned features) {
    const settings with = settings_of(tile, features);
    const size_t rows = tile->rows, planes = tile->planes, width = tile->width;
    const bool stream = HAS_STREAMING && tile->job->plan.stream;
    const factor_arrays arrays = tile->factors;
    if (!planes) {
        const size_t height = tile->job->plan.band;
        for (size_t r = 0; r < rows; r += height) {
            const band some = {advance(tile->start, &tile->row, r), min_size(height, rows - r),
                               tile->row, NULL, arrays};
            map_band(with, &some, width, stream);
        }
        return;
    }
    const strides next_plane = tile->plane;
    for (size_t r = 0; r < rows; r++) {
        cursor plane = advance(tile->start, &tile->row, r);
        for (size_t c = 0; c < planes; c++, plane = advance(plane, &next_plane, 1)) {
            const factors f = factors_at(features, arrays, c, true);
            map_band(with, &(band){plane, 1, next_plane, &f, arrays}, width, stream);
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
    NEVER_INLINE void name(const grid *tile) { map_grid(tile, features); }

MAP_VARIANT(map_forward, FORWARD)
MAP_VARIANT(map_forward_relu, FORWARD | WITH_RELU)
MAP_VARIANT(map_forward_residual_relu, FORWARD | RESIDUAL_RELU)
MAP_VARIANT(map_any_forward, FORWARD | (tile->features & (WITH_RESIDUAL | ACTIVATED)))
MAP_VARIANT(map_frozen, FROZEN)
MAP_VARIANT(map_training, TRAINING)
MAP_VARIANT(map_training_relu, TRAINING | WITH_RELU)
MAP_VARIANT(map_training_residual_relu, TRAINING | RESIDUAL_RELU | TO_DRESIDUAL)
MAP_VARIANT(map_any_backward, BACKWARD | tile->features)

static void map(const grid *tile) {
    switch (tile->features) {
    case FORWARD: map_forward(tile); break;
    case FORWARD | WITH_RELU: map_forward_relu(tile); break;
    case FORWARD | RESIDUAL_RELU: map_forward_residual_relu(tile); break;
    case FROZEN: map_frozen(tile); break;
    case TRAINING: map_training(tile); break;
    case TRAINING | WITH_RELU: map_training_relu(tile); break;
    case TRAINING | RESIDUAL_RELU | TO_DRESIDUAL: map_training_residual_relu(tile); break;
    default: (tile->features & BACKWARD ? map_any_backward : map_any_forward)(tile);
    }
}

#endif
