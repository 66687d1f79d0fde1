#include "plan.h"
#include <stdlib.h>
static size_t tune(const char *name, size_t otherwise) {
    const char *v = getenv(name);
    return v ? strtoul(v, 0, 10) : otherwise;
}
#define TUNE(name, value)                                                                          \
    static size_t name;                                                                            \
    __attribute__((constructor)) static void init_##name(void) { name = tune(#name, value); }
/*TUNABLES*/
TUNE(CORE_CACHE_BYTES, 256 << 10)
TUNE(SHARED_CACHE_BYTES, 32 << 20)
TUNE(MIN_TASK_BYTES, 128 << 10)
TUNE(MIN_SLAB_BYTES, 128 << 10)
TUNE(MIN_SLAB_VALUES, 256)
TUNE(MAX_COLUMNS, 1024)
TUNE(STACK_COLUMNS, 256)
TUNE(SHORT_PLANE, 64)
TUNE(MANY_ROWS, 8)
TUNE(MANY_GROUPS, 16)
TUNE(BAND, 8)
TUNE(FAR_BAND, 1)
TUNE(MIN_RUN_BYTES, 2048)
TUNE(WIDE, 64)
/*END*/

/* What all of a job's tensors have in common. */
typedef struct layout {
    size_t tensors;
    bool dense_rows;    /* a row's planes follow each other */
    bool dense;         /* and so do the rows */
    bool joined_planes; /* a channel's planes follow each other */
} layout;

static layout common_layout(const bnorm_job *job) {
    const bnorm_shape *shape = &job->shape;
    layout common = {0, true, true, true};
    for (const bnorm_view *view = job->tensors; view < job->tensors + BNORM_ROLES; view++) {
        if (!view->data) continue;
        common.tensors++;
        common.dense_rows &= view->channel == shape->inner;
        common.dense &= view->outer == shape->channels * shape->inner;
        common.joined_planes &= view->outer == shape->inner;
    }
    common.dense &= common.dense_rows;
    return common;
}

/* Narrow rows are folded until they fill whole vectors, while enough rows remain to pay for it. */
static size_t choose_fold(size_t rows, size_t width, size_t wanted) {
    size_t fold = 1;
    while ((fold * width < wanted || fold * width % BNORM_MAX_LANES) &&
           2 * fold * width <= MAX_COLUMNS && 2 * fold * MANY_ROWS <= rows)
        fold *= 2;
    return fold;
}

static size_t most_slabs(size_t values, size_t bytes) {
    return min_size(BNORM_MAX_SLABS, min_size(values / MIN_SLAB_VALUES, bytes / MIN_SLAB_BYTES));
}

static size_t most_tasks(size_t threads, size_t traffic) {
    return max_size(1, min_size(min_size(threads, BNORM_MAX_TASKS), traffic / MIN_TASK_BYTES));
}

/* Slabs give threads something to share where there are few groups, and let the second pass start
 * on the end that is still in the cache. */
static size_t choose_slabs(const bnorm_shape *shape, const bnorm_plan *plan) {
    if (shape->channels >= MANY_GROUPS * plan->group) return 1;
    const size_t values = shape->outer * shape->inner;
    const size_t most = most_slabs(plan->by_columns ? shape->outer : values,
                                   values * plan->group * bnorm_dtype_size(shape->dtype));
    size_t slabs = 1;
    while (2 * slabs <= most) slabs *= 2;
    return slabs;
}

static void plan_columns(bnorm_plan *plan, const bnorm_shape *shape, bool dense, size_t bytes) {
    const size_t width = shape->channels * shape->inner;
    const bool small = bytes <= CORE_CACHE_BYTES;
    const size_t columns = small ? STACK_COLUMNS : MAX_COLUMNS;
    if (dense) plan->fold = choose_fold(shape->outer, width, small ? WIDE : MAX_COLUMNS / 2);
    plan->group = width <= columns || plan->fold > 1 ? shape->channels : columns / shape->inner;
    plan->seed = 2 * MANY_ROWS * plan->fold * shape->inner;
}

static void plan_planes(bnorm_plan *plan, const bnorm_shape *shape, size_t size, bool sums) {
    size_t group = STACK_COLUMNS;
    if (sums) {
        const size_t plane_bytes = shape->inner * size;
        group = max_size(CORE_CACHE_BYTES / 2 / (shape->outer * plane_bytes),
                         divide_up(MIN_RUN_BYTES, plane_bytes));
    }
    plan->group = min_size(min_size(group, STACK_COLUMNS), shape->channels);
    plan->seed = 256;
}

void bnorm_make_plan(bnorm_job *job, size_t threads, bool sums) {
    bnorm_shape *shape = &job->shape;
    layout common = common_layout(job);
    if (common.joined_planes && shape->outer > 1) {
        shape->inner *= shape->outer;
        shape->outer = 1;
        common.dense_rows = false;
    }

    const size_t size = bnorm_dtype_size(shape->dtype);
    const size_t bytes = shape->outer * shape->channels * shape->inner * size;
    const size_t traffic = min_size(bytes, SIZE_MAX / BNORM_ROLES) * common.tensors;
    bnorm_plan *plan = &job->plan;
    plan->stream = traffic > SHARED_CACHE_BYTES;
    plan->band = plan->stream ? 1 : traffic > 2 * CORE_CACHE_BYTES ? FAR_BAND : BAND;
    plan->fold = 1;
    plan->by_columns =
        common.dense_rows &&
        (shape->inner < 8 || (shape->inner <= SHORT_PLANE && shape->outer >= MANY_ROWS));
    if (plan->by_columns)
        plan_columns(plan, shape, common.dense, bytes);
    else
        plan_planes(plan, shape, size, sums);

    plan->tasks = most_tasks(threads, traffic);
    plan->slabs = sums || plan->tasks > 1 ? choose_slabs(shape, plan) : 1;
    if (plan->slabs > 1)
        plan->tasks = min_size(plan->tasks, plan->slabs);
    else
        plan->tasks = plan->fold > 1 ? 1 : min_size(plan->tasks, shape->channels);
    plan->channel_pitch = bnorm_pitch(plan->group);
    plan->column_pitch =
        plan->by_columns ? bnorm_pitch(plan->group * shape->inner * plan->fold) : 0;
}

size_t bnorm_pass_bytes(const bnorm_plan *plan) {
    return BNORM_PASS_ARRAYS * plan->channel_pitch * sizeof(double);
}

size_t bnorm_kernel_bytes(const bnorm_plan *plan, const bnorm_shape *shape) {
    const size_t size = bnorm_dtype_size(bnorm_param_dtype(shape->dtype));
    const size_t spread_factors = plan->fold > 1 || shape->inner > 1 ? BNORM_FACTORS : 0;
    return plan->channel_pitch * (BNORM_KERNEL_SUMS * sizeof(double) + BNORM_FACTORS * size) +
           plan->column_pitch * (BNORM_KERNEL_SUMS + spread_factors) * size;
}

size_t bnorm_scratch_bytes(const bnorm_plan *plan, const bnorm_shape *shape) {
    return max_size(plan->slabs, plan->tasks) * bnorm_pass_bytes(plan) +
           plan->tasks * bnorm_kernel_bytes(plan, shape) + BNORM_LINE_BYTES;
}

size_t bnorm_scratch_bound(const bnorm_shape *shape, size_t threads) {
    const size_t values = shape->outer * shape->inner, elements = values * shape->channels;
    const size_t bytes = elements * bnorm_dtype_size(shape->dtype);
    const bnorm_plan largest = {
        .fold = 2,
        .slabs = most_slabs(values, bytes),
        .tasks = most_tasks(threads, min_size(bytes, SIZE_MAX / BNORM_ROLES) * BNORM_ROLES),
        .channel_pitch = bnorm_pitch(min_size(shape->channels, MAX_COLUMNS)),
        .column_pitch = bnorm_pitch(min_size(elements, MAX_COLUMNS))};
    return bnorm_scratch_bytes(&largest, shape);
}
