/* A tile's per-channel numbers in the vectors' own precision, and whether that is enough:
 *   d = x - centre;  xhat = d*invstd + a constant;  z = d*scale + shift;
 *   dx = g*scale + d*slope + offset
 * The centre is the mean rounded to `real`; what it leaves out goes into shift and offset. */
#ifndef BNORM_VECTOR_FACTORS_H
#define BNORM_VECTOR_FACTORS_H

#include "simd.h"
#include <math.h>
#include <string.h>

enum { CENTRE, SCALE, SHIFT, INVSTD, SLOPE, OFFSET, THRESHOLD };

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
    double *sums[BNORM_KERNEL_SUMS];
    factor_arrays by_channel;
    real *column_sums[BNORM_KERNEL_SUMS];
    factor_arrays by_column;
} workspace;

static inline workspace lay_out(const bnorm_plan *plan, void *scratch) {
    double *sums = scratch;
    real *factors = (real *)(sums + BNORM_KERNEL_SUMS * plan->channel_pitch);
    real *columns = factors + BNORM_FACTORS * plan->channel_pitch;
    return (workspace){{sums, sums + plan->channel_pitch},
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
        unsafe |= !((invstd[c] >= least) & (invstd[c] <= 1 / least));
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

static inline int are_safe(real weight, real invstd, real centre, real scale, real shift) {
    return is_safe_invstd(invstd) & (is_safe(scale) | (weight == 0)) & is_finite(centre) &
           is_finite(shift);
}

static bool narrow_running(size_t channels, const real *restrict weight, const real *restrict bias,
                           const real *restrict mean, const real *restrict var, real eps,
                           real *restrict centre, real *restrict scale, real *restrict shift,
                           real *restrict invstd) {
    int safe = 1;
    for (size_t c = 0; c < channels; c++) {
        centre[c] = mean[c];
        invstd[c] = inverse_root(var[c] + eps);
        scale[c] = weight[c] * invstd[c];
        shift[c] = bias[c];
        /* A negative variance could cancel against eps, which has been rounded. */
        safe &= are_safe(weight[c], invstd[c], mean[c], scale[c], bias[c]) & (var[c] >= 0);
    }
    return safe;
}

static bool narrow_batch(size_t channels, const real *restrict weight, const real *restrict bias,
                         const double *restrict mean, const double *restrict exact_invstd,
                         real *restrict centre, real *restrict scale, real *restrict shift,
                         real *restrict invstd) {
    int safe = 1;
    for (size_t c = 0; c < channels; c++) {
        centre[c] = (real)mean[c];
        invstd[c] = (real)exact_invstd[c];
        scale[c] = weight[c] * invstd[c];
        shift[c] = bias[c] - (real)(mean[c] - centre[c]) * scale[c];
        safe &= are_safe(weight[c], invstd[c], centre[c], scale[c], shift[c]);
    }
    return safe;
}

static bool narrow_gradient_terms(size_t channels, const bnorm_terms *terms,
                                  const real *restrict centre, const real *restrict invstd,
                                  real *restrict slope, real *restrict offset) {
    const double *restrict mean = terms->mean, *restrict by_xhat = terms->slope;
    const double *restrict exact_offset = terms->offset;
    int64_t underflow = 0;
    int safe = 1;
    for (size_t c = 0; c < channels; c++) {
        const double by_deviation = by_xhat[c] * invstd[c];
        const double left_out = mean ? mean[c] - centre[c] : 0;
        slope[c] = (real)by_deviation;
        offset[c] = (real)(exact_offset[c] - by_deviation * left_out);
        underflow |= (fabs(by_deviation) < REAL_MIN) & (by_xhat[c] != 0);
        safe &= (REAL_FUNCTION(fabs)(slope[c]) <= SAFE_RANGE) &
                (REAL_FUNCTION(fabs)(offset[c]) <= SAFE_RANGE);
    }
    return safe && !underflow;
}

/* Fills the factors of `channels` channels from `first` on. False if one of them needs doubles. */
static bool narrow_factors(const bnorm_job *job, size_t first, size_t channels,
                           const bnorm_terms *terms, factor_arrays out) {
    const bnorm_layer *layer = job->layer;
    real *centre = factor(out, CENTRE), *invstd = factor(out, INVSTD);
    const real *weight =
        params_or(params_from(layer->weight, first), 1, channels, factor(out, SLOPE));
    const real *bias = params_or(params_from(layer->bias, first), 0, channels, factor(out, OFFSET));
    bool safe =
        terms->mean
            ? narrow_batch(channels, weight, bias, terms->mean, terms->invstd, centre,
                           factor(out, SCALE), factor(out, SHIFT), invstd)
            : narrow_running(channels, weight, bias, params_from(layer->running_mean, first),
                             params_from(layer->running_var, first), (real)layer->eps, centre,
                             factor(out, SCALE), factor(out, SHIFT), invstd);
    if (safe && terms->slope)
        safe = narrow_gradient_terms(channels, terms, centre, invstd, factor(out, SLOPE),
                                     factor(out, OFFSET));
    if (job->threshold) {
        const real *threshold = params_from(job->threshold, first);
        memcpy(factor(out, THRESHOLD), threshold, channels * sizeof(real));
        for (size_t c = 0; c < channels; c++) safe &= !isnan(threshold[c]);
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
