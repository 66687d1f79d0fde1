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

/* After the kernel's arrays come a row of each tensor, and then the totals. */
enum { STAGED = ROW_ARRAYS, STAGED_TENSORS = 3, TOTALS = STAGED + STAGED_TENSORS };
_Static_assert(TOTALS + BNORM_PARAM_GRADIENTS <= BNORM_WORK_ARRAYS, "they are work arrays");

const bnorm_row_kernels *bnorm_row_kernels_for(const bnorm_online_call *call) {
    return call->values == 1 ? bnorm_own_kernels(call) : NULL;
}

typedef struct row_run {
    const bnorm_online_call *call;
    const bnorm_rows *rows; /* with the arrays for all of the layer */
    bnorm_row_kernel kernel;
    char *staged[STAGED_TENSORS];          /* a padded row for each of x, dy and the output */
    double *totals[BNORM_PARAM_GRADIENTS]; /* for the sums of more than SUMMED_ROWS rows */
    size_t tasks;
    atomic_bool nonfinite;
} row_run;

static void move_sums(const row_run *run, size_t first, size_t channels) {
    const bnorm_online_layer *layer = run->call->layer;
    const size_t size = bnorm_dtype_size(layer->param_dtype);
    for (int i = 0; i < BNORM_PARAM_GRADIENTS; i++) {
        if (!run->totals[i]) continue;
        char *sums = run->rows->arrays[ROW_DWEIGHT + i];
        for (size_t c = first; c < first + channels; c++)
            run->totals[i][c] += get_param(layer, sums, c);
        memset(sums + first * size, 0, channels * size);
    }
}

/* Rows that do not end on a whole vector go one by one through padded copies. */
NEVER_INLINE bool run_staged(const row_run *run, bnorm_rows *part, size_t first) {
    const size_t size = bnorm_dtype_size(run->call->job.shape.dtype), rows = part->rows;
    const size_t bytes = part->channels * size;
    const bnorm_view given[] = {part->x, part->dy, part->output};
    bnorm_view *views[] = {&part->x, &part->dy, &part->output};
    part->rows = 1;
    part->channels = round_up(part->channels, BNORM_MAX_LANES);
    for (int i = 0; i < STAGED_TENSORS; i++) {
        views[i]->data = run->staged[i] + first * size;
        memset(views[i]->data, 0, part->channels * size);
    }
    bool finite = true;
    for (size_t row = 0; row < rows; row++) {
        for (int i = 0; i < 2 && given[i].data; i++)
            memcpy(views[i]->data, (char *)given[i].data + row * given[i].outer * size, bytes);
        finite &= run->kernel(part);
        memmove((char *)given[2].data + row * given[2].outer * size, part->output.data, bytes);
    }
    return finite;
}

static bool run_part(const row_run *run, size_t row, size_t first, size_t channels) {
    const bnorm_job *job = &run->call->job;
    const size_t size = bnorm_dtype_size(job->shape.dtype);
    bnorm_rows part = *run->rows;
    part.rows = min_size(SUMMED_ROWS, job->shape.outer - row);
    part.channels = channels;
    bnorm_view *views[] = {&part.x, &part.dy, &part.output};
    for (int i = 0; i < STAGED_TENSORS; i++)
        if (views[i]->data)
            views[i]->data = (char *)views[i]->data + (row * views[i]->outer + first) * size;
    for (int i = 0; first && i < ROW_ARRAYS; i++)
        part.arrays[i] = (char *)part.arrays[i] + first * bnorm_dtype_size(job->layer->param_dtype);
    if (part.batch) part.batch += first;
    return channels % BNORM_MAX_LANES ? run_staged(run, &part, first) : run->kernel(&part);
}

static void rows_task(void *arg, size_t task) {
    row_run *run = arg;
    const bnorm_shape *shape = &run->call->job.shape;
    const size_t share = run->tasks == 1
                             ? shape->channels
                             : round_up(divide_up(shape->channels, run->tasks), TASK_CHANNELS);
    const size_t end = min_size(share * (task + 1), shape->channels);
    const size_t strip = shape->dtype == BNORM_F64 ? STRIP_BYTES / 8 : STRIP_BYTES / 4;
    for (size_t row = 0; row < shape->outer; row += SUMMED_ROWS)
        for (size_t c = share * task, channels; c < end; c += channels) {
            channels = run->rows->scaling_eps != 0 ? end : min_size(strip, end - c);
            if (run->rows->scaling_eps == 0 && channels > TASK_CHANNELS)
                channels -= channels % BNORM_MAX_LANES;
            if (!run_part(run, row, c, channels))
                atomic_store_explicit(&run->nonfinite, true, memory_order_relaxed);
            move_sums(run, c, channels);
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
            bnorm_fill_params(layer, work, i == ROW_WEIGHT ? 1 : -INFINITY);
    }
}

bnorm_status bnorm_run_rows(bnorm_online_call *call, bnorm_row_kernel kernel, bnorm_rows *rows,
                            const bnorm_row_uses *uses, size_t snapshot) {
    const bnorm_online_layer *layer = call->layer;
    const size_t pitch = bnorm_pitch(layer->channels), bytes = row_bytes(layer);
    const size_t array_bytes = pitch * bnorm_dtype_size(layer->param_dtype);
    const bool long_sums = uses->summed && call->job.shape.outer > SUMMED_ROWS;
    double stack[STACK_BYTES / sizeof(double)];
    char *work = (char *)stack + (0 - (uintptr_t)stack) % BNORM_LINE_BYTES;
    if (TOTALS * array_bytes + (long_sums ? BNORM_PARAM_GRADIENTS * pitch * sizeof(double) : 0) >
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
            run.totals[i] = memset((double *)(work + TOTALS * array_bytes) + i * pitch, 0,
                                   layer->channels * sizeof(double));
        else
            rows->arrays[ROW_DWEIGHT + i] = call->gradients[i];
    }
    void *given[ROW_ARRAYS];
    memcpy(given, rows->arrays, sizeof given);
    provide_arrays(layer, rows, uses, work);
    for (size_t i = 0; i < STAGED_TENSORS; i++) run.staged[i] = work + (STAGED + i) * array_bytes;
    rows->x = call->job.tensors[BNORM_X];
    rows->dy = call->job.tensors[BNORM_DY];
    rows->output = call->job.tensors[BNORM_OUTPUT];
    if (!rows->output.data) rows->output = (bnorm_view){run.staged[2], 0, 1};
    rows->eps = layer->eps;
    rows->width = layer->channels;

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
