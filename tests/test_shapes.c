/* Tails, strides and optional arrays on small tensors. test_sizes.c has the larger ones. */
#include "random.h"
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
        trial t = random_trial(seed, nth_dtype(seed), elements);
        if (seed % 3 == 0) t.placement.allocator = seed % 2 ? &guard_before : &guard_after;
        require_trial(t);
    }
}

Test(shapes, random_small) { require_random(1000, scaled(2000, 200), 2000); }
Test(shapes, random_large) { require_random(5000, scaled(60, 8), 200000); }

/* A channel stride alone sets the outer stride, also where there is no second channel. */
Test(shapes, one_channel_with_a_channel_stride) {
    for (size_t inner = 1; inner < 100; inner *= 3) {
        require_both_modes(
            (trial){.shape = {BNORM_F32, 12, 1, inner}, .placement.layout = PADDED_PLANES});
    }
}

/* An input's rows and planes may overlap each other, as sliding windows do. */
Test(shapes, inputs_may_have_any_strides) {
    for (uint64_t seed = 0; seed < scaled(300, 30); seed++) {
        trial t = random_trial(seed, nth_dtype(seed), 600);
        t.in_place = false;
        t.difficulty = ORDINARY;
        fixture f;
        fixture_open(&f, &t);
        uint64_t state = ~seed;
        for (role r = X; r <= DY; r++) {
            tensor *input = &f.tensors[r];
            if (!input->data) continue;
            size_t reach = 3 * t.shape.inner, count = (t.shape.outer + t.shape.channels) * reach;
            tensor_destroy(input);
            *input = tensor_create((bnorm_shape){t.shape.dtype, 1, 1, count}, t.placement, 0);
            for (size_t i = 0; i < count; i++)
                store_number(t.shape.dtype, input->data, i, random_normal(&state));
            input->shape = t.shape;
            input->outer_step = input->strides.outer = 1 + random_below(&state, reach);
            input->channel_step = input->strides.channel = 1 + random_below(&state, reach);
        }
        require_fixture(&f);
        fixture_close(&f);
    }
}
