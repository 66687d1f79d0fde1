/* Copies an array into another layout. PyTorch's and NumPy's own copies take several times as long
 * for a transpose, for short rows, and to get started. */
#include "binding.h"

/* A transpose reads STRIP rows at a time, and stays on TILE columns of them until it is across. */
enum { STRIP = 8, TILE = 256 };

typedef struct axis {
    int64_t length, to, from; /* the strides in bytes */
} axis;

/* The last two axes are a block; `to` is contiguous along the very last. */
typedef struct transfer {
    char *to;
    const char *from;
    size_t size;
    int rank;
    axis axes[MAX_RANK + 2];
    int shared; /* the axis that is dealt out to the tasks */
    int64_t tasks;
} transfer;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline void copy_line(char *to, const char *from, axis line, size_t size) {
    for (int64_t i = 0; i < line.length; i++) memcpy(to + i * line.to, from + i * line.from, size);
}

/* With constant strides the compiler vectorizes the line. */
static inline void copy_row(char *restrict to, const char *restrict from, axis row, int64_t size) {
    if (row.from == size)
        memcpy(to, from, (size_t)(row.length * size));
    else if (row.from == 0)
        copy_line(to, from, (axis){row.length, size, 0}, (size_t)size);
    else
        copy_line(to, from, (axis){row.length, size, row.from}, (size_t)size);
}

static inline void copy_tile(char *restrict to, const char *restrict from, axis down, axis across,
                             int64_t size) {
    int64_t j = 0;
    for (; j + STRIP <= across.length; j += STRIP)
        for (int64_t i = 0; i < down.length; i++)
            copy_line(to + i * down.to + j * size, from + i * down.from + j * across.from,
                      (axis){STRIP, size, across.from}, (size_t)size);
    for (; j < across.length; j++)
        copy_line(to + j * size, from + j * across.from, down, (size_t)size);
}

static bool is_nearer(axis a, axis b) { return a.from != 0 && llabs(a.from) < llabs(b.from); }

static inline void copy_block(char *to, const char *from, axis down, axis across, int64_t size) {
    const bool tiled = is_nearer(down, across) || across.length < 2 * STRIP;
    for (int64_t i = 0; i < down.length; i += tiled ? TILE : 1) {
        axis part = {least(TILE, down.length - i), down.to, down.from};
        if (tiled)
            copy_tile(to + i * down.to, from + i * down.from, part, across, size);
        else
            copy_row(to + i * down.to, from + i * down.from, across, size);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): once for each axis */
static void copy_axes(char *to, const char *from, const axis *axes, int rank, size_t size) {
    if (rank > 2)
        for (int64_t i = 0; i < axes->length; i++)
            copy_axes(to + i * axes->to, from + i * axes->from, axes + 1, rank - 1, size);
    else if (size == 2)
        copy_block(to, from, axes[0], axes[1], 2);
    else if (size == 4)
        copy_block(to, from, axes[0], axes[1], 4);
    else
        copy_block(to, from, axes[0], axes[1], 8);
}

static void copy_share(void *arg, size_t index) {
    const transfer *t = arg;
    axis axes[MAX_RANK + 2], *shared = &axes[t->shared];
    memcpy(axes, t->axes, (size_t)t->rank * sizeof *axes);
    int64_t each = (shared->length + t->tasks - 1) / t->tasks, first = each * (int64_t)index;
    shared->length = least(each, shared->length - first);
    if (shared->length > 0)
        copy_axes(t->to + first * shared->to, t->from + first * shared->from, axes, t->rank,
                  t->size);
}

/* Leaves out the axes of length 1, and joins those that continue each other in both arrays. */
static void list_axes(transfer *t, const array *to, const array *from, const int *order) {
    t->axes[0] = t->axes[1] = (axis){1, (int64_t)t->size, 0};
    t->rank = 2;
    for (int place = 0; place < to->rank; place++) {
        axis next = {to->shape[order[place]], to->strides[order[place]],
                     from->strides[order[place]]};
        axis *last = &t->axes[t->rank - 1];
        if (next.length == 1) continue;
        if (last->to == next.to * next.length && last->from == next.from * next.length)
            *last = (axis){last->length * next.length, next.to, next.from};
        else
            t->axes[t->rank++] = next;
    }
}

void array_copy(const array *to, const array *from, const int *order,
                const bnorm_context *context) {
    transfer t;
    t.to = to->data;
    t.from = from->data;
    t.size = dtype_size(to->dtype);
    list_axes(&t, to, from, order);

    /* The block takes in the axis along which `from` is nearest to contiguous. */
    int down = t.rank - 2, nearest = t.rank - 1;
    for (int i = 0; i <= down; i++)
        if (is_nearer(t.axes[i], t.axes[nearest])) nearest = i;
    for (int i = nearest; i < down; i++) {
        axis moved = t.axes[i];
        t.axes[i] = t.axes[i + 1];
        t.axes[i + 1] = moved;
    }

    t.shared = 0;
    for (int i = 1; i < t.rank; i++)
        if (t.axes[t.shared].length < least(TILE, t.axes[i].length)) t.shared = i;
    t.tasks = context->threads > 1 ? (int64_t)context->threads : 1;
    if (t.tasks > 1)
        context->parallel_for(context->pool, copy_share, &t, context->threads);
    else
        copy_share(&t, 0);
}
