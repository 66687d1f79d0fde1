/* Online Normalization. Each sample is normalized with the statistics from before it. In backward,
 * two running errors steer dx towards being orthogonal to xhat and to 1, as batch norm's is. */
#include "row_driver.h"
#include <string.h>

/* The state's rows, which are also the first work arrays. Forward saves the statistics. */
enum { MEAN, VAR, MEAN_LOW, STATISTICS, ERROR_Y = STATISTICS, ERROR_1, STATE_ROWS };
/* What a sample was normalized with, and the averages of its xhat and xhat^2. */
enum { CENTRE, INVSTD, XHAT, XHAT_SQUARED, RECORD_ROWS };
enum {
    WEIGHT = STATE_ROWS,
    BIAS,
    DWEIGHT,
    DBIAS,
    GRADIENT, /* layer scaling's sums in backward, and its weight and bias in forward */
    BY_XHAT,
    SCALED, /* its weight in backward */
    RECORD
};
_Static_assert(RECORD + RECORD_ROWS <= BNORM_WORK_ARRAYS, "they are work arrays");

static bool accepts(const bnorm_online_layer *layer) {
    return is_fraction(layer->online.forward_decay) && is_fraction(layer->online.backward_decay) &&
           (unsigned)layer->online.guard <= BNORM_GUARD_NONE && layer->online.limit > 0 &&
           layer->online.scaling_eps > 0 && layer->online.scaling_eps <= DBL_MAX;
}

static bool is_scaled(const bnorm_online_call *call) {
    return call->layer->online.guard == BNORM_GUARD_LAYER_SCALING;
}

static double forward_take(const bnorm_online_call *call) {
    return call->training ? 1 - call->layer->online.forward_decay : 0;
}

static double backward_leak(const bnorm_online_call *call) {
    return call->training ? 1 - call->layer->online.backward_decay : 0;
}

static void set_clamp(bnorm_online_call *call) {
    if (call->layer->online.guard != BNORM_GUARD_CLAMP) return;
    call->affine.activation = BNORM_CLAMP;
    call->affine.clamp_max = call->layer->online.limit;
    call->affine.clamp_min = -call->layer->online.limit;
}

/* In eval, there is no state for a sample to be kept from. */
static bnorm_status notice(const bnorm_online_call *call, bnorm_status status) {
    return status == BNORM_NONFINITE && !call->training ? BNORM_OK : status;
}

/* ---- Samples with one value in each channel -------------------------------------------------- */

static bnorm_status run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, bool backward) {
    enum {
        PARAMS = 1 << ROW_WEIGHT | 1 << ROW_BIAS,
        MOMENTS = 1 << ROW_MEAN | 1 << ROW_VAR | 1 << ROW_MEAN_LOW,
        ERRORS = 1 << ROW_ERROR_Y | 1 << ROW_ERROR_1
    };
    const bnorm_online_layer *layer = call->layer;
    const bool clamped = layer->online.guard == BNORM_GUARD_CLAMP;
    bnorm_rows rows = {
        .arrays = {[ROW_WEIGHT] = (void *)layer->weight, [ROW_BIAS] = (void *)layer->bias},
        .take = forward_take(call),
        .leak = backward_leak(call),
        .limit = clamped && fits_param(layer, layer->online.limit) ? layer->online.limit : INFINITY,
        .scaling_eps = is_scaled(call) ? layer->online.scaling_eps : 0};
    for (size_t row = 0; row < (call->training ? STATE_ROWS : STATISTICS); row++)
        rows.arrays[ROW_MEAN + row] =
            param_row(layer, backward && row < STATISTICS ? call->saved : layer->state, row);
    const unsigned written = backward ? MOMENTS | ERRORS : MOMENTS;
    const unsigned updated = !call->training ? 0 : backward ? ERRORS : MOMENTS;
    const bnorm_row_uses uses = {.read = PARAMS,
                                 .updated = updated,
                                 .copied = written & ~updated,
                                 .summed = backward ? 1 << ROW_DWEIGHT | 1 << ROW_DBIAS : 0};
    const size_t snapshot = backward ? 0 : STATISTICS * row_bytes(layer);
    return notice(call, bnorm_run_rows(call, kernel, &rows, &uses, snapshot));
}

/* ---- Any sample ------------------------------------------------------------------------------ */

/* The call, with what its steps need to know of the current sample. */
typedef struct sample_call {
    bnorm_online_call call;
    double *record;     /* RECORD_ROWS arrays, `channels` apart */
    double scale, pull; /* of layer scaling: y = scale*z; the gradient at z is scale*dy + pull*z */
} sample_call;

static double *record_row(const sample_call *at, size_t row) {
    return at->record + row * at->call.layer->channels;
}

/* A sample of single values saves no record, and backward observes it again. */
static void seek_sample(sample_call *at, size_t sample) {
    bnorm_online_call *call = &at->call;
    at->record = call->saved && call->values > 1
                     ? saved_row(call, STATISTICS + sample * RECORD_ROWS)
                     : work_array(call, RECORD);
    call->mean = record_row(at, CENTRE);
    call->invstd = record_row(at, INVSTD);
}

static bnorm_status start_samples(sample_call *at, bnorm_online_call *call, void *statistics) {
    const bnorm_status status = bnorm_reserve_work(call, true);
    if (status < 0) return status;
    const bnorm_online_layer *layer = call->layer;
    *at = (sample_call){.call = *call};
    at->call.job.layer = &at->call.affine;
    for (size_t row = 0; row < STATISTICS; row++)
        bnorm_load_work(call, row, param_row(layer, statistics, row), 0);
    bnorm_load_work(call, WEIGHT, layer->weight, 1);
    bnorm_load_work(call, BIAS, layer->bias, 0);
    return BNORM_OK;
}

static void store_state(const bnorm_online_call *call, size_t first, size_t end) {
    const bnorm_online_layer *layer = call->layer;
    for (size_t row = first; call->training && row < end; row++)
        call->job.kernels->store_params(param_row(layer, layer->state, row), 0, layer->channels,
                                        work_array(call, row));
}

/* The state is rounded after every sample, so that it makes no difference where a call ends. */
static inline double as_stored(double value, bool narrow) { return narrow ? (float)value : value; }

NEVER_INLINE void describe(size_t channels, double per_value, const double *restrict high,
                           const double *restrict low, const double *restrict invstd,
                           double *restrict gap, double *restrict spread, double *restrict centre,
                           double *restrict xhat, double *restrict xhat_squared) {
    for (size_t c = 0; c < channels; c++) {
        centre[c] = high[c] + low[c];
        gap[c] -= centre[c];
        spread[c] *= per_value;
        xhat[c] = gap[c] * invstd[c];
        xhat_squared[c] = xhat[c] * xhat[c] + spread[c] * invstd[c] * invstd[c];
    }
}

NEVER_INLINE bool advance(const bnorm_online_layer *layer, size_t channels,
                          const double *restrict gap, const double *restrict spread,
                          double *restrict high, double *restrict low, double *restrict var) {
    const double keep = layer->online.forward_decay, take = 1 - keep;
    const double largest = largest_param(layer);
    const bool narrow = layer->param_dtype == BNORM_F32;
    double passed_over = 0;
    for (size_t c = 0; c < channels; c++) {
        const double square = gap[c] * gap[c], mean = high[c] + (low[c] + take * gap[c]);
        const double new_high = as_stored(mean, narrow);
        const double new_low = as_stored(mean - new_high, narrow);
        const double new_var =
            as_stored(keep * var[c] + take * (spread[c] + keep * square), narrow);
        const bool moves = spread[c] + square <= largest;
        high[c] = moves ? new_high : high[c];
        low[c] = moves ? new_low : low[c];
        var[c] = moves ? new_var : var[c];
        passed_over += moves ? 0 : 1;
    }
    return passed_over == 0;
}

/* From a sample's moments, fills its record and moves the statistics. */
static bool observe(const bnorm_step *step) {
    const sample_call *at = step->call;
    const bnorm_online_call *call = &at->call;
    const size_t first = step->tile.first_channel, channels = step->tile.channels;
    double *high = work_array(call, MEAN) + first, *low = work_array(call, MEAN_LOW) + first;
    double *var = work_array(call, VAR) + first, *invstd = record_row(at, INVSTD) + first;
    step->job->kernels->invert(channels, var, 1, call->layer->eps, invstd);
    describe(channels, 1 / (double)call->values, high, low, invstd, step->first, step->second,
             record_row(at, CENTRE) + first, record_row(at, XHAT) + first,
             record_row(at, XHAT_SQUARED) + first);
    return !call->training ||
           advance(call->layer, channels, step->first, step->second, high, low, var);
}

static const bnorm_pass observe_pass = {bnorm_moments_step, true, observe, NULL};

/* The mean square of z follows from the record, so layer scaling needs no pass of its own. */
static void find_scale(sample_call *at) {
    const bnorm_online_layer *layer = at->call.layer;
    const double *weight = work_array(&at->call, WEIGHT), *bias = work_array(&at->call, BIAS);
    const double *xhat = record_row(at, XHAT), *xhat_squared = record_row(at, XHAT_SQUARED);
    double squares = 0;
    for (size_t c = 0; c < layer->channels; c++)
        squares +=
            weight[c] * (weight[c] * xhat_squared[c] + 2 * bias[c] * xhat[c]) + bias[c] * bias[c];
    at->scale =
        1 / sqrt(clip(squares, 0, INFINITY) / (double)layer->channels + layer->online.scaling_eps);
}

/* Gives the kernels a work array times the sample's scale, in the parameter type. */
static const void *scaled_params(const sample_call *at, size_t which, size_t into) {
    const bnorm_online_layer *layer = at->call.layer;
    const double *values = work_array(&at->call, which);
    void *scaled = work_array(&at->call, into);
    for (size_t c = 0; c < layer->channels; c++) set_param(layer, scaled, c, at->scale * values[c]);
    return scaled;
}

static bnorm_status forward_samples(bnorm_online_call *call) {
    static const bnorm_pass whole = {bnorm_moments_step, true, observe, bnorm_output_step};
    static const bnorm_pass output = {.apply = bnorm_output_step};
    sample_call at;
    const bnorm_status status = start_samples(&at, call, call->layer->state);
    if (status < 0) return status;
    if (call->saved) memcpy(call->saved, call->layer->state, STATISTICS * row_bytes(call->layer));
    bool finite = true;
    for (size_t sample = 0; sample < call->samples; sample++) {
        seek_sample(&at, sample);
        finite &= bnorm_run_sample(&at.call, sample, is_scaled(call) ? &observe_pass : &whole);
        if (!is_scaled(call)) continue;
        find_scale(&at);
        at.call.affine.weight = scaled_params(&at, WEIGHT, GRADIENT);
        at.call.affine.bias = scaled_params(&at, BIAS, BY_XHAT);
        bnorm_run_sample(&at.call, sample, &output);
    }
    store_state(call, MEAN, STATISTICS);
    return finite_status(finite);
}

/* Turns the sums of the gradient at z into the offset and the slope of dx, and moves the errors. */
NEVER_INLINE bool steer(const bnorm_online_call *call, size_t channels,
                        const double *restrict weight, const double *restrict invstd,
                        const double *restrict xhat, const double *restrict xhat_squared,
                        double *restrict gradient, double *restrict by_xhat,
                        double *restrict error_y, double *restrict error_1) {
    const double leak = backward_leak(call), per_value = 1 / (double)call->values;
    const double largest = largest_param(call->layer);
    const bool narrow = call->layer->param_dtype == BNORM_F32;
    double passed_over = 0;
    for (size_t c = 0; c < channels; c++) {
        const double slope = -leak * error_y[c] * invstd[c], offset = -leak * error_1[c];
        const double retained = 1 - leak * xhat_squared[c], averaged = weight[c] * per_value;
        const double floored = retained < BNORM_LEAST_RETAINED ? BNORM_LEAST_RETAINED : retained;
        const double new_y = floored * error_y[c] + averaged * by_xhat[c];
        const double new_1 =
            error_1[c] + offset + averaged * gradient[c] * invstd[c] + slope * xhat[c];
        /* The second test is the one by which forward passed over a sample. */
        const bool moves = (fabs(new_y) + fabs(new_1) <= largest) &
                           (xhat_squared[c] < largest * invstd[c] * invstd[c]);
        const double stored_y = as_stored(new_y, narrow), stored_1 = as_stored(new_1, narrow);
        error_y[c] = moves ? stored_y : error_y[c];
        error_1[c] = moves ? stored_1 : error_1[c];
        passed_over += moves ? 0 : 1;
        gradient[c] = offset;
        by_xhat[c] = slope;
    }
    return passed_over == 0;
}

static bool control(const bnorm_step *step) {
    const sample_call *at = step->call;
    const bnorm_online_call *call = &at->call;
    const size_t first = step->tile.first_channel, channels = step->tile.channels;
    double *dweight = work_array(call, DWEIGHT) + first, *dbias = work_array(call, DBIAS) + first;
    for (size_t i = 0; i < channels; i++) dweight[i] += step->second[i];
    for (size_t i = 0; i < channels; i++) dbias[i] += step->first[i];
    return steer(call, channels, work_array(call, WEIGHT) + first, call->invstd + first,
                 record_row(at, XHAT) + first, record_row(at, XHAT_SQUARED) + first, step->first,
                 step->second, work_array(call, ERROR_Y) + first,
                 work_array(call, ERROR_1) + first);
}

static bool keep_sums(const bnorm_step *step) {
    const size_t first = step->tile.first_channel, bytes = step->tile.channels * sizeof(double);
    memcpy(work_array(step->call, GRADIENT) + first, step->first, bytes);
    memcpy(work_array(step->call, BY_XHAT) + first, step->second, bytes);
    return true;
}

static void find_pull(sample_call *at) {
    const bnorm_online_call *call = &at->call;
    const size_t channels = call->layer->channels;
    const double *weight = work_array(call, WEIGHT), *bias = work_array(call, BIAS);
    const double *gradient = work_array(call, GRADIENT), *by_xhat = work_array(call, BY_XHAT);
    double by_z = 0;
    for (size_t c = 0; c < channels; c++) by_z += weight[c] * by_xhat[c] + bias[c] * gradient[c];
    at->pull = -by_z * at->scale / (double)(channels * call->values) * at->scale * at->scale;
}

/* pull*z is linear in xhat, so it goes into the sums before `control` and into the terms after. */
static bool control_scaled(const bnorm_step *step) {
    const sample_call *at = step->call;
    const bnorm_online_call *call = &at->call;
    const size_t first = step->tile.first_channel, channels = step->tile.channels;
    const double *weight = work_array(call, WEIGHT), *bias = work_array(call, BIAS);
    const double *gradient = work_array(call, GRADIENT), *by_xhat = work_array(call, BY_XHAT);
    const double *xhat = record_row(at, XHAT), *xhat_squared = record_row(at, XHAT_SQUARED);
    const double scale = at->scale, pull = at->pull, total_pull = pull * (double)call->values;
    for (size_t i = 0, c = first; i < channels; i++, c++) {
        step->first[i] = scale * gradient[c] + total_pull * (weight[c] * xhat[c] + bias[c]);
        step->second[i] =
            scale * by_xhat[c] + total_pull * (weight[c] * xhat_squared[c] + bias[c] * xhat[c]);
    }
    const bool finite = control(step);
    for (size_t i = 0, c = first; i < channels; i++, c++) {
        const double factor = pull * weight[c] * call->invstd[c];
        step->first[i] += factor * bias[c];
        step->second[i] += factor * weight[c];
    }
    return finite;
}

static bool backward_sample(sample_call *at, size_t sample) {
    static const bnorm_pass whole = {bnorm_gradient_sums_step, false, control, bnorm_gradient_step};
    static const bnorm_pass sums = {bnorm_gradient_sums_step, false, keep_sums, NULL};
    static const bnorm_pass scaled = {.finish = control_scaled, .apply = bnorm_gradient_step};
    bnorm_online_call *call = &at->call;
    seek_sample(at, sample);
    if (call->values == 1) bnorm_run_sample(call, sample, &observe_pass);
    if (!is_scaled(call)) return bnorm_run_sample(call, sample, &whole);
    find_scale(at);
    call->affine.weight = scaled_params(at, WEIGHT, SCALED);
    bnorm_run_sample(call, sample, &sums);
    find_pull(at);
    return bnorm_run_sample(call, sample, &scaled);
}

static bnorm_status backward_samples(bnorm_online_call *call) {
    const bnorm_online_layer *layer = call->layer;
    sample_call at;
    const bnorm_status status = start_samples(&at, call, call->saved);
    if (status < 0) return status;
    for (size_t row = ERROR_Y; row < STATE_ROWS; row++)
        bnorm_load_work(call, row, call->training ? param_row(layer, layer->state, row) : NULL, 0);
    const double *dweight = bnorm_load_work(call, DWEIGHT, NULL, 0);
    const double *dbias = bnorm_load_work(call, DBIAS, NULL, 0);
    bool finite = true;
    for (size_t sample = 0; sample < call->samples; sample++)
        finite &= backward_sample(&at, sample);
    store_state(call, ERROR_Y, STATE_ROWS);
    bnorm_store_gradients(call, 0, layer->channels, dweight, dbias, NULL);
    return notice(call, finite_status(finite));
}

/* ---- The calls ------------------------------------------------------------------------------- */

/* Without layer scaling, eval treats all samples alike. */
static bool is_frozen(const bnorm_online_call *call) { return !call->training && !is_scaled(call); }

static bool frozen_statistics(const bnorm_step *step) {
    const bnorm_online_layer *layer = ((const bnorm_online_call *)step->call)->layer;
    const size_t first = step->tile.first_channel, channels = step->tile.channels;
    const bnorm_kernels *kernels = step->job->kernels;
    kernels->load_params(param_row(layer, layer->state, MEAN), first, channels, step->first);
    kernels->load_params(param_row(layer, layer->state, MEAN_LOW), first, channels, step->second);
    for (size_t i = 0; i < channels; i++) step->first[i] += step->second[i];
    kernels->load_params(param_row(layer, layer->state, VAR), first, channels, step->second);
    kernels->invert(channels, step->second, 1, layer->eps, step->second);
    bnorm_save_step(step);
    return true;
}

static bnorm_status forward(bnorm_online_call *call) {
    static const bnorm_pass frozen = {.finish = frozen_statistics, .apply = bnorm_normalize_step};
    set_clamp(call);
    if (is_frozen(call)) return bnorm_run_batch(call, &frozen);
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    return kernels ? run_rows(call, kernels->online_forward, false) : forward_samples(call);
}

static bnorm_status backward(bnorm_online_call *call) {
    set_clamp(call);
    if (is_frozen(call)) {
        bnorm_use_saved(call);
        return bnorm_frozen_backward(call);
    }
    const bnorm_row_kernels *kernels = bnorm_row_kernels_for(call);
    return kernels ? run_rows(call, kernels->online_backward, true) : backward_samples(call);
}

const bnorm_method bnorm_online_norm = {.param_rows = STATE_ROWS,
                                        .saved_rows = STATISTICS,
                                        .sample_rows = RECORD_ROWS,
                                        .accepts = accepts,
                                        .forward = forward,
                                        .backward = backward};
