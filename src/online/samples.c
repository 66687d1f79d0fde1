#include "samples.h"
#include <string.h>

/* Shorter runs leave most of a vector empty, and the four kernels can fold them into longer ones.
 */
enum { SHORTEST_SWEEP = 8 };

static void *factor(const bnorm_samples *at, size_t which) {
    const bnorm_online_layer *layer = at->call.layer;
    return (char *)at->sweep.factors +
           which * bnorm_pitch(layer->channels) * bnorm_dtype_size(layer->param_dtype);
}

NEVER_INLINE void set_factor(const bnorm_samples *at, size_t which, const double *values) {
    at->batch->kernels->store_params(factor(at, which), 0, at->call.layer->channels, values);
}

void bnorm_add_scaled(const bnorm_samples *at, double *restrict total, double factor,
                      const double *restrict values) {
    const size_t channels = at->call.layer->channels;
    for (size_t c = 0; c < channels; c++) total[c] += factor * values[c];
}

void bnorm_scale_params(bnorm_samples *at, double scale) {
    for (size_t i = 0; i < 2; i++) {
        double *scaled = bnorm_load_work(&at->call, SAMPLE_SPARE, NULL, 0);
        bnorm_add_scaled(at, scaled, scale, sample_array(at, SAMPLE_WEIGHT + i));
        set_factor(at, SWEEP_WEIGHT + i, scaled);
    }
}

bnorm_status bnorm_start_samples(bnorm_samples *at, bnorm_online_call *call, bool may_sweep) {
    const bnorm_status status = bnorm_reserve_work(call, true);
    if (status < 0) return status;
    const bnorm_online_layer *layer = call->layer;
    const bnorm_shape *shape = &call->job.shape;
    const size_t rows = shape->outer / call->samples;
    const size_t run = shape->inner == 1 ? shape->channels : rows == 1 ? shape->inner : 0;
    const bool clamped = call->affine.activation == BNORM_CLAMP;
    *at = (bnorm_samples){.call = *call,
                          .batch = &call->job,
                          .sweeps =
                              may_sweep && run >= SHORTEST_SWEEP ? bnorm_own_kernels(call) : NULL,
                          .sweep = {.factors = work_array(call, SAMPLE_FACTORS),
                                    .ceiling = clamped ? call->affine.clamp_max : INFINITY,
                                    .tie = clamped ? 0 : 0.5}};
    if (at->sweeps && !at->sweeps->sweep_forward) at->sweeps = NULL;
    at->call.job.layer = &at->call.affine;
    at->call.job.shape.outer = rows;
    at->call.affine.weight = factor(at, SWEEP_WEIGHT);
    at->call.affine.bias = factor(at, SWEEP_BIAS);

    memset(call->work, 0, SAMPLE_ARRAYS * bnorm_pitch(layer->channels) * sizeof(double));
    set_factor(at, SWEEP_WEIGHT, bnorm_load_work(call, SAMPLE_WEIGHT, layer->weight, 1));
    set_factor(at, SWEEP_BIAS, bnorm_load_work(call, SAMPLE_BIAS, layer->bias, 0));
    set_factor(at, SWEEP_FLOOR,
               bnorm_load_work(call, SAMPLE_SPARE, call->job.threshold, -at->sweep.ceiling));
    return BNORM_OK;
}

void bnorm_seek_sample(bnorm_samples *at, size_t sample) {
    bnorm_job *job = &at->call.job;
    const size_t rows = job->shape.outer, size = bnorm_dtype_size(job->shape.dtype);
    for (int role = 0; role < BNORM_ROLES; role++) {
        const bnorm_view *whole = &at->batch->tensors[role];
        if (!whole->data) continue;
        job->tensors[role].data = (char *)whole->data + sample * rows * whole->outer * size;
        /* As it is when the sample comes alone, so that its bits are the same. */
        if (rows == 1) job->tensors[role].outer = job->shape.channels * whole->channel;
    }
}

void bnorm_use_statistics(bnorm_samples *at, const double *mean, const double *invstd) {
    at->call.mean = mean;
    at->call.invstd = invstd;
    if (!at->sweeps) return;
    set_factor(at, SWEEP_INVSTD, invstd);
    set_factor(at, SWEEP_MEAN, mean);
    double *low = bnorm_load_work(&at->call, SAMPLE_SPARE, factor(at, SWEEP_MEAN), 0);
    const size_t channels = at->call.layer->channels;
    for (size_t c = 0; c < channels; c++) low[c] = mean[c] - low[c];
    set_factor(at, SWEEP_MEAN_LOW, low);
}

static bool keep_sums(const bnorm_step *step) {
    const size_t first = step->tile.first_channel, bytes = step->tile.channels * sizeof(double);
    memcpy(work_array(step->call, SAMPLE_FIRST) + first, step->first, bytes);
    memcpy(work_array(step->call, SAMPLE_SECOND) + first, step->second, bytes);
    return true;
}

static void run_sums(const bnorm_samples *at, void (*sum)(const bnorm_step *)) {
    bnorm_run_batch(&at->call, &(bnorm_pass){sum, sum == bnorm_moments_step, keep_sums, NULL});
}

/* ---- Forward --------------------------------------------------------------------------------- */

static void sum_through_moments(const bnorm_samples *at) {
    run_sums(at, bnorm_moments_step);
    const double count = (double)at->call.values, *mean = at->call.mean, *invstd = at->call.invstd;
    double *restrict first = sample_array(at, SAMPLE_FIRST);
    double *restrict second = sample_array(at, SAMPLE_SECOND);
    const size_t channels = at->call.layer->channels;
    for (size_t c = 0; c < channels; c++) {
        const double xhat = (first[c] - mean[c]) * invstd[c];
        first[c] = count * xhat;
        second[c] = second[c] * invstd[c] * invstd[c] + count * xhat * xhat;
    }
}

static void forward_sweep(const bnorm_step *step) {
    const bnorm_samples *at = step->call;
    at->sweeps->sweep_forward(step->job, &step->tile, &at->sweep, step->first, step->second,
                              step->scratch);
}

void bnorm_sample_forward(bnorm_samples *at, unsigned what) {
    if (at->sweeps && what == (SAMPLE_SUMS | SAMPLE_WRITE)) {
        run_sums(at, forward_sweep);
        return;
    }
    if (what & SAMPLE_SUMS) sum_through_moments(at);
    if (what & SAMPLE_WRITE) bnorm_run_batch(&at->call, &(bnorm_pass){.apply = bnorm_output_step});
}

/* ---- Backward -------------------------------------------------------------------------------- */

static void backward_sweep(const bnorm_step *step) {
    const bnorm_samples *at = step->call;
    at->sweeps->sweep_backward(step->job, &step->tile, &at->sweep, step->first, step->second,
                               step->scratch);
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

static bool subtract_from_first(const bnorm_step *step) {
    double *first = work_array(step->call, SAMPLE_FIRST) + step->tile.first_channel;
    for (size_t i = 0; i < step->tile.channels; i++) first[i] -= step->first[i];
    return true;
}

static void write_gradient(const bnorm_step *step) {
    bnorm_step with_terms = *step;
    with_terms.first = work_array(step->call, SAMPLE_OFFSET) + step->tile.first_channel;
    with_terms.second = work_array(step->call, SAMPLE_SLOPE) + step->tile.first_channel;
    bnorm_gradient_step(&with_terms);
}

void bnorm_sample_backward(bnorm_samples *at, unsigned what) {
    if (!at->batch->tensors[BNORM_OUTPUT].data) what &= ~(unsigned)SAMPLE_WRITE;
    if (at->sweeps && what) {
        if (what & SAMPLE_WRITE) set_factor(at, SWEEP_SLOPE, sample_array(at, SAMPLE_SLOPE));
        if (what & SAMPLE_WRITE) set_factor(at, SWEEP_OFFSET, sample_array(at, SAMPLE_OFFSET));
        at->sweep.writes = what & SAMPLE_WRITE;
        at->sweep.sums_rest = what & SAMPLE_REST;
        run_sums(at, backward_sweep);
        return;
    }
    if (what & SAMPLE_SUMS) run_sums(at, bnorm_gradient_sums_step);
    if (what & SAMPLE_REST)
        bnorm_run_batch(&at->call, &(bnorm_pass){sum_all_of_dy, false, subtract_from_first, NULL});
    if (what & SAMPLE_WRITE) bnorm_run_batch(&at->call, &(bnorm_pass){.apply = write_gradient});
}

void bnorm_add_sample_gradients(const bnorm_samples *at) {
    bnorm_add_scaled(at, sample_array(at, SAMPLE_DBIAS), 1, sample_array(at, SAMPLE_FIRST));
    bnorm_add_scaled(at, sample_array(at, SAMPLE_DWEIGHT), 1, sample_array(at, SAMPLE_SECOND));
}
