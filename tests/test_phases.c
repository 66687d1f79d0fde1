/* Moments as records, the conventions of the running statistics, and adaptation. The trials of the
 * other files also run these calls on every kind of tensor. */
#include "support.h"

static bnorm_forward_args column(const float *x, float *y, size_t count) {
    return (bnorm_forward_args){.shape = {BNORM_F32, count, 1, 1}, .x = x, .y = y};
}

static bnorm_moments moments_of(const float *x, size_t count) {
    bnorm_layer layer = bnorm_layer_default(1);
    bnorm_forward_args args = column(x, NULL, count);
    bnorm_moments moments = {7, 7, 7};
    REQUIRE_OK(bnorm_compute_moments(&layer, &args, &moments, NULL));
    return moments;
}

static bnorm_layer tracking(float *running) {
    bnorm_layer layer = bnorm_layer_default(1);
    layer.running_mean = &running[0];
    layer.running_var = &running[1];
    return layer;
}

/* Records are stored and sent, so these bytes may never change. */
Test(phases, the_bytes_of_a_moments_record) {
    const uint64_t words[] = {2, 0x4008000000000000 /* 3 */, 0x4020000000000000 /* 8 */};
    bnorm_moments moments = moments_of((float[]){1, 5}, 2);
    cr_assert_eq(sizeof moments, 24);
    cr_assert_arr_eq(&moments, words, 24);
    moments = moments_of(NULL, 0);
    cr_assert_arr_eq(&moments, (char[24]){0}, 24);
}

Test(phases, merging_gives_the_moments_of_the_whole) {
    const float x[] = {1e6F + 1, 1e6F + 2, 1e6F + 3, 1e6F + 6};
    for (size_t cut = 0; cut <= 4; cut++) {
        bnorm_moments total = moments_of(x, cut), rest = moments_of(x + cut, 4 - cut);
        REQUIRE_OK(bnorm_merge_moments(&total, &rest, 1));
        cr_assert_eq(total.count, 4);
        REQUIRE_NEAR(total.mean, 1e6 + 3, 1e-6);
        REQUIRE_NEAR(total.m2, 14, 1e-5);
    }
    bnorm_moments empty = {0}, other = {0};
    REQUIRE_OK(bnorm_merge_moments(&empty, &other, 1));
    cr_assert_arr_eq(&empty, (char[24]){0}, 24);
}

/* As over data larger than memory. The values are 1e6 + 0, 1, ... 9 in turn. */
Test(phases, a_long_stream_of_small_parts_keeps_the_bounds) {
    const size_t count = scaled(300000, 30000);
    bnorm_moments total = {0};
    for (size_t i = 0; i < count; i += 3) {
        float x[3];
        for (size_t k = 0; k < 3; k++) x[k] = 1e6F + (float)((i + k) % 10);
        bnorm_moments part = moments_of(x, 3);
        REQUIRE_OK(bnorm_merge_moments(&total, &part, 1));
    }
    cr_assert_eq(total.count, count);
    REQUIRE_NEAR(total.mean, 1e6 + 4.5, 2e-6 * sqrt(8.25));
    REQUIRE_NEAR(total.m2 / (double)count, 8.25, 4e-6 * 8.25);
}

/* The status lets a caller veto the update. */
Test(phases, each_phase_gives_notice_of_a_nonfinite_batch) {
    float running[] = {5, 6}, x[] = {1, INFINITY}, y[2];
    bnorm_layer layer = tracking(running);
    bnorm_forward_args args = column(x, y, 2), empty = column(NULL, NULL, 0);
    bnorm_moments part, total = moments_of((float[]){1, 2, 3}, 3);
    REQUIRE_STATUS(bnorm_compute_moments(&layer, &args, &part, NULL), BNORM_NONFINITE);
    cr_assert_geq(bnorm_merge_moments(&total, &part, 1), BNORM_OK);
    REQUIRE_STATUS(bnorm_update_running(&layer, &total), BNORM_NONFINITE);
    REQUIRE_STATUS(bnorm_apply_moments(&layer, &args, &total, NULL), BNORM_NONFINITE);
    REQUIRE_STATUS(bnorm_apply_moments(&layer, &empty, &total, NULL), BNORM_NONFINITE);
    cr_assert(running[0] == 5 && running[1] == 6 && isnan(y[0]));
}

Test(phases, counts_have_64_bits) {
    const uint64_t many = (uint64_t)1 << 40;
    bnorm_moments total = {many, -1, 0}, part = {3 * many, 3, 0};
    REQUIRE_OK(bnorm_merge_moments(&total, &part, 1));
    cr_assert_eq(total.count, 4 * many);
    float running[] = {0, 0}, y[1];
    bnorm_layer layer = tracking(running);
    layer.momentum = 1;
    REQUIRE_OK(bnorm_update_running(&layer, &total));
    cr_assert(running[0] == 2 && running[1] == 3);
    bnorm_forward_args args = column((float[]){5}, y, 1);
    REQUIRE_OK(bnorm_apply_moments(&layer, &args, &total, NULL));
    REQUIRE_NEAR(y[0], 3 / sqrt(3 + 1e-5), 1e-6);
}

Test(phases, only_the_update_moves_the_running_statistics) {
    float running[] = {5, 6}, x[] = {1, 3}, y[2];
    bnorm_layer layer = tracking(running);
    bnorm_forward_args args = column(x, y, 2);
    bnorm_moments moments;
    REQUIRE_OK(bnorm_compute_moments(&layer, &args, &moments, NULL));
    REQUIRE_OK(bnorm_apply_moments(&layer, &args, &moments, NULL));
    REQUIRE_OK(bnorm_update_running(&layer, &(bnorm_moments){0}));
    REQUIRE_STATUS(bnorm_update_running(&layer, &(bnorm_moments){2, NAN, NAN}), BNORM_NONFINITE);
    cr_assert(running[0] == 5 && running[1] == 6);
}

Test(phases, an_empty_part_gets_the_statistics_of_every_channel) {
    enum { CHANNELS = 1031 };
    static bnorm_moments moments[CHANNELS];
    static double mean[CHANNELS], invstd[CHANNELS];
    for (size_t c = 0; c < CHANNELS; c++)
        moments[c] = (bnorm_moments){4, (double)c, 4.0 * (double)c};
    bnorm_layer layer = bnorm_layer_default(CHANNELS);
    layer.eps = 1;
    bnorm_forward_args empty = {{BNORM_F32, 0, CHANNELS, 1}, .mean = mean, .invstd = invstd};
    REQUIRE_OK(bnorm_apply_moments(&layer, &empty, moments, NULL));
    for (size_t c = 0; c < CHANNELS; c++) {
        REQUIRE_NEAR(mean[c], (double)c, 0);
        REQUIRE_NEAR(invstd[c] * sqrt((double)c + 1), 1, 2e-6);
    }
}

Test(phases, each_call_writes_its_own_outputs_only) {
    const float x[] = {1, 3}, dy[] = {2, 7};
    const double mean = 2, invstd = 0.5;
    float dx[] = {9, 9}, dweight = 9, dbias = 9;
    bnorm_layer layer = bnorm_layer_default(1);
    bnorm_backward_args args = {{BNORM_F32, 2, 1, 1}, x, dy, &mean, &invstd, dx, &dweight,
                                .dbias = &dbias};
    bnorm_sums sums = {9, 9};
    REQUIRE_OK(bnorm_gradient_sums(&layer, &args, &sums, NULL));
    cr_assert(sums.gradient == 9 && sums.gradient_by_xhat == 2.5 && dbias == 9 && dweight == 2.5);
    cr_assert(dx[0] == 9 && dx[1] == 9);

    dweight = dbias = -1;
    REQUIRE_OK(bnorm_gradient_apply(&layer, &args, &(bnorm_sums){8, 16}, 8, NULL));
    cr_assert(dx[0] == 1 && dx[1] == 2.5 && dweight == -1 && dbias == -1);

    args.shape.outer = 0;
    REQUIRE_OK(bnorm_gradient_sums(&layer, &args, &sums, NULL));
    cr_assert(sums.gradient == 0 && sums.gradient_by_xhat == 0 && dbias == 0 && dweight == 0);
}

/* The batch {1, 5} has mean 3, variance 4 and unbiased variance 8. */
Test(conventions, worked_by_hand) {
    static const struct {
        bnorm_convention convention;
        double momentum;
        uint64_t batches;
        float mean, variance;
    } cases[] = {{BNORM_PYTORCH, 0.25, 9, 6, 14},   {BNORM_ONNX, 0.25, 9, 4, 7},
                 {BNORM_KERAS, 1, 0, 7, 16},        {BNORM_CUMULATIVE, 0.9, 0, 3, 8},
                 {BNORM_CUMULATIVE, 0.9, 3, 6, 14}, {BNORM_CUMULATIVE, 0.9, UINT64_MAX, 7, 16}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        float running[] = {7, 16}, y[2];
        bnorm_layer layer = tracking(running);
        layer.convention = cases[i].convention;
        layer.momentum = cases[i].momentum;
        layer.batches_tracked = cases[i].batches;
        bnorm_forward_args args = column((float[]){1, 5}, y, 2);
        REQUIRE_OK(bnorm_forward_train(&layer, &args, NULL));
        REQUIRE_NEAR(running[0], cases[i].mean, 0);
        REQUIRE_NEAR(running[1], cases[i].variance, 0);
        cr_assert_eq(layer.batches_tracked, cases[i].batches, "the caller keeps the counter");
    }
}

Test(conventions, the_cumulative_average_weighs_all_batches_alike) {
    float running[] = {7, 16}, y[2];
    bnorm_layer layer = tracking(running);
    layer.convention = BNORM_CUMULATIVE;
    for (; layer.batches_tracked < 10; layer.batches_tracked++) {
        bnorm_forward_args args = column((float[]){0, 2 * (float)layer.batches_tracked}, y, 2);
        REQUIRE_OK(bnorm_forward_train(&layer, &args, NULL));
    }
    REQUIRE_NEAR(running[0], 4.5, 2e-6);
    REQUIRE_NEAR(running[1], 57, 2e-5);
}

/* Running statistics of {0, 2} at three parts to one with the batch {9} are those of the union
 * {0, 0, 0, 2, 2, 2, 9, 9}: mean 3, variance 12.75. */
Test(adaptation, pools_as_the_union_of_the_data_would) {
    float running[] = {1, 1}, y[1];
    bnorm_layer layer = tracking(running);
    bnorm_forward_args args = column((float[]){9}, y, 1);
    REQUIRE_OK(bnorm_forward_adapt(&layer, &args, 0.25, NULL));
    REQUIRE_NEAR(y[0], 6 / sqrt(12.75 + 1e-5), 1e-6);
    REQUIRE_OK(bnorm_forward_adapt(&layer, &args, 0, NULL));
    REQUIRE_NEAR(y[0], 8 / sqrt(1 + 1e-5), 1e-6);
    REQUIRE_OK(bnorm_forward_adapt(&layer, &args, 1, NULL));
    cr_assert(y[0] == 0 && running[0] == 1 && running[1] == 1);
}

Test(adaptation, gives_notice_of_a_nonfinite_batch) {
    float running[] = {1, 1}, y[2];
    bnorm_layer layer = tracking(running);
    bnorm_forward_args args = column((float[]){9, NAN}, y, 2);
    REQUIRE_STATUS(bnorm_forward_adapt(&layer, &args, 0.25, NULL), BNORM_NONFINITE);
    cr_assert(isnan(y[0]) && isnan(y[1]) && running[0] == 1 && running[1] == 1);
}
