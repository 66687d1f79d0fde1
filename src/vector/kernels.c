/* The vector kernels, compiled once for each ISA and dtype. The build puts that ISA's simd.h on the
 * include path. Channels whose numbers leave the range of `real` go to the scalar table. */
#include "per_channel.h"
#include "tile.h"

/* A block may be this many times as long as what its centre was taken from. Cancellation in its m2
 * then amplifies the rounding of its sums by no more than GROWTH + 1, whatever the data. */
enum { GROWTH = 3 };

static bnorm_tile some_channels(const bnorm_tile *tile, size_t first, size_t channels) {
    bnorm_tile part = *tile;
    part.first_channel += first;
    part.channels = channels;
    return part;
}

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

/* Welford's update by blocks: each is summed about the mean of all before it. Only the first few
 * values are read twice, to find a centre that no single outlier can spoil. */
static void moments(const bnorm_job *job, const bnorm_tile *tile, double *restrict mean,
                    double *restrict m2, void *scratch) {
    const size_t channels = tile->channels, values = tile->rows * tile->inner;
    if (job->layer->eps < 1 / (double)SAFE_RANGE / SAFE_RANGE) {
        /* Squares that underflow would matter beside so small an eps. */
        TABLE_OF(scalar).moments(job, tile, mean, m2, scratch);
        return;
    }
    const workspace room = lay_out(&job->plan, scratch);
    real *centre = factor(room.by_channel, CENTRE);
    double *sum = room.sums[0], *squares = room.sums[1];

    const bnorm_view *x = &job->tensors[BNORM_X];
    const element *corner = element_at(x, tile->first_row, tile->first_channel, tile->first_inner);
    if (x->channel == 1)
        for (size_t c = 0; c < channels; c += LANES)
            store_reals(centre + c, load_elements(corner + c, min_size(LANES, channels - c)));
    else
        for (size_t c = 0; c < channels; c++)
            store_reals(centre + c, load_elements(corner + c * x->channel, 1));

    const size_t unit = job->plan.by_columns ? tile->inner : LANES;
    const size_t seed = min_size(job->plan.seed, round_up(divide_up(values, GROWTH + 1), unit));
    bnorm_tile block = next_block(tile, 0, seed);
    reduce_tile(job, &block, 0, &room, sum, squares);
    size_t allowed = (GROWTH + 1) * block.rows * block.inner;
    const double per_seed = 1 / (double)(block.rows * block.inner);
    for (size_t c = 0; c < channels; c++) centre[c] = (real)(centre[c] + sum[c] * per_seed);

    for (size_t done = 0; done < values; allowed = GROWTH * done) {
        block = next_block(tile, done, allowed);
        reduce_tile(job, &block, 0, &room, sum, squares);
        const double count = (double)(block.rows * block.inner), per_value = 1 / count;
        const double before = (double)done, share = count / (before + count);
        for (size_t c = 0; c < channels; c++) {
            const double offset = sum[c] * per_value, spread = squares[c] - sum[c] * offset;
            const double block_m2 = spread < 0 ? 0 : spread;
            if (done) {
                bnorm_chan_merge(&mean[c], &m2[c], before, (centre[c] - mean[c]) + offset, block_m2,
                                 share);
            } else {
                mean[c] = centre[c] + offset;
                m2[c] = block_m2;
            }
        }
        done += block.rows * block.inner;
        for (size_t c = 0; done < values && c < channels; c++) centre[c] = (real)mean[c];
    }

    if (all_finite(channels, m2)) return;
    for (size_t c = 0, end; c < channels; c = end + 1) {
        for (end = c; end < channels && !isfinite(m2[end]);) end++;
        const bnorm_tile overflowed = some_channels(tile, c, end - c);
        TABLE_OF(scalar).moments(job, &overflowed, mean + c, m2 + c, scratch);
    }
}

/* A kernel that needs factors, and where its sums go if it has any. */
typedef struct request {
    const bnorm_job *job;
    unsigned features;
    double *first, *second;
    void *scratch;
} request;

static bool sum_gradient(const request *asked, const bnorm_tile *tile, const bnorm_terms *terms,
                         const workspace *room) {
    const size_t channels = tile->channels;
    double *restrict gradient = asked->first, *restrict by_xhat = asked->second;
    real *centre = factor(room->by_channel, CENTRE);
    if (!asked->job->tensors[BNORM_X].data) {
        /* dy stands in for x, and its deviations from 0 are the gradient. */
        memset(centre, 0, channels * sizeof *centre);
        reduce_tile(asked->job, tile, 0, room, gradient, by_xhat);
        return all_finite(channels, gradient);
    }
    reduce_tile(asked->job, tile, asked->features, room, gradient, by_xhat);
    if (terms->mean)
        for (size_t c = 0; c < channels; c++)
            by_xhat[c] -= (terms->mean[c] - centre[c]) * terms->invstd[c] * gradient[c];
    return all_finite(channels, gradient) && all_finite(channels, by_xhat);
}

/* False, with no tensor written, if a channel of the tile needs doubles. */
static bool try_vectors(const request *asked, const bnorm_tile *tile, const bnorm_terms *terms) {
    const bnorm_job *job = asked->job;
    const workspace room = lay_out(&job->plan, asked->scratch);
    factor_arrays arrays = room.by_channel;
    if (terms->prepared)
        arrays = (factor_arrays){(real *)terms->prepared + tile->first_channel,
                                 bnorm_pitch(job->shape.channels)};
    else if (!narrow_factors(job, tile->first_channel, tile->channels, terms, arrays))
        return false;
    if (asked->first) return sum_gradient(asked, tile, terms, &room);
    map_tile(job, tile, asked->features, arrays, room.by_column);
    return true;
}

static void use_doubles(const request *asked, const bnorm_tile *tile, const bnorm_terms *terms) {
    const bnorm_kernels *scalar = &TABLE_OF(scalar);
    if (asked->first)
        scalar->gradient_sums(asked->job, tile, terms, asked->first, asked->second, NULL);
    else if (asked->features & BACKWARD)
        scalar->gradient_apply(asked->job, tile, terms, NULL);
    else
        scalar->apply(asked->job, tile, terms, NULL);
}

static const double *from_channel(const double *values, size_t c) {
    return values ? values + c : NULL;
}

/* Takes as many channels at once as vectors can, halving the number until they do. */
NEVER_INLINE void serve_in_parts(const request *asked, const bnorm_tile *tile,
                                 const bnorm_terms *terms) {
    size_t wanted = tile->channels / 2;
    for (size_t c = 0; c < tile->channels;) {
        const bnorm_tile part =
            some_channels(tile, c, min_size(max_size(wanted, 1), tile->channels - c));
        const bnorm_terms rest = {from_channel(terms->mean, c), from_channel(terms->invstd, c),
                                  from_channel(terms->slope, c), from_channel(terms->offset, c),
                                  NULL};
        const request moved = {asked->job, asked->features, asked->first ? asked->first + c : NULL,
                               asked->first ? asked->second + c : NULL, asked->scratch};
        if (try_vectors(&moved, &part, &rest)) {
            c += part.channels;
            wanted = 2 * part.channels;
        } else if (part.channels == 1) {
            use_doubles(&moved, &part, &rest);
            c++;
        } else {
            wanted = part.channels / 2;
        }
    }
}

static void serve(const request *asked, const bnorm_tile *tile, const bnorm_terms *terms) {
    if (!try_vectors(asked, tile, terms)) serve_in_parts(asked, tile, terms);
}

static void apply(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                  void *scratch) {
    serve(&(request){job, TO_OUTPUT | fused_features(job), NULL, NULL, scratch}, tile, terms);
}

static void gradient_sums(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                          double *gradient, double *gradient_by_xhat, void *scratch) {
    serve(&(request){job, BACKWARD | fused_features(job), gradient, gradient_by_xhat, scratch},
          tile, terms);
}

static void gradient_apply(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                           void *scratch) {
    const unsigned features = BACKWARD | fused_features(job) | (terms->slope ? WITH_SLOPE : 0) |
                              (job->tensors[BNORM_OUTPUT].data ? TO_OUTPUT : 0) |
                              (job->tensors[BNORM_DRESIDUAL].data ? TO_DRESIDUAL : 0);
    serve(&(request){job, features, NULL, NULL, scratch}, tile, terms);
}

const bnorm_kernels THIS_TABLE = {.moments = moments,
                                  .apply = apply,
                                  .gradient_sums = gradient_sums,
                                  .gradient_apply = gradient_apply,
                                  .invert = invert,
                                  .prepare = prepare,
                                  PER_CHANNEL_KERNELS};
