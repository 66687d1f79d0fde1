/* Every kind of shape at sizes from inside the first cache to beyond the last. That reaches the
 * slabs, channel groups, tasks and streaming stores wherever the planner draws its lines. */
#include "random.h"
#include "support.h"

#include <malloc.h>
#include <sys/mman.h>

/* Page faults on fresh memory would take most of these tests' time. */
static void reuse_memory(void) {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

TestSuite(sizes, .init = reuse_memory);

/* The extent that is 0 grows with the size. */
static const size_t kinds[][3] = {
    {0, 1, 1},    {0, 3, 1},    {0, 20, 1},                /* narrow rows */
    {0, 64, 1},   {0, 256, 1},                             /* rows of whole vectors */
    {0, 1029, 1}, {0, 4096, 1}, {5, 0, 1},    {37, 0, 1},  /* wide rows */
    {0, 37, 7},   {0, 130, 49}, {0, 5, 64},   {3, 0, 17},  /* short planes */
    {0, 5, 65},   {0, 64, 196}, {0, 6, 3137}, {9, 0, 784}, /* long planes */
    {1, 2, 0},    {3, 1, 0},    {5, 19, 0},                /* planes of any length */
};

/* With two such tensors, even eval moves more than 64 MiB. */
enum { BEYOND_CACHE = 36 << 20, PERIOD = 3 };

static bnorm_shape grown(size_t kind, bnorm_dtype dtype, size_t bytes) {
    size_t extents[3], rest = bytes / formats[dtype].size;
    for (size_t i = 0; i < 3; i++) rest /= kinds[kind][i] ? kinds[kind][i] : 1;
    for (size_t i = 0; i < 3; i++) extents[i] = kinds[kind][i] ? kinds[kind][i] : rest + 2;
    return (bnorm_shape){dtype, extents[0], extents[1], extents[2]};
}

/* The oracle is too slow for whole large tensors. Repeated rows let it judge every element, but
 * hide a row taken for another; a sample of the channels is the other way round. */
static void thin_out(trial *t, bool repeat) {
    if (repeat && t->shape.outer > 8 * (size_t)PERIOD) {
        t->repeats = t->shape.outer / PERIOD + 1;
        t->shape.outer = PERIOD;
        t->mixed = false;
        if (t->placement.layout == TRANSPOSED) t->placement.layout = PADDED_ROWS;
        if (t->method == PHASES) t->method = TRAIN;
    } else {
        t->sample = t->shape.outer * t->shape.channels * t->shape.inner / 20000 | 1;
    }
}

/* The scalar path is slow, and the planner treats it as it does the others. */
static void require_on_vectors(trial t) {
    fixture f;
    fixture_open(&f, &t);
    FOR_EACH_ISA(isa) {
        report r = {0};
        if (isa == BNORM_ISA_SCALAR && isa != bnorm_best_isa()) continue;
        REQUIRE(fixture_passes(&f, isa, &r), "%s", r.failure);
    }
    fixture_close(&f);
}

static trial plain_trial(size_t kind, size_t bytes, uint64_t seed) {
    return (trial){.shape = grown(kind, nth_dtype(seed % 8 < 4 ? seed : 0), bytes),
                   .seed = seed,
                   .threads = seed % 3 ? 0 : 5,
                   .placement.allocator = bytes < 1 << 20 ? &guard_after : NULL};
}

static trial varied_trial(size_t kind, size_t bytes, uint64_t seed) {
    trial t = random_trial(seed, nth_dtype(seed), 2);
    t.shape = grown(kind, t.shape.dtype, bytes);
    if (seed % 3 == 0) t.difficulty = NONFINITE;
    return t;
}

/* Each kind at each power of four, but from another start, so that every octave gets some. */
#define FOR_EACH_SIZE(kind, bytes, limit)                                                          \
    for (size_t kind = 0; (kind) < COUNT(kinds); (kind) += scaled(1, 3))                           \
        for (size_t bytes = 4000 + 600 * (kind); (bytes) < scaled(limit, 1 << 20); (bytes) *= 4)

Test(sizes, plain_calls_in_the_cache) {
    uint64_t seed = 0;
    FOR_EACH_SIZE(kind, bytes, 2 << 20) {
        for (unsigned k = 0; k < 3; k++) {
            trial t = plain_trial(kind, bytes, seed++);
            t.method = k ? TRAIN : EVAL;
            t.difficulty = AWKWARD;
            thin_out(&t, k < 2);
            require_on_vectors(t);
        }
    }
}

Test(sizes, random_settings_in_the_cache) {
    uint64_t seed = 0;
    FOR_EACH_SIZE(kind, bytes, 2 << 20) {
        trial t = varied_trial(kind, bytes, ++seed);
        thin_out(&t, seed % 2);
        require_trial(t);
    }
}

Test(sizes, threads_order_and_alignment_leave_the_bits_alone) {
    FOR_EACH_ISA(isa) {
        uint64_t seed = 1000;
        size_t most_tasks = 0;
        FOR_EACH_SIZE(kind, bytes, isa == BNORM_ISA_SCALAR ? 1 << 19 : 2 << 20) {
            seed++;
            trial t = (seed % 3 ? plain_trial : varied_trial)(kind, bytes, seed);
            t.placement.allocator = NULL;
            thin_out(&t, true);
            report r = {0};
            REQUIRE(trial_is_repeatable(t, isa, &most_tasks, &r), "%s", r.failure);
        }
        if (isa == bnorm_best_isa()) cr_assert_gt(most_tasks, 1, "no shape was split");
    }
}

/* Streaming stores need alignment, so these vary it, and the fusions that have loops of their own.
 */
static void require_large(size_t kind, size_t bytes, uint64_t seed) {
    trial t = plain_trial(kind, bytes, seed);
    uint64_t state = seed;
    t.method = one_in(&state, 4) ? EVAL : TRAIN;
    if (one_in(&state, 2)) t.activation = BNORM_RELU, t.residual = one_in(&state, 2);
    if (one_in(&state, 2)) t.placement.misalignment = random_below(&state, 32);
    if (one_in(&state, 5)) t.placement.layout = PADDED_ROWS;
    t.in_place = one_in(&state, 5);
    thin_out(&t, t.shape.channels < 16 || one_in(&state, 2));
    require_on_vectors(t);
}

/* test_accuracy.c has large tensors of one or two very long channels, which cannot be thinned. */
static bool can_be_thinned(size_t kind) { return kinds[kind][2] || kinds[kind][1] > 16; }

Test(sizes, around_the_last_cache) {
    for (size_t kind = 0; kind < COUNT(kinds); kind += scaled(1, 7)) {
        if (can_be_thinned(kind)) require_large(kind, (size_t)3 << (20 + kind % 3), 100 + kind);
    }
}

Test(sizes, beyond_the_last_cache) {
    for (size_t kind = 1; kind < COUNT(kinds); kind += scaled(1, 14)) {
        if (can_be_thinned(kind)) require_large(kind, BEYOND_CACHE, 200 + kind);
    }
}

/* With a residual, backward has five tensors. */
Test(sizes, random_settings_beyond_the_last_cache) {
    for (size_t kind = 0; kind < COUNT(kinds); kind += scaled(1, 11)) {
        if (!can_be_thinned(kind)) continue;
        trial t = varied_trial(kind, BEYOND_CACHE / 5 * 2, 300 + kind);
        t.residual = true;
        thin_out(&t, t.shape.channels < 16 || kind % 2);
        require_on_vectors(t);
    }
}

/* dx and dresidual differ at their start, from their second row on, or from their second plane. */
Test(sizes, streams_to_outputs_that_are_aligned_differently) {
    static const placement others[] = {
        {.misalignment = 3}, {.layout = PADDED_ROWS}, {.layout = PADDED_PLANES}};
    for (size_t i = 0; i < scaled(COUNT(others), 1); i++) {
        trial t = {.shape = {BNORM_F32, 3, i < 2 ? 1024 : 16, i < 2 ? 1 : 1024}, .residual = true};
        t.activation = BNORM_RELU;
        t.repeats = BEYOND_CACHE / 5 * 2 / (sizeof(float) * 3 * t.shape.channels * t.shape.inner);
        fixture f;
        fixture_open(&f, &t);
        tensor *moved = &f.tensors[DRESIDUAL], old = *moved;
        *moved = tensor_create(old.shape, others[i], old.filler);
        tensor_destroy(&old);
        report r = {0};
        REQUIRE(fixture_passes(&f, BNORM_ISA_BEST, &r), "%s", r.failure);
        fixture_close(&f);
    }
}

Test(sizes, streaming_leaves_the_bits_alone) {
    trial t = {.shape = {BNORM_F32, 5, 67, 1}};
    t.repeats = scaled(BEYOND_CACHE, 1 << 20) / (sizeof(float) * 5 * 67);
    size_t most_tasks = 0;
    report r = {0};
    REQUIRE(trial_is_repeatable(t, BNORM_ISA_BEST, &most_tasks, &r), "%s", r.failure);
}

/* Offsets past 2^32 elements, in a mapping of which only a few pages are ever touched. */
Test(sizes, strides_beyond_32_bits) {
    const size_t far = ((size_t)1 << 32) + 5, bytes = (far + 1024) * sizeof(float);
    float *x = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (x == MAP_FAILED) cr_skip_test("cannot reserve 16 GiB of addresses");
    const bnorm_forward_args calls[] = {
        {{BNORM_F32, 2, 100, 1}, x, x, .x_strides.outer = far, .y_strides.outer = far},
        {{BNORM_F32, 1, 2, 100}, x, x, .x_strides.channel = far, .y_strides.channel = far}};
    FOR_EACH_ISA(isa) {
        for (size_t k = 0; k < COUNT(calls); k++) {
            for (size_t i = 0; i < 100; i++) x[i] = i % 2 ? 3 : 1, x[far + i] = i % 2 ? 1 : 3;
            bnorm_layer layer = bnorm_layer_default(calls[k].shape.channels);
            REQUIRE_OK(bnorm_forward_train(&layer, &calls[k], &(bnorm_context){.isa = isa}));
            for (size_t i = 0; i < 100; i++) {
                REQUIRE_NEAR(x[i], i % 2 ? 0.999995 : -0.999995, 1e-6);
                REQUIRE_NEAR(x[far + i], i % 2 ? -0.999995 : 0.999995, 1e-6);
            }
        }
    }
    munmap(x, bytes);
}

Test(huge, beyond_2_to_the_31_elements) {
    if (!getenv("BNORM_TEST_HUGE")) cr_skip_test("needs 16 GiB: set BNORM_TEST_HUGE=1 to run it");
    const bnorm_shape shapes[] = {
        {BNORM_BF16, 37, 1, 1}, {BNORM_BF16, 3, 1031, 1}, {BNORM_F16, 1, 3, 100003}};
    for (size_t i = 0; i < COUNT(shapes); i++) {
        trial t = {.shape = shapes[i], .seed = i, .in_place = true};
        t.repeats = ((size_t)1 << 31) / (t.shape.outer * t.shape.channels * t.shape.inner) + 9;
        report r = {0};
        REQUIRE(trial_passes(&t, BNORM_ISA_BEST, &r), "%s", r.failure);
    }
}
