/* Every way of walking a tensor, against the oracle. */
#include "support.h"

static void require_both_modes(trial t) {
    t.method = TRAIN;
    require_trial(t);
    t.method = EVAL;
    require_trial(t);
}

/* Up to four vectors of 16 and one more value, as row, as plane and as the end of a long plane. */
static void tails_beside(const allocator *guard) {
    FOR_EACH_DTYPE(dtype) {
        for (size_t n = 1; n <= scaled(65, 33); n++) {
            const bnorm_shape shapes[] = {{dtype, 2 + n % 7, n, 1},
                                          {dtype, 1 + n, 3, 1},
                                          {dtype, 2, 3, n},
                                          {dtype, 1, 2, 256 + n}};
            for (size_t i = 0; i < COUNT(shapes); i++) {
                trial t = {.shape = shapes[i], .seed = n, .placement.allocator = guard};
                t.placement.layout = n % 3 ? DENSE : (layout)(n / 3 % LAYOUT_COUNT);
                t.activation =
                    n % 5 ? BNORM_IDENTITY : (bnorm_activation)(n / 5 % ACTIVATION_COUNT);
                t.residual = n % 4 == 1;
                t.workspace = n % 2;
                require_both_modes(t);
            }
        }
    }
}

Test(shapes, every_tail_after_a_guard_page) { tails_beside(&guard_before); }
Test(shapes, every_tail_before_a_guard_page) { tails_beside(&guard_after); }

Test(shapes, every_misalignment) {
    FOR_EACH_DTYPE(dtype) {
        for (size_t offset = 0; offset < 32; offset++) {
            trial t = {.shape = shape_as(offset % 2, dtype, 77, 5), .seed = offset};
            t.placement.misalignment = offset;
            require_both_modes(t);
        }
    }
}

Test(shapes, every_subset_of_the_optional_arrays) {
    static const role optional[] = {WEIGHT, BIAS, DX, DRESIDUAL, DWEIGHT, DBIAS, RUNNING_MEAN};
    for (unsigned subset = 0; subset < 4U << COUNT(optional); subset++) {
        trial t = {.shape = shape_as(subset % 2, BNORM_F32, 70, 3), .seed = subset};
        t.residual = subset & 2;
        t.activation = subset % 3 ? BNORM_IDENTITY : BNORM_RELU;
        t.in_place = t.on_branch = subset % 5 == 0;
        for (size_t i = 0; i < COUNT(optional); i++)
            t.omit |= (subset >> (i + 2) & 1) << optional[i];
        require_both_modes(t);
    }
}

static void require_random(uint64_t first_seed, size_t trials, size_t elements) {
    for (uint64_t seed = first_seed; seed < first_seed + trials; seed++) {
        trial t = random_trial(seed, (bnorm_dtype)(seed % DTYPE_COUNT), elements);
        if (seed % 3 == 0) t.placement.allocator = seed % 2 ? &guard_before : &guard_after;
        require_trial(t);
    }
}

Test(shapes, random_small) { require_random(1000, scaled(2000, 200), 2000); }
Test(shapes, random_large) { require_random(5000, scaled(100, 8), 200000); }

/* One or more for each plan that the driver can make. Some repeat a few rows, which is quicker to
 * check; the rest have data that differs from slab to slab. */
static const struct {
    size_t outer, channels, inner, repeats;
} plans[] = {
    {20011, 1, 1, 1},  /* narrow rows, folded into wide ones */
    {9001, 3, 1, 1},   /* ... with some rows left over */
    {53, 20, 1, 307},  /* ... in several slabs */
    {131, 37, 7, 1},   /* short planes, as wide rows */
    {5, 130, 49, 9},   /* ... in channel groups */
    {3, 5, 64, 101},   /* the longest short planes */
    {3, 5, 65, 101},   /* the shortest long ones */
    {3, 7, 3137, 5},   /* long planes */
    {1, 2, 150001, 1}, /* slabs of one plane */
    {3, 16411, 1, 1},  /* many channel groups */
    {5, 1031, 1, 67},  /* channel groups and slabs */
    {11, 64, 1, 1201}, /* slabs of rows */
    {2, 2053, 17, 1},  /* many short planes */
    {2, 1, 70001, 3},  /* one channel, whose planes join up */
};

static trial planned_trial(size_t plan, uint64_t seed) {
    trial t = random_trial(seed, (bnorm_dtype)((plan + seed) % DTYPE_COUNT), 2);
    t.shape =
        (bnorm_shape){t.shape.dtype, plans[plan].outer, plans[plan].channels, plans[plan].inner};
    t.repeats = plans[plan].repeats;
    t.mixed = false;
    if (t.placement.layout == TRANSPOSED) t.shape.outer *= t.repeats, t.repeats = 1;
    if (t.method == PHASES) t.method = TRAIN;
    return t;
}

Test(shapes, every_plan_unfused) {
    for (size_t i = 0; i < COUNT(plans); i++) {
        for (size_t dtype = 0; dtype < scaled(DTYPE_COUNT, 1); dtype++) {
            bnorm_shape shape = {(bnorm_dtype)dtype, plans[i].outer, plans[i].channels,
                                 plans[i].inner};
            require_both_modes((trial){.shape = shape,
                                       .repeats = plans[i].repeats,
                                       .seed = i,
                                       .difficulty = AWKWARD,
                                       .placement.allocator = &guard_after});
        }
    }
}

Test(shapes, every_plan_with_random_settings) {
    for (size_t i = 0; i < scaled(4, 1) * COUNT(plans); i++) {
        trial t = planned_trial(i % COUNT(plans), i);
        if (i % 2) t.difficulty = NONFINITE;
        require_trial(t);
    }
}

Test(shapes, threads_order_and_alignment_leave_the_bits_alone) {
    FOR_EACH_ISA(isa) {
        size_t most_tasks = 0;
        for (size_t i = 0; i < 2 * COUNT(plans); i += scaled(1, 5)) {
            trial t = planned_trial(i % COUNT(plans), 100 + i);
            if (i < COUNT(plans))
                t.method = TRAIN, t.omit = 0;
            else
                t.difficulty = EXTREME;
            report r = {0};
            REQUIRE(trial_is_repeatable(t, isa, &most_tasks, &r), "%s", r.failure);
        }
        cr_assert_gt(most_tasks, 1, "no shape was large enough to be split");
    }
}

/* Past the last-level cache, outputs are written with streaming stores, which need alignment. */
static void require_streaming(size_t channels, size_t inner) {
    static const bnorm_activation fused[] = {BNORM_IDENTITY, BNORM_RELU};
    for (size_t i = 0; i < scaled(DTYPE_COUNT, 1); i++) {
        bnorm_dtype dtype = (bnorm_dtype)((i + channels) % DTYPE_COUNT);
        trial t = {.shape = {dtype, 3, channels, inner}, .seed = i, .threads = i};
        t.repeats = ((size_t)36 << 20) / (3 * channels * inner * formats[dtype].size);
        t.method = i == 3 ? EVAL : TRAIN;
        t.activation = fused[i % 2];
        t.placement = (placement){i == 2 ? PADDED_ROWS : DENSE, (channels + i) % 4, NULL};
        fixture f;
        fixture_open(&f, &t);
        FOR_EACH_ISA(isa) {
            report r = {0};
            if (isa != BNORM_ISA_SCALAR) REQUIRE(fixture_passes(&f, isa, &r), "%s", r.failure);
        }
        fixture_close(&f);
    }
}

Test(streaming, narrow_rows) { require_streaming(3, 1); }
Test(streaming, whole_vectors) { require_streaming(64, 1); }
Test(streaming, wide_rows) { require_streaming(1029, 1); }
Test(streaming, planes) { require_streaming(6, 3137); }

Test(shapes, beyond_2_to_the_31_elements) {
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
