/* The scratch and the steps that the methods share. */
#include "method.h"
#include <stdlib.h>
#include <string.h>

void bnorm_fill_params(const bnorm_online_layer *layer, void *params, double value) {
    const size_t bytes = row_bytes(layer);
    if (bytes) set_param(layer, params, 0, value);
    for (size_t done = bnorm_dtype_size(layer->param_dtype); done < bytes; done *= 2)
        memcpy((char *)params + done, params, min_size(done, bytes - done));
}

size_t bnorm_work_bytes(size_t channels) {
    const size_t bytes =
        bnorm_saturating_product(bnorm_pitch(channels), BNORM_WORK_ARRAYS * sizeof(double));
    return bytes == SIZE_MAX ? bytes : bytes + BNORM_LINE_BYTES;
}

bnorm_status bnorm_reserve_work(bnorm_online_call *call, bool for_passes) {
    bnorm_context *context = &call->context;
    if (call->work) return BNORM_OK;
    const size_t bytes = bnorm_work_bytes(call->layer->channels);
    if (!context->workspace) {
        context->workspace_size =
            for_passes ? bnorm_online_workspace_size(&call->job.shape, context->threads) : bytes;
        if (context->workspace_size) call->allocated = malloc(context->workspace_size);
        if (!call->allocated) return BNORM_ERROR_MEMORY;
        context->workspace = call->allocated;
    }
    char *start = context->workspace;
    call->work = start + (0 - (uintptr_t)start) % BNORM_LINE_BYTES;
    context->workspace = start + bytes;
    context->workspace_size -= bytes;
    return BNORM_OK;
}

double *bnorm_load_work(const bnorm_online_call *call, size_t which, const void *params,
                        double otherwise) {
    const size_t channels = call->layer->channels;
    double *values = work_array(call, which);
    if (params)
        call->job.kernels->load_params(params, 0, channels, values);
    else
        for (size_t c = 0; c < channels; c++) values[c] = otherwise;
    return values;
}

bnorm_status bnorm_run_batch(const bnorm_online_call *call, const bnorm_pass *pass) {
    bnorm_job job = call->job; /* a run may restate it */
    bnorm_pass steps = *pass;
    if (!job.tensors[BNORM_OUTPUT].data) steps.apply = NULL;
    return bnorm_run(&job, &steps, call, &call->context);
}

const bnorm_row_kernels *bnorm_own_kernels(const bnorm_online_call *call) {
    /* Beside such an eps, no variance in the parameter type leaves the range of that type. */
    if (call->layer->eps < 0x1p-100 || call->layer->eps > 0x1p60) return NULL;
    const bnorm_view *views = call->job.tensors;
    for (int role = 0; call->job.shape.inner == 1 && role < BNORM_ROLES; role++)
        if (views[role].data && views[role].channel != 1) return NULL;
    return call->job.kernels->rows;
}

static bnorm_terms terms_about(const bnorm_step *step, const double *mean) {
    const bnorm_online_call *call = step->call;
    const size_t first = step->tile.first_channel;
    if (!mean) return (bnorm_terms){.mean = NULL};
    return (bnorm_terms){.mean = mean + first, .invstd = call->invstd + first};
}

void bnorm_output_step(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const bnorm_terms terms = terms_about(step, call->mean);
    step->job->kernels->apply(step->job, &step->tile, &terms, step->scratch);
}

void bnorm_gradient_sums_step(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const bnorm_terms terms = terms_about(step, call->mean);
    step->job->kernels->gradient_sums(step->job, &step->tile, &terms, step->first, step->second,
                                      step->scratch);
}

void bnorm_gradient_step(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    bnorm_terms terms = terms_about(step, call->centre ? call->centre : call->mean);
    terms.offset = step->first;
    terms.slope = step->second;
    step->job->kernels->gradient_apply(step->job, &step->tile, &terms, step->scratch);
}

void bnorm_save_step(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const size_t first = step->tile.first_channel, bytes = step->tile.channels * sizeof(double);
    if (!call->saved) return;
    memcpy(saved_row(call, 0) + first, step->first, bytes);
    memcpy(saved_row(call, 1) + first, step->second, bytes);
}

void bnorm_use_saved(bnorm_online_call *call) {
    call->mean = saved_row(call, 0);
    call->invstd = saved_row(call, 1);
}

void bnorm_store_gradients(const bnorm_online_call *call, size_t first, size_t channels,
                           const double *dweight, const double *dbias, const double *dthreshold) {
    const double *totals[BNORM_PARAM_GRADIENTS] = {dweight, dbias, dthreshold};
    for (int i = 0; i < BNORM_PARAM_GRADIENTS; i++)
        if (call->gradients[i] && totals[i])
            call->job.kernels->store_params(call->gradients[i], first, channels, totals[i]);
}

static bool store_sums(const bnorm_step *step) {
    bnorm_store_gradients(step->call, step->tile.first_channel, step->tile.channels, step->second,
                          step->first, NULL);
    return true;
}

static void frozen_gradient_step(const bnorm_step *step) {
    const bnorm_online_call *call = step->call;
    const bnorm_terms terms = terms_about(step, call->mean);
    step->job->kernels->gradient_apply(step->job, &step->tile, &terms, step->scratch);
}

bnorm_status bnorm_frozen_backward(const bnorm_online_call *call) {
    const bool sums = call->gradients[BNORM_DWEIGHT] || call->gradients[BNORM_DBIAS];
    const bnorm_pass pass = {.sum = sums ? bnorm_gradient_sums_step : NULL,
                             .finish = sums ? store_sums : NULL,
                             .apply = frozen_gradient_step};
    return bnorm_run_batch(call, &pass);
}
