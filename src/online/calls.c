/* The entry points of bnorm_online.h: everything is checked here, and then a method runs. */
#include "method.h"
#include <stdlib.h>
#include <string.h>

static const bnorm_method *const methods[] = {
    [BNORM_ONLINE_NORM] = &bnorm_online_norm,
    [BNORM_DELAYED_BATCH_NORM] = &bnorm_delayed_batch_norm,
    [BNORM_BATCH_RENORM] = &bnorm_batch_renorm,
    [BNORM_STREAMING_NORM] = &bnorm_streaming_norm,
    [BNORM_FILTER_RESPONSE_NORM] = &bnorm_filter_response_norm};

bnorm_online_layer bnorm_online_default(bnorm_online_method method, size_t channels) {
    return (bnorm_online_layer){
        .method = method,
        .channels = channels,
        .eps = method == BNORM_BATCH_RENORM           ? 1e-3
               : method == BNORM_FILTER_RESPONSE_NORM ? 1e-6
                                                      : 1e-5,
        .online = {.forward_decay = 0.999, .backward_decay = 0.99, .limit = 5, .scaling_eps = 1e-5},
        .delayed = {.decay = 0.9},
        .renorm = {.momentum = 0.01, .rmax = 1},
        .streaming = {.statistics = {0.5, 0.5, 0, 0.7}, .gradients = {0.6, 0, 0.4, 0.7}}};
}

/* ---- The layer ------------------------------------------------------------------------------- */

/* What the sizes depend on. With these channels, no size of a few rows overflows. */
static bnorm_status check_kind(const bnorm_online_layer *layer) {
    if (!layer) return BNORM_ERROR_NULL;
    if ((unsigned)layer->method > BNORM_FILTER_RESPONSE_NORM) return BNORM_ERROR_METHOD;
    if ((unsigned)layer->param_dtype > BNORM_F64) return BNORM_ERROR_PARAM_DTYPE;
    if (layer->channels > PTRDIFF_MAX / (2 * sizeof(double) * BNORM_WORK_ARRAYS))
        return BNORM_ERROR_SIZE;
    return BNORM_OK;
}

static size_t state_bytes(const bnorm_online_layer *layer) {
    const bnorm_method *method = methods[layer->method];
    return method->param_rows * row_bytes(layer) +
           method->double_rows * layer->channels * sizeof(double);
}

NEVER_INLINE bnorm_status check_layer(const bnorm_online_layer *layer) {
    const bnorm_status status = check_kind(layer);
    if (status < 0) return status;
    const bnorm_method *method = methods[layer->method];
    if (!layer->state && state_bytes(layer)) return BNORM_ERROR_NULL;
    if (!(layer->eps > 0 && layer->eps <= DBL_MAX)) return BNORM_ERROR_EPS;
    return !method->accepts || method->accepts(layer) ? BNORM_OK : BNORM_ERROR_SETTING;
}

NEVER_INLINE void add_block(bnorm_buffers *buffers, const void *block, size_t bytes, bool written) {
    bnorm_add_span(buffers, written ? &buffers->writes : &buffers->reads, block, bytes,
                   _Alignof(double), NULL, BNORM_APART);
}

size_t bnorm_online_state_size(const bnorm_online_layer *layer) {
    return check_kind(layer) < 0 ? 0 : state_bytes(layer);
}

/* For the calls that take no tensor. */
NEVER_INLINE bnorm_status check_state(const bnorm_online_layer *layer, void *dweight, void *dbias) {
    const bnorm_status status = check_layer(layer);
    if (status < 0) return status;
    const size_t size = bnorm_dtype_size(layer->param_dtype);
    bnorm_buffers buffers;
    bnorm_start_buffers(&buffers);
    bnorm_reads(&buffers, layer->weight, layer->channels, size);
    bnorm_reads(&buffers, layer->bias, layer->channels, size);
    add_block(&buffers, layer->state, state_bytes(layer), true);
    bnorm_writes(&buffers, dweight, layer->channels, size);
    bnorm_writes(&buffers, dbias, layer->channels, size);
    return bnorm_check_buffers(&buffers, NULL);
}

bnorm_status bnorm_online_reset(bnorm_online_layer *layer) {
    const bnorm_status status = check_state(layer, NULL, NULL);
    if (status < 0 || !state_bytes(layer)) return status;
    memset(layer->state, 0, state_bytes(layer));
    if (methods[layer->method]->param_rows)
        bnorm_fill_params(layer, param_row(layer, layer->state, 1), 1);
    return BNORM_OK;
}

bnorm_status bnorm_online_end_batch(bnorm_online_layer *layer, void *dweight, void *dbias) {
    const bnorm_status status = check_state(layer, dweight, dbias);
    if (status < 0 || !methods[layer->method]->end_batch || !layer->channels) return status;
    return finite_status(methods[layer->method]->end_batch(layer, dweight, dbias));
}

/* ---- Sizes ----------------------------------------------------------------------------------- */

/* What starts `saved`, so that backward reads only what a forward like it wrote. It fills a cache
 * line, which keeps the rows after it as aligned as the buffer is. */
typedef struct saved_header {
    uint64_t signature, method, guard, dtype, channels, samples, values, training;
} saved_header;

static saved_header header_of(const bnorm_online_call *call) {
    const bnorm_online_layer *layer = call->layer;
    return (saved_header){.signature = 0x626e6f726d2d6f6eU,
                          .method = layer->method,
                          .guard = layer->method == BNORM_ONLINE_NORM ? layer->online.guard : 0,
                          .dtype = layer->param_dtype,
                          .channels = layer->channels,
                          .samples = call->samples,
                          .values = call->values,
                          .training = call->training};
}

/* Gives the samples and a sample's values in a channel. False if they do not divide the shape. */
static bool count_samples(const bnorm_shape *shape, size_t *samples, size_t *values) {
    if (!*samples) *samples = shape->outer;
    const size_t rows = *samples == shape->outer ? 1 : shape->outer / *samples;
    *values = rows * shape->inner;
    return rows * *samples == shape->outer;
}

/* SIZE_MAX if that overflows. */
NEVER_INLINE size_t saved_bytes(const bnorm_online_layer *layer, size_t samples, size_t values) {
    const bnorm_method *method = methods[layer->method];
    const size_t row = layer->channels * sizeof(double);
    const size_t records =
        bnorm_saturating_product(values > 1 ? samples : 0, method->sample_rows * row);
    return records == SIZE_MAX ? records
                               : sizeof(saved_header) + method->saved_rows * row + records;
}

size_t bnorm_online_saved_size(const bnorm_online_layer *layer, const bnorm_shape *shape,
                               size_t samples) {
    size_t values;
    if (check_kind(layer) < 0 || !shape || bnorm_check_shape(shape) < 0 ||
        shape->channels != layer->channels || !count_samples(shape, &samples, &values))
        return 0;
    const size_t bytes = saved_bytes(layer, samples, values);
    return bytes == SIZE_MAX ? 0 : bytes;
}

size_t bnorm_online_workspace_size(const bnorm_shape *shape, size_t threads) {
    const size_t for_passes = bnorm_workspace_size(shape, threads);
    if (!for_passes || bnorm_work_bytes(shape->channels) == SIZE_MAX) return 0;
    return for_passes + bnorm_work_bytes(shape->channels);
}

/* ---- Forward and backward -------------------------------------------------------------------- */

/* Starts the call, and the buffers with all that is not a tensor or a gradient. */
NEVER_INLINE bnorm_status start(bnorm_online_call *call, bnorm_buffers *buffers,
                                const bnorm_online_layer *layer, const bnorm_shape *shape,
                                size_t samples, const bnorm_context *context) {
    bnorm_status status = check_layer(layer);
    if (status < 0) return status;
    call->layer = layer;
    call->affine = (bnorm_layer){.channels = layer->channels,
                                 .weight = layer->weight,
                                 .bias = layer->bias,
                                 .param_dtype = layer->param_dtype,
                                 .eps = layer->eps};
    status = bnorm_start_job(&call->job, buffers, &call->affine, 0, shape, context);
    if (status < 0) return status;
    call->context = context ? *context : (bnorm_context){.isa = BNORM_ISA_BEST};
    if (call->context.workspace &&
        call->context.workspace_size < bnorm_online_workspace_size(shape, call->context.threads))
        return BNORM_ERROR_WORKSPACE;
    call->samples = samples;
    if (!count_samples(shape, &call->samples, &call->values)) return BNORM_ERROR_SAMPLES;
    if (layer->method == BNORM_FILTER_RESPONSE_NORM) call->job.threshold = layer->threshold;
    bnorm_reads(buffers, call->job.threshold, layer->channels,
                bnorm_dtype_size(layer->param_dtype));
    call->mean = call->invstd = call->centre = NULL;
    call->work = call->allocated = NULL;
    return BNORM_OK;
}

NEVER_INLINE bnorm_status add_saved(bnorm_online_call *call, bnorm_buffers *buffers,
                                    const void *saved, bool written) {
    const size_t bytes = saved ? saved_bytes(call->layer, call->samples, call->values) : 0;
    if (bytes == SIZE_MAX) return BNORM_ERROR_SIZE;
    add_block(buffers, saved, bytes, written);
    const bnorm_status status = bnorm_check_buffers(buffers, &call->job.shape);
    call->saved = saved && status == BNORM_OK ? (saved_header *)saved + 1 : NULL;
    return status;
}

static bnorm_status run(bnorm_online_call *call, bnorm_status (*method)(bnorm_online_call *)) {
    const bnorm_status status = method(call);
    if (call->allocated) free(call->allocated);
    return status;
}

NEVER_INLINE bnorm_status forward(const bnorm_online_layer *layer,
                                  const bnorm_online_forward_args *args,
                                  const bnorm_context *context, bool training) {
    if (!args) return BNORM_ERROR_NULL;
    bnorm_online_call call;
    bnorm_buffers buffers;
    bnorm_status status = start(&call, &buffers, layer, &args->shape, args->samples, context);
    if (status < 0) return status;
    const bnorm_method *method = methods[layer->method];
    const bool empty = bnorm_is_empty(&args->shape);
    if (!empty && (!args->x || !args->y)) return BNORM_ERROR_NULL;
    if (training && method->needs_batch && bnorm_values_per_channel(&args->shape) == 1)
        return BNORM_ERROR_ONE_VALUE;
    call.training = training;
    bnorm_add_tensor(&buffers, &call.job, BNORM_X, args->x, args->x_strides, BNORM_IN_PLACE);
    bnorm_add_tensor(&buffers, &call.job, BNORM_OUTPUT, args->y, args->y_strides, BNORM_IN_PLACE);
    add_block(&buffers, layer->state, state_bytes(layer), training);
    status = add_saved(&call, &buffers, args->saved, true);
    if (status == BNORM_OK && !empty) status = run(&call, method->forward);
    if (status >= 0 && args->saved) *(saved_header *)args->saved = header_of(&call);
    return status;
}

bnorm_status bnorm_online_forward_train(bnorm_online_layer *layer,
                                        const bnorm_online_forward_args *args,
                                        const bnorm_context *context) {
    return forward(layer, args, context, true);
}

bnorm_status bnorm_online_forward_eval(const bnorm_online_layer *layer,
                                       const bnorm_online_forward_args *args,
                                       const bnorm_context *context) {
    return forward(layer, args, context, false);
}

static void zero_gradients(const bnorm_online_call *call, int first) {
    for (int i = first; i < BNORM_PARAM_GRADIENTS; i++)
        if (call->gradients[i]) memset(call->gradients[i], 0, row_bytes(call->layer));
}

bnorm_status bnorm_online_backward(bnorm_online_layer *layer,
                                   const bnorm_online_backward_args *args,
                                   const bnorm_context *context) {
    if (!args) return BNORM_ERROR_NULL;
    bnorm_online_call call;
    bnorm_buffers buffers;
    bnorm_status status = start(&call, &buffers, layer, &args->shape, args->samples, context);
    if (status < 0) return status;
    const bool empty = bnorm_is_empty(&args->shape);
    if (!args->saved || (!empty && (!args->x || !args->dy))) return BNORM_ERROR_NULL;
    bnorm_add_tensor(&buffers, &call.job, BNORM_X, args->x, args->x_strides, BNORM_APART);
    bnorm_add_tensor(&buffers, &call.job, BNORM_DY, args->dy, args->dy_strides, BNORM_IN_PLACE);
    bnorm_add_tensor(&buffers, &call.job, BNORM_OUTPUT, args->dx, args->dx_strides, BNORM_IN_PLACE);
    call.gradients[BNORM_DWEIGHT] = args->dweight;
    call.gradients[BNORM_DBIAS] = args->dbias;
    call.gradients[BNORM_DTHRESHOLD] = args->dthreshold;
    for (int i = 0; i < BNORM_PARAM_GRADIENTS; i++)
        bnorm_writes(&buffers, call.gradients[i], layer->channels,
                     bnorm_dtype_size(layer->param_dtype));
    add_block(&buffers, layer->state, state_bytes(layer), true);
    status = add_saved(&call, &buffers, args->saved, false);
    if (status < 0) return status;

    call.training = ((const saved_header *)args->saved)->training;
    const saved_header expected = header_of(&call);
    if (memcmp(args->saved, &expected, sizeof expected) != 0) return BNORM_ERROR_SAVED;
    if (call.training && layer->method == BNORM_DELAYED_BATCH_NORM)
        call.gradients[BNORM_DWEIGHT] = call.gradients[BNORM_DBIAS] = NULL;
    if (!empty) status = run(&call, methods[layer->method]->backward);
    if (status >= 0 && (empty || !call.job.threshold))
        zero_gradients(&call, empty ? BNORM_DWEIGHT : BNORM_DTHRESHOLD);
    return status;
}
