/* From a tile to the loops and back. Narrow rows are folded into wide ones and short planes are
 * taken as columns, so a channel may have many columns: its factors are spread over them, and their
 * sums are gathered. */
#ifndef BNORM_VECTOR_TILE_H
#define BNORM_VECTOR_TILE_H

#include "map.h"
#include "reduce.h"

static unsigned fused_features(const bnorm_job *job) {
    const unsigned residual = job->tensors[BNORM_RESIDUAL].data ? WITH_RESIDUAL : 0;
    if (job->threshold) return residual | WITH_THRESHOLD;
    switch (job->layer->activation) {
    case BNORM_IDENTITY: return residual;
    case BNORM_RELU: return residual | WITH_RELU;
    case BNORM_CLAMP: return residual | WITH_CLAMP;
    default: return residual | WITH_CALL;
    }
}

/* The factors that steps with these features read, as a set of bits. */
static unsigned factors_used(unsigned features, bool for_sums) {
    unsigned used = 1U << CENTRE;
    if (!for_sums) used |= 1U << SCALE;
    if (features & ACTIVATED || (!for_sums && !(features & BACKWARD)))
        used |= 1U << SCALE | 1U << SHIFT;
    if (for_sums && features & BACKWARD) used |= 1U << INVSTD;
    if (features & WITH_SLOPE) used |= 1U << SLOPE | 1U << OFFSET;
    if (features & WITH_THRESHOLD) used |= 1U << THRESHOLD;
    return used;
}

/* Rows fold only where they are whole, and so follow each other. */
static size_t fold_of(const bnorm_job *job, const bnorm_tile *tile) {
    return tile->channels == job->shape.channels ? job->plan.fold : 1;
}

/* Rows that do not fill a folded row are not in the grid; take_last_rows() gets them. */
ALWAYS_INLINE void make_grid(grid *out, const bnorm_job *job, const bnorm_tile *tile,
                             unsigned features, bool for_sums, factor_arrays by_channel,
                             factor_arrays by_column) {
    const size_t fold = fold_of(job, tile);
    const bnorm_view *stand_in = &job->tensors[job->tensors[BNORM_DY].data ? BNORM_DY : BNORM_X];
    UNROLLED for (int role = 0; role < BNORM_ROLES; role++) {
        const bnorm_view *view = job->tensors[role].data ? &job->tensors[role] : stand_in;
        out->start.at[role] =
            element_at(view, tile->first_row, tile->first_channel, tile->first_inner);
        out->row.of[role] = view->outer * fold;
        out->plane.of[role] = view->channel;
    }
    const bool by_columns = job->plan.by_columns;
    out->rows = fold == 1 ? tile->rows : tile->rows / fold;
    out->planes = by_columns ? 0 : tile->channels;
    out->width = by_columns ? tile->channels * tile->inner * fold : tile->inner;
    out->factors = by_channel;
    out->features = features;
    out->low = (real)job->layer->clamp_min;
    out->high = (real)job->layer->clamp_max;
    out->job = job;
    if (!by_columns || out->width == tile->channels) return;
    out->factors = by_column;
    const unsigned used = factors_used(features, for_sums);
    for (int which = 0; used >> which; which++)
        if (used >> which & 1)
            spread(factor(by_channel, which), tile->channels, tile->inner, fold,
                   factor(by_column, which));
}

/* Makes the grid, moved on by `rows` of its rows, the one short row that ends the tile, if any. */
static bool take_last_rows(grid *cells, const bnorm_tile *tile, size_t rows) {
    const size_t left = tile->rows & (fold_of(cells->job, tile) - 1);
    if (!left) return false;
    cells->start = advance(cells->start, &cells->row, rows);
    cells->rows = 1;
    cells->width = left * tile->channels * tile->inner;
    return true;
}

static void map_tile(const bnorm_job *job, const bnorm_tile *tile, unsigned features,
                     factor_arrays by_channel, factor_arrays by_column) {
    grid cells;
    make_grid(&cells, job, tile, features, false, by_channel, by_column);
    map(&cells);
    if (take_last_rows(&cells, tile, cells.rows)) map(&cells);
    if (job->plan.stream) finish_streaming();
}

/* Adds the sums of each channel's columns to its total, or starts that. Spoils the columns. */
static void gather(real *restrict columns, const bnorm_tile *tile, size_t fold, bool accumulate,
                   double *restrict total) {
    const size_t channels = tile->channels, inner = tile->inner;
    for (size_t half = fold / 2 * channels * inner; half >= channels * inner; half /= 2)
        for (size_t j = 0; j < half; j += LANES) {
            const vec upper = keep_first(load_reals(columns + half + j), min_size(LANES, half - j));
            store_reals(columns + j, add(load_reals(columns + j), upper));
        }
    for (size_t c = 0; inner > 1 && c < channels; c++) {
        const real *plane = columns + c * inner;
        const size_t whole = inner / LANES * LANES;
        vec sum = keep_first(load_reals(plane + whole), inner - whole);
        for (size_t i = 0; i < whole; i += LANES) sum = add(sum, load_reals(plane + i));
        columns[c] = sum_lanes(sum);
    }
    if (accumulate)
        for (size_t c = 0; c < channels; c++) total[c] += columns[c];
    else
        for (size_t c = 0; c < channels; c++) total[c] = columns[c];
}

/* Overwrites `first` and `second` with each channel's two sums, from the factors in `room`. */
static void reduce_tile(const bnorm_job *job, const bnorm_tile *tile, unsigned features,
                        const workspace *room, double *first, double *second) {
    grid cells;
    make_grid(&cells, job, tile, features, true, room->by_channel, room->by_column);
    totals to = {{room->column_sums[0], room->column_sums[1]}, {first, second}, false};
    if (cells.planes) {
        memset(first, 0, tile->channels * sizeof *first);
        memset(second, 0, tile->channels * sizeof *second);
        reduce(&cells, &to);
        return;
    }
    const size_t rows = cells.rows, width = cells.width, fold = fold_of(job, tile);
    for (size_t done = 0; done == 0 || done < rows; done += BLOCK_ROWS) {
        if (done) cells.start = advance(cells.start, &cells.row, BLOCK_ROWS);
        cells.rows = min_size(BLOCK_ROWS, rows - done);
        reduce(&cells, &to);
        for (int k = 0; k < 2; k++) {
            if (!rows) memset(to.columns[k], 0, width * sizeof(real));
        }
        if (done + BLOCK_ROWS >= rows && take_last_rows(&cells, tile, cells.rows)) {
            to.accumulate = true;
            reduce(&cells, &to);
        }
        for (int k = 0; k < 2; k++) gather(to.columns[k], tile, fold, done, to.planes[k]);
    }
}

#endif
