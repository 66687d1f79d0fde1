/* For the methods that take one sample after another. They do their per-channel arithmetic on work
 * arrays for all of the layer; these functions do the rest, by sweeps or with the four kernels. */
#ifndef BNORM_ONLINE_SAMPLES_H
#define BNORM_ONLINE_SAMPLES_H

#include "method.h"

/* The work arrays. A method has those from SAMPLE_ARRAYS on to itself. */
enum {
    SAMPLE_FIRST, /* the two sums */
    SAMPLE_SECOND,
    SAMPLE_SLOPE, /* of dx, as in bnorm_terms */
    SAMPLE_OFFSET,
    SAMPLE_WEIGHT,
    SAMPLE_BIAS,
    SAMPLE_DWEIGHT, /* they start at 0 */
    SAMPLE_DBIAS,
    SAMPLE_SPARE,
    SAMPLE_FACTORS,
    SAMPLE_ARRAYS = SAMPLE_FACTORS + SWEEP_FACTORS
};

typedef struct bnorm_samples {
    bnorm_online_call call; /* whose job is the current sample */
    const bnorm_job *batch;
    const bnorm_row_kernels *sweeps; /* NULL: the four kernels */
    bnorm_sweep sweep;
} bnorm_samples;

/* What to do to the current sample, with the call's mean and invstd. */
enum {
    SAMPLE_SUMS = 1,  /* of xhat and xhat^2 in forward, and of g and g*xhat in backward */
    SAMPLE_WRITE = 2, /* y or dx; without SAMPLE_SUMS, this spoils the sums */
    SAMPLE_REST = 4 /* with SAMPLE_WRITE, after SAMPLE_SUMS: the first sum becomes that of g - dy */
};

/* Nothing can fail after this. A forward sweep sums about the call's mean, and so gives a sample's
 * own variance only as precisely as its mean square. */
bnorm_status bnorm_start_samples(bnorm_samples *at, bnorm_online_call *call, bool may_sweep);

void bnorm_seek_sample(bnorm_samples *at, size_t sample);

/* Points the call at these arrays, whose values must not change before the next such call. */
void bnorm_use_statistics(bnorm_samples *at, const double *mean, const double *invstd);

/* From now on, weight and bias are the layer's times `scale`. */
void bnorm_scale_params(bnorm_samples *at, double scale);

void bnorm_sample_forward(bnorm_samples *at, unsigned what);
void bnorm_sample_backward(bnorm_samples *at, unsigned what);

/* Adds the two sums to dbias and dweight. */
void bnorm_add_sample_gradients(const bnorm_samples *at);

/* total += factor*values, for each channel. */
void bnorm_add_scaled(const bnorm_samples *at, double *total, double factor, const double *values);

static inline double *sample_array(const bnorm_samples *at, size_t which) {
    return work_array(&at->call, which);
}

#endif
