/* Filter Response Normalization: each sample's channel is divided by its root mean square, and the
 * thresholded linear unit follows. */
#include "row_driver.h"

enum { ZEROS, INVSTD, WEIGHT, DWEIGHT, DBIAS, DTHRESHOLD };

static bnorm_status run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, unsigned summed) {
    const bnorm_row_uses uses = {.read = 1 << ROW_WEIGHT | 1 << ROW_BIAS | 1 << ROW_THRESHOLD,
                                 .summed = summed};
    bnorm_rows rows = {.arrays = {[ROW_WEIGHT] = (void *)call->layer->weight,
                                  [ROW_BIAS] = (void *)call->layer->bias,
                                  [ROW_THRESHOLD] = (void *)call->layer->threshold}};
    return bnorm_run_rows(call, kernel, &rows, &uses, 0);
}

/* A sample of single values saves nothing, and backward measures it again. */
static void seek_sample(bnorm_online_call *call, size_t sample) {
    call->invstd =
        call->saved && call->values > 1 ? saved_row(call, sample) : work_array(call, INVSTD);
}

static bool invert_mean_square(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const double count = (double)call->values;
    const double *restrict mean = step->first;
    double *restrict squares = step->second;
    for (size_t i = 0; i < step->tile.channels; i++) squares[i] += count * mean[i] * mean[i];
    step->job->kernels->invert(step->tile.channels, squares, count, call->layer->eps,
                               (double *)call->invstd + step->tile.first_channel);
    return true;
}

static bnorm_status forward(bnorm_online_call *call) {
    static const bnorm_pass pass = {bnorm_moments_step, true, invert_mean_square,
                                    bnorm_output_step};
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    if (kernels) return run_rows(call, kernels->filter_forward, 0);
    const bnorm_status status = bnorm_reserve_work(call, true);
    if (status < 0) return status;
    call->mean = bnorm_load_work(call, ZEROS, NULL, 0);
    for (size_t sample = 0; sample < call->samples; sample++) {
        seek_sample(call, sample);
        bnorm_run_sample(call, sample, &pass);
    }
    return BNORM_OK;
}

/* The sums of dy itself, as if there were no threshold. */
static void sum_all_of_dy(const bnorm_step *step) {
    bnorm_job plain = *step->job;
    plain.threshold = NULL;
    plain.tensors[BNORM_X].data = NULL;
    bnorm_step without = *step;
    without.job = &plain;
    bnorm_gradient_sums_step(&without);
}

static bool add_to_dthreshold(const bnorm_step *step) {
    double *restrict total = work_array(step->call, DTHRESHOLD) + step->tile.first_channel;
    for (size_t i = 0; i < step->tile.channels; i++) total[i] += step->first[i];
    return true;
}

static bool sums_to_terms(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const size_t first = step->tile.first_channel, channels = step->tile.channels;
    const double per_value = -1 / (double)call->values;
    const double *weight = work_array(call, WEIGHT) + first, *invstd = call->invstd + first;
    double *dweight = work_array(call, DWEIGHT) + first, *dbias = work_array(call, DBIAS) + first;
    double *gradient = step->first, *by_xhat = step->second;
    for (size_t i = 0; i < channels; i++) dweight[i] += by_xhat[i];
    for (size_t i = 0; i < channels; i++) dbias[i] += gradient[i];
    for (size_t i = 0; i < channels; i++) gradient[i] = 0;
    for (size_t i = 0; i < channels; i++) by_xhat[i] *= weight[i] * invstd[i] * per_value;
    return true;
}

static bnorm_status backward(bnorm_online_call *call) {
    static const bnorm_pass measure = {bnorm_moments_step, true, invert_mean_square, NULL};
    static const bnorm_pass whole_gradient = {sum_all_of_dy, false, add_to_dthreshold, NULL};
    static const bnorm_pass pass = {bnorm_gradient_sums_step, false, sums_to_terms,
                                    bnorm_gradient_step};
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    if (kernels)
        return run_rows(call, kernels->filter_backward,
                        1 << ROW_DWEIGHT | 1 << ROW_DBIAS | 1 << ROW_DTHRESHOLD);
    const bnorm_status status = bnorm_reserve_work(call, true);
    if (status < 0) return status;
    const size_t channels = call->layer->channels;
    const bool thresholded = call->job.threshold && call->gradients[BNORM_DTHRESHOLD];
    call->mean = bnorm_load_work(call, ZEROS, NULL, 0);
    bnorm_load_work(call, WEIGHT, call->layer->weight, 1);
    const double *dweight = bnorm_load_work(call, DWEIGHT, NULL, 0);
    const double *dbias = bnorm_load_work(call, DBIAS, NULL, 0);
    double *dthreshold = bnorm_load_work(call, DTHRESHOLD, NULL, 0);
    for (size_t sample = 0; sample < call->samples; sample++) {
        seek_sample(call, sample);
        if (call->values == 1) bnorm_run_sample(call, sample, &measure);
        if (thresholded) bnorm_run_sample(call, sample, &whole_gradient);
        bnorm_run_sample(call, sample, &pass);
    }
    /* What did not pass the threshold went to it. */
    for (size_t c = 0; c < channels; c++) dthreshold[c] -= dbias[c];
    bnorm_store_gradients(call, 0, channels, dweight, dbias, thresholded ? dthreshold : NULL);
    return BNORM_OK;
}

const bnorm_method bnorm_filter_response_norm = {
    .sample_rows = 1, .forward = forward, .backward = backward};
