/* The kernels for samples that have one value in each channel. Per-channel arithmetic is then all
 * the work there is, and so it runs in vectors too. Only the vector tables have them: the scalar
 * one takes such samples through its four kernels, as any others, and is their reference. */
#ifndef BNORM_ONLINE_ROWS_H
#define BNORM_ONLINE_ROWS_H

#include "kernels.h"
#include "moments.h"
#include <float.h>
#include <math.h>

/* Arrays of the parameter type, for all of the layer and padded to whole vectors with zeros. A
 * kernel adds to the last three. */
typedef enum bnorm_row_array {
    ROW_WEIGHT,
    ROW_BIAS,
    ROW_THRESHOLD,
    ROW_MEAN,
    ROW_VAR,
    ROW_MEAN_LOW,
    ROW_ERROR_Y,
    ROW_ERROR_1,
    ROW_SPARE,
    ROW_DWEIGHT,
    ROW_DBIAS,
    ROW_DTHRESHOLD,
    ROW_ARRAYS,
    /* Delayed batch norm has these in place of the errors, and of the sums that it lacks. */
    ROW_OFFSET = ROW_ERROR_Y,
    ROW_SLOPE = ROW_ERROR_1,
    ROW_X = ROW_SPARE,
    ROW_DY = ROW_DBIAS,
    ROW_DY_XHAT = ROW_DWEIGHT
} bnorm_row_array;

typedef struct bnorm_rows {
    const bnorm_job *job;
    void *arrays[ROW_ARRAYS];
    /* Online Normalization: */
    double take, leak;  /* 1 - forward_decay and 1 - backward_decay; 0 in eval */
    double limit;       /* infinite without the clamp */
    double scaling_eps; /* 0 without layer scaling; with it, a tile has all the channels */
    /* Delayed batch norm: */
    double *batch;
} bnorm_rows;

/* Takes the tile's rows in order. False if a channel passed over one. */
typedef bool (*bnorm_row_kernel)(const bnorm_rows *rows, const bnorm_tile *tile);

typedef struct bnorm_row_kernels {
    bnorm_row_kernel online_forward, online_backward, delayed_backward;
    bnorm_row_kernel filter_forward, filter_backward;
} bnorm_row_kernels;

/* The least that is left of Online Normalization's error_y after a sample. Without this floor the
 * factor turns negative for a large xhat, as after a cold start, and dx grows with every sample. */
#define BNORM_LEAST_RETAINED 1e-5

/* The rows of doubles in which delayed batch norm collects a batch. */
enum { BATCH_COUNT, BATCH_MEAN, BATCH_M2, BATCH_GRADIENT, BATCH_BY_XHAT, BATCH_ROWS };

/* What a call adds to one channel of those. */
typedef struct bnorm_batch_part {
    double count, mean, m2, gradient, by_xhat;
} bnorm_batch_part;

/* Chan's merge, and the sums. A part that would make them infinite is left out, which gives 0. It
 * has no branches, so that a loop around it vectorizes. */
ALWAYS_INLINE int64_t bnorm_add_to_batch(double *count, double *mean, double *m2, double *gradient,
                                         double *by_xhat, bnorm_batch_part part) {
    const bnorm_batch_part old = {*count, *mean, *m2, *gradient, *by_xhat};
    bnorm_batch_part sum = {old.count + part.count, old.mean, old.m2, old.gradient + part.gradient,
                            old.by_xhat + part.by_xhat};
    bnorm_chan_merge(&sum.mean, &sum.m2, old.count, part.mean - old.mean, part.m2,
                     part.count / sum.count);
    const int64_t finite = sum.m2 + fabs(sum.gradient) + fabs(sum.by_xhat) <= DBL_MAX;
    *count = finite ? sum.count : old.count;
    *mean = finite ? sum.mean : old.mean;
    *m2 = finite ? sum.m2 : old.m2;
    *gradient = finite ? sum.gradient : old.gradient;
    *by_xhat = finite ? sum.by_xhat : old.by_xhat;
    return finite;
}

#endif
