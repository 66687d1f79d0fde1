/* Arrays that share a buffer. */
#include "overlap.h"
#include "random.h"
#include "support.h"

Test(overlap, random_placements_in_one_buffer) {
    size_t refused = 0, trials = scaled(20000, 1000);
    for (uint64_t seed = 0; seed < trials; seed++) {
        uint64_t state = seed, bytes[16];
        for (size_t i = 0; i < COUNT(bytes); i++) bytes[i] = random_bits(&state);
        choices from = {(const uint8_t *)bytes, sizeof bytes};
        bnorm_status status;
        report r = {0};
        REQUIRE(overlap_is_judged_rightly(&from, &status, &r), "seed %d: %s", (int)seed, r.failure);
        refused += status < 0;
    }
    cr_assert(refused > trials / 10 && refused < trials * 9 / 10);
}

/* As in a DenseNet block: y is written next to x, in the same rows. */
Test(overlap, channel_slices_of_one_tensor) {
    enum { ROWS = 40, HALF = 11 };
    FOR_EACH_ISA(isa) {
        float both[ROWS][2][HALF];
        for (size_t i = 0; i < ROWS * HALF; i++)
            both[i / HALF][0][i % HALF] = (float)(i / HALF % 2 + i % HALF);
        bnorm_layer layer = bnorm_layer_default(HALF);
        bnorm_forward_args args = {{BNORM_F32, ROWS, HALF, 1},
                                   both[0][0],
                                   both[0][1],
                                   .x_strides.outer = 2 * HALF,
                                   .y_strides.outer = 2 * HALF};
        REQUIRE_OK(bnorm_forward_train(&layer, &args, &(bnorm_context){.isa = isa}));
        for (size_t i = 0; i < ROWS * HALF; i++) {
            REQUIRE_NEAR(both[i / HALF][0][i % HALF], (double)(i / HALF % 2 + i % HALF), 0);
            REQUIRE_NEAR(both[i / HALF][1][i % HALF], i / HALF % 2 ? 0.99998 : -0.99998, 1e-6);
        }
    }
}
