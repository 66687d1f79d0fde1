/* Sizes and counts at the edge of size_t, for the targets where that has 32 bits and no Criterion.
 */
#include <bnorm_online.h>
#include <limits.h>
#include <stdio.h>

static int passed, failed;

#define EXPECT(condition) ((condition) ? passed++ : (puts("FAILED: " #condition), failed++))

static bnorm_status train(size_t outer, size_t channels, size_t inner, size_t x_stride) {
    static float x[8], y[8];
    bnorm_layer layer = bnorm_layer_default(channels);
    const bnorm_forward_args args = {
        .shape = {BNORM_F32, outer, channels, inner}, .x = x, .y = y, .x_strides.outer = x_stride};
    return bnorm_forward_train(&layer, &args, NULL);
}

static void sizes_do_not_wrap(void) {
    const size_t root = (size_t)1 << (sizeof(size_t) * CHAR_BIT / 2), quarter = SIZE_MAX / 4 + 1;
    EXPECT(train(2, 2, 2, 0) == BNORM_OK);
    EXPECT(train(root, 1, root, 0) == BNORM_ERROR_SIZE);
    EXPECT(train(root, root, 1, 0) == BNORM_ERROR_SIZE);
    /* The elements can be counted, but not their bytes. */
    EXPECT(train(quarter + 2, 1, 1, 0) == BNORM_ERROR_SIZE);
    EXPECT(train(2, quarter + 1, 1, 0) == BNORM_ERROR_SIZE);
    EXPECT(train(2, 2, 1, quarter + 2) == BNORM_ERROR_SIZE);
    EXPECT(train(5, 1, 1, quarter) == BNORM_ERROR_SIZE);
    EXPECT(bnorm_prepared_size(quarter + 1) == 0);

    const bnorm_online_layer wide = bnorm_online_default(BNORM_ONLINE_NORM, quarter + 1);
    EXPECT(bnorm_online_state_size(&wide) == 0);
    /* What is saved for each sample is larger than the sample. */
    const bnorm_online_layer narrow = bnorm_online_default(BNORM_ONLINE_NORM, 1);
    const bnorm_shape pairs = {BNORM_F16, quarter / 2 - 1, 1, 2};
    EXPECT(bnorm_online_saved_size(&narrow, &pairs, 0) == 0);

    const bnorm_shape shape = {BNORM_F32, 4096, 4096, 1};
    EXPECT(bnorm_workspace_size(&shape, quarter) >= bnorm_workspace_size(&shape, 2));
}

/* A batch that is spread over many machines can have more values than one of them can address. */
static void counts_keep_64_bits(void) {
    const uint64_t count = ((uint64_t)1 << 32) + 1;
    float running_mean = 0, running_var = 0, x = 0, dy = 0, dx = 0;
    bnorm_layer layer = bnorm_layer_default(1);
    layer.running_mean = &running_mean;
    layer.running_var = &running_var;
    layer.momentum = 1;
    const bnorm_moments moments = {count, 5, 3 * (double)(count - 1)};
    EXPECT(bnorm_update_running(&layer, &moments) == BNORM_OK && running_var == 3);

    const double mean = 0, invstd = 1;
    const bnorm_sums sums = {2 * (double)count, 0};
    const bnorm_backward_args args = {.shape = {BNORM_F32, 1, 1, 1},
                                      .x = &x,
                                      .dy = &dy,
                                      .mean = &mean,
                                      .invstd = &invstd,
                                      .dx = &dx};
    EXPECT(bnorm_gradient_apply(&layer, &args, &sums, count, NULL) == BNORM_OK && dx == -2);
}

int main(void) {
    sizes_do_not_wrap();
    counts_keep_64_bits();
    printf("sizes: %d passed, %d failed\n", passed, failed);
    return failed != 0;
}
