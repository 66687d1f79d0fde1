/* The moments kernel. */
#ifndef BNORM_VECTOR_WELFORD_H
#define BNORM_VECTOR_WELFORD_H

#include "tile.h"

/* A block may be this many times as long as what its centre was taken from. Cancellation in its m2
 * then amplifies the rounding of its sums by no more than GROWTH + 1, whatever the data. */
enum { GROWTH = 3 };

/* Up to `values` per channel, after the `done` first ones: whole rows, or a piece of one plane. */
static bnorm_tile next_block(const bnorm_tile *tile, size_t done, size_t values) {
    bnorm_tile block = *tile;
    const size_t row = tile->inner == 1 ? done : done / tile->inner;
    const size_t offset = done - row * tile->inner;
    block.first_row += row;
    if (offset || values < tile->inner) {
        block.rows = 1;
        block.first_inner += offset;
        block.inner = min_size(values, tile->inner - offset);
    } else {
        block.rows = min_size(tile->inner == 1 ? values : values / tile->inner, tile->rows - row);
    }
    return block;
}

/* Turns a block's sums into its mean's offset from the centre, and its m2. */
static void sums_to_moments(size_t channels, double count, real *sum, real *squares) {
    const vec per_value = splat((real)(-1 / count));
    for (size_t c = 0; c < channels; c += LANES) {
        const vec total = load_reals(sum + c), minus_offset = multiply(total, per_value);
        const vec m2 = multiply_add(total, minus_offset, load_reals(squares + c));
        store_reals(sum + c, subtract(splat(0), minus_offset));
        /* Rounding may leave it just below 0. Cutting that off would hide an overflow too. */
        store_reals(squares + c, magnitude(m2));
    }
}

static void start_moments(size_t channels, const real *restrict centre, const real *restrict offset,
                          const real *restrict block_m2, double *restrict mean,
                          double *restrict m2) {
    for (size_t c = 0; c < channels; c++) {
        mean[c] = (double)centre[c] + offset[c];
        m2[c] = block_m2[c];
    }
}

/* Takes the mean so far as the centre of a block, and merges that into the moments. */
static void merge_block(const bnorm_job *job, const bnorm_tile *block, const workspace *room,
                        double before, double *restrict mean, double *restrict m2) {
    real *centre = factor(room->by_channel, CENTRE), *offset = room->sums[0];
    real *block_m2 = room->sums[1];
    const double count = (double)(block->rows * block->inner), share = count / (before + count);
    store_params(centre, 0, block->channels, mean);
    reduce_tile(job, block, 0, room);
    sums_to_moments(block->channels, count, offset, block_m2);
    for (size_t c = 0; c < block->channels; c++)
        bnorm_chan_merge(&mean[c], &m2[c], before, (centre[c] - mean[c]) + offset[c], block_m2[c],
                         share);
}

/* Makes the centre the mean of the tile's first few values, which no single outlier can spoil, and
 * gives their number. They are the only ones that are read twice. */
static size_t seed_centre(const bnorm_job *job, const bnorm_tile *tile, const workspace *room) {
    const size_t channels = tile->channels;
    real *centre = factor(room->by_channel, CENTRE);
    const bnorm_view *x = &job->tensors[BNORM_X];
    const element *corner = element_at(x, tile->first_row, tile->first_channel, tile->first_inner);
    const size_t whole = x->channel == 1 ? channels / LANES * LANES : 0;
    for (size_t c = 0; c < whole; c += LANES)
        store_reals(centre + c, load_elements(corner + c, LANES));
    for (size_t c = whole; c < channels; c++)
        store_reals(centre + c, load_elements(corner + c * x->channel, 1));

    const size_t enough = job->plan.by_columns
                              ? divide_up(tile->rows, GROWTH + 1) * tile->inner
                              : round_up(divide_up(tile->rows * tile->inner, GROWTH + 1), LANES);
    const bnorm_tile seed = next_block(tile, 0, min_size(job->plan.seed, enough));
    reduce_tile(job, &seed, 0, room);
    const size_t count = seed.rows * seed.inner;
    const vec per_value = splat(1 / (real)count);
    for (size_t c = 0; c < channels; c += LANES)
        store_reals(centre + c,
                    multiply_add(load_reals(room->sums[0] + c), per_value, load_reals(centre + c)));
    return count;
}

/* Welford's update by blocks: each is summed about the mean of all before it. */
static void moments(const bnorm_job *job, const bnorm_tile *tile, double *restrict mean,
                    double *restrict m2, void *scratch) {
    const size_t channels = tile->channels, values = tile->rows * tile->inner;
    if (job->layer->eps < 1 / (double)SAFE_RANGE / SAFE_RANGE) {
        /* Squares that underflow would matter beside so small an eps. */
        TABLE_OF(scalar).moments(job, tile, mean, m2, scratch);
        return;
    }
    const workspace room = lay_out(&job->plan, scratch);
    bnorm_tile block = next_block(tile, 0, (GROWTH + 1) * seed_centre(job, tile, &room));
    size_t done = block.rows * block.inner;
    reduce_tile(job, &block, 0, &room);
    sums_to_moments(channels, (double)done, room.sums[0], room.sums[1]);
    start_moments(channels, factor(room.by_channel, CENTRE), room.sums[0], room.sums[1], mean, m2);
    for (; done < values; done += block.rows * block.inner) {
        block = next_block(tile, done, GROWTH * done);
        merge_block(job, &block, &room, (double)done, mean, m2);
    }

    if (all_finite(channels, m2)) return;
    for (size_t c = 0, end; c < channels; c = end + 1) {
        for (end = c; end < channels && !isfinite(m2[end]);) end++;
        const bnorm_tile overflowed = some_channels(tile, c, end - c);
        TABLE_OF(scalar).moments(job, &overflowed, mean + c, m2 + c, scratch);
    }
}

#endif
