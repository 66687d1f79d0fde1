/* A tile's per-channel numbers in the vectors' own precision, and whether that is enough:
 *   d = x - centre;  xhat = d*invstd + a constant;  z = d*scale + shift;
 *   dx = g*scale + d*slope + offset
 * The centre is the mean rounded to `real`; what is left out goes into shift and offset. */
#ifndef BNORM_VECTOR_FACTORS_H
#define BNORM_VECTOR_FACTORS_H

#include "simd.h"
#include <math.h>
#include <string.h>

enum { CENTRE, SCALE, SHIFT, INVSTD, SLOPE, OFFSET, THRESHOLD, LEFT_OUT };

/* Factors within this of 1 cannot overflow a product whose final result does not. */
#if defined(BNORM_TABLE_F64)
#define SAFE_RANGE 0x1p480
#else
#define SAFE_RANGE 0x1p50F
#endif

/* BNORM_FACTORS arrays. */
typedef struct factor_arrays {
    real *first;
    size_t pitch;
} factor_arrays;

static inline real *factor(factor_arrays arrays, int which) {
    return arrays.first + (size_t)which * arrays.pitch;
}

/* A kernel's scratch, as kernels.h lays it out. */
typedef struct workspace {
    double *totals[BNORM_KERNEL_SUMS];
    factor_arrays by_channel;
    real *sums[BNORM_KERNEL_SUMS];
    factor_arrays by_column;
} workspace;

static inline workspace lay_out(const bnorm_plan *plan, void *scratch) {
    double *totals = scratch;
    real *factors = (real *)(totals + BNORM_KERNEL_SUMS * plan->channel_pitch);
    real *columns = factors + BNORM_FACTORS * plan->channel_pitch;
    return (workspace){{totals, totals + plan->channel_pitch},
                       {factors, plan->channel_pitch},
                       {columns, columns + plan->column_pitch},
                       {columns + BNORM_KERNEL_SUMS * plan->column_pitch, plan->column_pitch}};
}

/* These tests give int and combine with &, so that the loops vectorize. */
static inline int is_finite(real v) { return REAL_FUNCTION(fabs)(v) <= REAL_MAX; }
static inline int is_safe(real v) {
    return (REAL_FUNCTION(fabs)(v) >= REAL_MIN) & (REAL_FUNCTION(fabs)(v) <= SAFE_RANGE);
}
static inline int is_safe_invstd(real v) { return (v >= 1 / SAFE_RANGE) & (v <= SAFE_RANGE); }
static inline real inverse_root(real v) { return 1 / REAL_FUNCTION(sqrt)(v); }

static void invert(size_t channels, const double *m2, double count, double eps, double *invstd) {
    const double per_value = 1 / count, least = 1 / (double)SAFE_RANGE / SAFE_RANGE;
    int64_t unsafe = 0;
    for (size_t c = 0; c < channels; c++) {
        invstd[c] = m2[c] * per_value + eps;
        unsafe += !((invstd[c] >= least) & (invstd[c] <= 1 / least));
    }
    if (!unsafe) {
        for (size_t c = 0; c < channels; c++) invstd[c] = inverse_root((real)invstd[c]);
        return;
    }
    for (size_t c = 0; c < channels; c++)
        invstd[c] = invstd[c] >= least && invstd[c] <= 1 / least ? inverse_root((real)invstd[c])
                                                                 : 1 / sqrt(invstd[c]);
}

/* The given parameters, or `otherwise` for every channel, written to `spare`. */
static inline const real *params_or(const real *given, real otherwise, size_t channels,
                                    real *spare) {
    if (given) return given;
    for (size_t c = 0; c < channels; c += LANES) store_reals(spare + c, splat(otherwise));
    return spare;
}

/* The sum is finite only if both are. */
static inline int are_safe(real weight, real invstd, real centre, real scale, real shift) {
    return is_safe_invstd(invstd) & (is_safe(scale) | (weight == 0)) & is_finite(centre + shift);
}

static bool narrow_running(size_t channels, const real *restrict weight, const real *restrict bias,
                           const real *restrict mean, const real *restrict var, real eps,
                           real *restrict centre, real *restrict scale, real *restrict shift,
                           real *restrict invstd) {
    real_count unsafe = 0;
    for (size_t c = 0; c < channels; c++) {
        centre[c] = mean[c];
        invstd[c] = inverse_root(var[c] + eps);
        scale[c] = weight[c] * invstd[c];
        shift[c] = bias[c];
        /* A negative variance could cancel against eps, which has been rounded. */
        unsafe += !(are_safe(weight[c], invstd[c], mean[c], scale[c], bias[c]) & (var[c] >= 0));
    }
    return !unsafe;
}

static void narrow_statistics(size_t channels, const double *restrict mean,
                              const double *restrict exact_invstd, real *restrict centre,
                              real *restrict left_out, real *restrict invstd) {
    for (size_t c = 0; c < channels; c++) {
        centre[c] = (real)mean[c];
        left_out[c] = (real)(mean[c] - centre[c]);
        invstd[c] = (real)exact_invstd[c];
    }
}

static bool narrow_affine(size_t channels, const real *restrict weight, const real *restrict bias,
                          const real *restrict centre, const real *restrict left_out,
                          const real *restrict invstd, real *restrict scale, real *restrict shift) {
    real_count unsafe = 0;
    for (size_t c = 0; c < channels; c++) {
        scale[c] = weight[c] * invstd[c];
        shift[c] = bias[c] - left_out[c] * scale[c];
        unsafe += !are_safe(weight[c], invstd[c], centre[c], scale[c], shift[c]);
    }
    return !unsafe;
}

static bool narrow_gradient_terms(size_t channels, const bnorm_terms *terms,
                                  const real *restrict left_out, const real *restrict invstd,
                                  real *restrict slope, real *restrict offset) {
    const double *restrict exact_slope = terms->slope, *restrict exact_offset = terms->offset;
    real_count unsafe = 0;
    for (size_t c = 0; c < channels; c++) {
        const real by_xhat = (real)exact_slope[c];
        slope[c] = by_xhat * invstd[c];
        offset[c] = (real)exact_offset[c] - slope[c] * left_out[c];
        unsafe += !((is_safe(slope[c]) | (by_xhat == 0)) &
                    (REAL_FUNCTION(fabs)(offset[c]) <= SAFE_RANGE));
    }
    return !unsafe;
}

/* Fills the factors of `channels` channels from `first` on. False if one of them needs doubles. */
static bool narrow_factors(const bnorm_job *job, size_t first, size_t channels,
                           const bnorm_terms *terms, factor_arrays out) {
    const bnorm_layer *layer = job->layer;
    real *centre = factor(out, CENTRE), *invstd = factor(out, INVSTD);
    real *left_out = factor(out, LEFT_OUT);
    const real *weight =
        params_or(params_from(layer->weight, first), 1, channels, factor(out, SLOPE));
    const real *bias = params_or(params_from(layer->bias, first), 0, channels, factor(out, OFFSET));
    bool safe = false;
    if (terms->mean) {
        narrow_statistics(channels, terms->mean, terms->invstd, centre, left_out, invstd);
        safe = narrow_affine(channels, weight, bias, centre, left_out, invstd, factor(out, SCALE),
                             factor(out, SHIFT));
    } else {
        safe = narrow_running(channels, weight, bias, params_from(layer->running_mean, first),
                              params_from(layer->running_var, first), (real)layer->eps, centre,
                              factor(out, SCALE), factor(out, SHIFT), invstd);
    }
    if (safe && terms->slope) {
        if (!terms->mean) memset(left_out, 0, channels * sizeof *left_out);
        safe = narrow_gradient_terms(channels, terms, left_out, invstd, factor(out, SLOPE),
                                     factor(out, OFFSET));
    }
    if (job->threshold) {
        const real *threshold = params_from(job->threshold, first);
        real_count nans = 0;
        for (size_t c = 0; c < channels; c++) nans += isnan(threshold[c]) != 0;
        memcpy(factor(out, THRESHOLD), threshold, channels * sizeof(real));
        safe &= !nans;
    }
    return safe;
}

static bool prepare(const bnorm_layer *layer, void *prepared) {
    enum { CHUNK = 64 };
    const factor_arrays all = {prepared, bnorm_pitch(layer->channels)};
    real arrays[BNORM_FACTORS * CHUNK];
    const factor_arrays chunk = {arrays, CHUNK};
    const bnorm_job job = {.layer = layer};
    for (size_t first = 0; first < layer->channels; first += CHUNK) {
        const size_t channels = min_size(CHUNK, layer->channels - first);
        if (!narrow_factors(&job, first, channels, &(bnorm_terms){.mean = NULL}, chunk))
            return false;
        for (int which = 0; which < BNORM_PREPARED_FACTORS; which++)
            memcpy(factor(all, which) + first, factor(chunk, which), channels * sizeof(real));
    }
    return true;
}

/* Repeats each channel's value for its `inner` columns, and the whole row `fold` times. */
static void spread(const real *restrict values, size_t channels, size_t inner, size_t fold,
                   real *restrict columns) {
    const size_t width = channels * inner;
    for (real *row = columns; row < columns + fold * width; row += width) {
        /* What a store writes too much, the next overwrites. */
        if (inner == 1)
            for (size_t c = 0; c < channels; c += LANES)
                store_reals(row + c, load_reals(values + c));
        else
            for (size_t c = 0; c < channels; c++)
                for (size_t i = 0; i < inner; i += LANES)
                    store_reals(row + c * inner + i, splat(values[c]));
    }
}

#endif
