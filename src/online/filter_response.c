/* Filter Response Normalization: each sample's channel is divided by its root mean square, and the
 * thresholded linear unit follows. */
#include "row_driver.h"
#include "samples.h"

enum { ZEROS = SAMPLE_ARRAYS, ONES, INVSTD, DTHRESHOLD };

static bnorm_status run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, unsigned summed) {
    const bnorm_row_uses uses = {.read = 1 << ROW_WEIGHT | 1 << ROW_BIAS | 1 << ROW_THRESHOLD,
                                 .summed = summed};
    bnorm_rows rows = {.arrays = {[ROW_WEIGHT] = (void *)call->layer->weight,
                                  [ROW_BIAS] = (void *)call->layer->bias,
                                  [ROW_THRESHOLD] = (void *)call->layer->threshold}};
    return bnorm_run_rows(call, kernel, &rows, &uses, 0);
}

static bnorm_status start(bnorm_samples *at, bnorm_online_call *call, bool backward) {
    const bnorm_status status = bnorm_start_samples(at, call, backward && call->job.threshold);
    if (status < 0) return status;
    bnorm_load_work(call, ZEROS, NULL, 0);
    bnorm_load_work(call, ONES, NULL, 1);
    return BNORM_OK;
}

/* A sample of single values saves nothing, and backward measures it again. */
NEVER_INLINE void enter_sample(bnorm_samples *at, size_t sample, bool backward) {
    const bnorm_online_call *call = &at->call;
    const bool saves = call->saved && call->values > 1;
    double *invstd = saves ? saved_row(call, sample) : sample_array(at, INVSTD);
    bnorm_seek_sample(at, sample);
    if (!backward || !saves) {
        bnorm_use_statistics(at, sample_array(at, ZEROS), sample_array(at, ONES));
        bnorm_sample_forward(at, SAMPLE_SUMS);
        call->job.kernels->invert(call->layer->channels, sample_array(at, SAMPLE_SECOND),
                                  (double)call->values, call->layer->eps, invstd);
    }
    bnorm_use_statistics(at, sample_array(at, ZEROS), invstd);
}

static bnorm_status forward(bnorm_online_call *call) {
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    if (kernels) return run_rows(call, kernels->filter_forward, 0);
    bnorm_samples at;
    const bnorm_status status = start(&at, call, false);
    for (size_t sample = 0; status == BNORM_OK && sample < call->samples; sample++) {
        enter_sample(&at, sample, false);
        bnorm_sample_forward(&at, SAMPLE_WRITE);
    }
    return status;
}

static void find_slope(size_t channels, double per_value, const double *restrict weight,
                       const double *restrict invstd, const double *restrict by_xhat,
                       double *restrict slope) {
    for (size_t c = 0; c < channels; c++)
        slope[c] = -weight[c] * invstd[c] * by_xhat[c] * per_value;
}

static bnorm_status backward(bnorm_online_call *call) {
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    if (kernels)
        return run_rows(call, kernels->filter_backward,
                        1 << ROW_DWEIGHT | 1 << ROW_DBIAS | 1 << ROW_DTHRESHOLD);
    bnorm_samples at;
    const bnorm_status status = start(&at, call, true);
    if (status < 0) return status;
    const size_t channels = call->layer->channels;
    const bool thresholded = call->job.threshold && call->gradients[BNORM_DTHRESHOLD];
    double *dthreshold = bnorm_load_work(call, DTHRESHOLD, NULL, 0);
    for (size_t sample = 0; sample < call->samples; sample++) {
        enter_sample(&at, sample, true);
        bnorm_sample_backward(&at, SAMPLE_SUMS);
        bnorm_add_sample_gradients(&at);
        find_slope(channels, 1 / (double)call->values, sample_array(&at, SAMPLE_WEIGHT),
                   at.call.invstd, sample_array(&at, SAMPLE_SECOND),
                   sample_array(&at, SAMPLE_SLOPE));
        bnorm_sample_backward(&at, SAMPLE_WRITE | (thresholded ? SAMPLE_REST : 0));
        if (thresholded) bnorm_add_scaled(&at, dthreshold, -1, sample_array(&at, SAMPLE_FIRST));
    }
    bnorm_store_gradients(call, 0, channels, sample_array(&at, SAMPLE_DWEIGHT),
                          sample_array(&at, SAMPLE_DBIAS), dthreshold);
    return BNORM_OK;
}

const bnorm_method bnorm_filter_response_norm = {
    .sample_rows = 1, .forward = forward, .backward = backward};
