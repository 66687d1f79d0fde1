#include "row_driver.h"
#include <stdatomic.h>
#include <string.h>

enum {
    STACK_BYTES = 24 << 10,
    STRIP_BYTES = 2048,     /* of each array at a time, so that together they stay in L1 */
    SUMMED_ROWS = 32,       /* in the parameter type, before the sums move to doubles */
    TASK_VALUES = 32 << 10, /* the least that repays a thread */
    TASK_CHANNELS = 64      /* a multiple of the vectors and of a cache line of any dtype */
};

_Static_assert(ROW_ARRAYS + BNORM_PARAM_GRADIENTS <= BNORM_WORK_ARRAYS, "they are work arrays");

const bnorm_row_kernels *bnorm_row_kernels_for(const bnorm_online_call *call) {
    /* Beside such an eps, no variance in the parameter type leaves the range of that type. */
    if (call->values != 1 || call->layer->eps < 0x1p-100 || call->layer->eps > 0x1p60) return NULL;
    for (int role = 0; role < BNORM_ROLES; role++)
        if (call->job.tensors[role].data && call->job.tensors[role].channel != 1) return NULL;
    return call->job.kernels->rows;
}

typedef struct row_run {
    const bnorm_online_call *call;
    const bnorm_rows *rows;
    bnorm_row_kernel kernel;
    double *totals[BNORM_PARAM_GRADIENTS]; /* for the sums of more than SUMMED_ROWS rows */
    size_t tasks;
    atomic_bool nonfinite;
} row_run;

static void move_sums(const row_run *run, const bnorm_tile *tile) {
    const bnorm_online_layer *layer = run->call->layer;
    const size_t first = tile->first_channel, size = bnorm_dtype_size(layer->param_dtype);
    for (int i = 0; i < BNORM_PARAM_GRADIENTS; i++) {
        if (!run->totals[i]) continue;
        char *sums = run->rows->arrays[ROW_DWEIGHT + i];
        for (size_t c = first; c < first + tile->channels; c++)
            run->totals[i][c] += get_param(layer, sums, c);
        memset(sums + first * size, 0, tile->channels * size);
    }
}

static void rows_task(void *arg, size_t task) {
    row_run *run = arg;
    const bnorm_shape *shape = &run->call->job.shape;
    const size_t share = run->tasks == 1
                             ? shape->channels
                             : round_up(divide_up(shape->channels, run->tasks), TASK_CHANNELS);
    const size_t end = min_size(share * (task + 1), shape->channels);
    const size_t strip = run->rows->scaling_eps != 0 ? share
                         : shape->dtype == BNORM_F64 ? STRIP_BYTES / sizeof(double)
                                                     : STRIP_BYTES / sizeof(float);
    for (size_t row = 0; row < shape->outer; row += SUMMED_ROWS)
        for (size_t c = share * task; c < end; c += strip) {
            const bnorm_tile tile = {.first_row = row,
                                     .rows = min_size(SUMMED_ROWS, shape->outer - row),
                                     .first_channel = c,
                                     .channels = min_size(strip, end - c),
                                     .inner = 1};
            if (!run->kernel(run->rows, &tile))
                atomic_store_explicit(&run->nonfinite, true, memory_order_relaxed);
            move_sums(run, &tile);
        }
}

static size_t count_tasks(const bnorm_online_call *call, const bnorm_rows *rows) {
    const bnorm_shape *shape = &call->job.shape;
    if (!call->context.parallel_for || rows->scaling_eps != 0) return 1;
    const size_t most =
        min_size(shape->channels / TASK_CHANNELS, shape->outer * shape->channels / TASK_VALUES);
    return max_size(1, min_size(call->context.threads, most));
}

/* The caller's arrays serve as they are where they end on a whole vector. */
static void provide_arrays(const bnorm_online_layer *layer, bnorm_rows *rows,
                           const bnorm_row_uses *uses, char *work) {
    const size_t bytes = row_bytes(layer), size = bnorm_dtype_size(layer->param_dtype);
    const size_t padded = round_up(layer->channels, BNORM_MAX_LANES) * size;
    const unsigned in_place = padded == bytes ? uses->read | uses->updated | uses->summed : 0;
    const unsigned filled = uses->read | uses->updated | uses->copied;
    for (unsigned i = 0; i < ROW_ARRAYS; i++, work += bnorm_pitch(layer->channels) * size) {
        const void *given = rows->arrays[i];
        if (!given || !(in_place >> i & 1)) rows->arrays[i] = work;
        if (uses->summed >> i & 1) memset(rows->arrays[i], 0, padded);
        if (!(filled >> i & 1) || rows->arrays[i] == given) continue;
        const size_t copied = given ? bytes : 0;
        if (given) memcpy(work, given, copied);
        if (copied < padded) memset(work + copied, 0, padded - copied);
        if (!given && (i == ROW_WEIGHT || i == ROW_THRESHOLD))
            for (size_t c = 0; c < layer->channels; c++)
                set_param(layer, work, c, i == ROW_WEIGHT ? 1 : -INFINITY);
    }
}

bnorm_status bnorm_run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, bnorm_rows *rows,
                            const bnorm_row_uses *uses, size_t snapshot) {
    const bnorm_online_layer *layer = call->layer;
    const size_t pitch = bnorm_pitch(layer->channels), bytes = row_bytes(layer);
    const size_t array_bytes = ROW_ARRAYS * pitch * bnorm_dtype_size(layer->param_dtype);
    const bool long_sums = uses->summed && call->job.shape.outer > SUMMED_ROWS;
    double stack[STACK_BYTES / sizeof(double)];
    char *work = (char *)stack + (0 - (uintptr_t)stack) % BNORM_LINE_BYTES;
    if (array_bytes + (long_sums ? BNORM_PARAM_GRADIENTS * pitch * sizeof(double) : 0) >
        sizeof stack - BNORM_LINE_BYTES) {
        const bnorm_status status = bnorm_reserve_work(call, false);
        if (status < 0) return status;
        work = call->work;
    }
    if (snapshot && call->saved) memcpy(call->saved, layer->state, snapshot);

    row_run run = {.call = call, .rows = rows, .kernel = kernel, .tasks = count_tasks(call, rows)};
    for (size_t i = 0; i < BNORM_PARAM_GRADIENTS; i++) {
        if (!(uses->summed >> (ROW_DWEIGHT + i) & 1)) continue;
        if (long_sums)
            run.totals[i] = memset((double *)(work + array_bytes) + i * pitch, 0,
                                   layer->channels * sizeof(double));
        else
            rows->arrays[ROW_DWEIGHT + i] = call->gradients[i];
    }
    void *given[ROW_ARRAYS];
    memcpy(given, rows->arrays, sizeof given);
    provide_arrays(layer, rows, uses, work);
    rows->job = &call->job;

    if (run.tasks == 1)
        rows_task(&run, 0);
    else
        call->context.parallel_for(call->context.pool, rows_task, &run, run.tasks);

    for (unsigned i = 0; i < ROW_ARRAYS; i++)
        if ((uses->updated | uses->summed) >> i & 1 && given[i] && given[i] != rows->arrays[i])
            memcpy(given[i], rows->arrays[i], bytes);
    if (long_sums)
        bnorm_store_gradients(call, 0, layer->channels, run.totals[BNORM_DWEIGHT],
                              run.totals[BNORM_DBIAS], run.totals[BNORM_DTHRESHOLD]);
    return finite_status(!atomic_load_explicit(&run.nonfinite, memory_order_relaxed));
}
