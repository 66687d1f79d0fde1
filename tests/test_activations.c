/* y = activation(bn(x) + residual), and its gradients. */
#include "activation.h"
#include "support.h"

Test(activations, each_with_and_without_a_residual_by_every_method) {
    uint64_t seed = 0;
    FOR_EACH_DTYPE(dtype) {
        const bnorm_shape shapes[] = {{dtype, 9, 35, 1}, {dtype, 5, 7, 9}, {dtype, 2, 2, 1100}};
        for (unsigned i = 0; i < 2 * ACTIVATION_COUNT * METHOD_COUNT; i++, seed++) {
            trial t = {.activation = (bnorm_activation)(i % ACTIVATION_COUNT), .seed = seed};
            t.method = (method)(i / ACTIVATION_COUNT / 2);
            t.residual = i / ACTIVATION_COUNT % 2;
            t.in_place = seed % 4 == 0, t.on_branch = seed % 8 == 0;
            for (size_t k = 0; k < scaled(COUNT(shapes), 1); k++) {
                t.shape = shapes[(seed + k) % COUNT(shapes)];
                require_trial(t);
            }
        }
    }
}

/* A frozen layer of one channel that passes z on unchanged, with dy = 1. */
static void open_identity(fixture *f, bnorm_shape shape, bnorm_activation activation) {
    static const recipe any = {.spread = 1};
    fixture_open(f, &(trial){.shape = shape,
                             .method = EVAL,
                             .activation = activation,
                             .recipe = &any,
                             .omit = 1U << WEIGHT | 1U << BIAS});
    f->layer.eps = 0;
    set_channel(f, OLD_MEAN, 0, 0);
    set_channel(f, OLD_VAR, 0, 1);
    set_channel(f, DY, 0, 1);
}

Test(activations, over_their_whole_curve) {
    size_t count = scaled(20000, 1000);
    for (unsigned k = 0; k < 4 * ACTIVATION_COUNT; k++) {
        fixture f;
        open_identity(&f, shape_as(true, nth_dtype(k % 2), count, 1), (bnorm_activation)(k / 4));
        double reach = k / 2 % 2 ? 800 : 10;
        for (size_t i = 0; i < count; i++)
            set_value(&f, X, 0, i, reach * (2.0 * (double)i / (double)count - 1));
        require_fixture(&f);
        fixture_close(&f);
    }
}

Test(activations, at_huge_and_infinite_inputs) {
    FOR_EACH_DTYPE(dtype) {
        const double sizes[] = {
            88, 89, 104, 710, 6e4, 1e10, 1e20, 1e38, formats[dtype].largest, INFINITY};
        for (unsigned k = 0; k < 2 * ACTIVATION_COUNT; k++) {
            fixture f;
            open_identity(&f, shape_as(k % 2, dtype, 8 * COUNT(sizes), 1),
                          (bnorm_activation)(k / 2));
            f.trial.difficulty = NONFINITE;
            for (size_t i = 0; i < 8 * COUNT(sizes); i++)
                set_value(&f, X, 0, i, (i % 2 ? -1 : 1) * sizes[i / 2 % COUNT(sizes)]);
            require_fixture(&f);
            FOR_EACH_ISA(isa) {
                fixture_run(&f, isa);
                for (size_t i = 0; i < 8 * COUNT(sizes); i++) {
                    double slope = slope_at(&f.layer, get_value(&f, X, 0, i));
                    REQUIRE_NEAR(get_value(&f, DX, 0, i), slope, 2e-6 + spacing_at(dtype, slope));
                }
            }
            fixture_close(&f);
        }
    }
}

/* Values and gradients from torch.nn, in float64, with its default settings (ReLU6 for the clamp).
 */
Test(activations, match_pytorch_on_and_off_their_kinks) {
    static const struct {
        bnorm_activation activation;
        double z, y, slope;
    } points[] = {
        {BNORM_RELU, 0, 0, 0},
        {BNORM_RELU, -0.0, 0, 0},
        {BNORM_CLAMP, 0, 0, 0},
        {BNORM_CLAMP, 6, 6, 0},
        {BNORM_CLAMP, 5.5, 5.5, 1},
        {BNORM_LEAKY_RELU, 0, 0, 0.01},
        {BNORM_LEAKY_RELU, -2, -0.02, 0.01},
        {BNORM_HARDSWISH, -3, 0, 0},
        {BNORM_HARDSWISH, 3, 3, 1},
        {BNORM_HARDSWISH, 1.5, 1.125, 1},
        {BNORM_SIGMOID, -1.5, 0.18242552380635635, 0.14914645207033286},
        {BNORM_TANH, -1.5, -0.9051482536448664, 0.18070663892364858},
        {BNORM_SILU, -1.5, -0.2736382857095345, -0.041294154299142946},
        {BNORM_GELU, -1.5, -0.10021080190328713, -0.1274691922299795},
    };
    FOR_EACH_DTYPE(dtype) {
        double tolerance = dtype == BNORM_F64 ? 1e-12 : 2e-6;
        for (size_t k = 0; k < 2 * COUNT(points); k++) {
            fixture f;
            open_identity(&f, shape_as(k % 2, dtype, 83, 1), points[k / 2].activation);
            set_channel(&f, X, 0, points[k / 2].z);
            double y = points[k / 2].y, slope = points[k / 2].slope;
            FOR_EACH_ISA(isa) {
                fixture_run(&f, isa);
                for (size_t i = 0; i < 83; i++) {
                    REQUIRE_NEAR(get_value(&f, Y, 0, i), y, tolerance + spacing_at(dtype, y));
                    REQUIRE_NEAR(get_value(&f, DX, 0, i), slope,
                                 tolerance + spacing_at(dtype, slope));
                }
            }
            fixture_close(&f);
        }
    }
}

/* Residuals that cancel bn(x) leave every z within a rounding error of the kink at 0. Half of the
 * channels have a gradient that needs the double path where forward did not. */
static void require_same_side(trial t, bnorm_isa isa) {
    size_t count = t.shape.outer * t.shape.inner;
    fixture f;
    fixture_open(&f, &t);
    f.layer.activation = BNORM_IDENTITY;
    for (size_t c = 0; c < t.shape.channels; c++) {
        set_channel(&f, RESIDUAL, c, 0);
        set_channel(&f, DY, c, c % 2 ? 1 : c % 4 ? 1e-37 : 1e37);
    }
    fixture_run(&f, BNORM_ISA_SCALAR);
    for (size_t c = 0; c < t.shape.channels; c++) {
        for (size_t i = 0; i < count; i++) set_value(&f, RESIDUAL, c, i, -get_value(&f, Y, c, i));
    }
    f.layer.activation = t.activation;
    f.layer.clamp_min = 0, f.layer.clamp_max = 6, f.layer.negative_slope = 0.25;
    fixture_run(&f, isa);
    REQUIRE_OK(f.status);
    for (size_t c = 0; c < t.shape.channels; c++) {
        double sum = 0, size = get_value(&f, DY, c, 0);
        for (size_t i = 0; i < count; i++) {
            double slope = slope_at(&f.layer, get_value(&f, Y, c, i));
            REQUIRE(fabs(get_value(&f, DRESIDUAL, c, i) / size - slope) < 0.01,
                    "%s, method %d, %s, seed %d: channel %zu took the other side",
                    bnorm_isa_name(isa), t.method, formats[t.shape.dtype].name, (int)t.seed, c);
            sum += slope;
        }
        if (sum * size < FLT_MAX / 2) REQUIRE_NEAR(get_value(&f, DBIAS, c, 0) / size, sum, 0.01);
    }
    fixture_close(&f);
}

Test(activations, backward_takes_the_side_of_a_kink_that_forward_took) {
    static const bnorm_activation kinked[] = {BNORM_RELU, BNORM_CLAMP, BNORM_LEAKY_RELU};
    FOR_EACH_ISA(isa) {
        /* bnorm_prepare() always computes on the best ISA. */
        size_t methods = isa == bnorm_best_isa() ? PREPARED + 1 : PREPARED;
        for (unsigned k = 0; k < 4 * COUNT(kinked) * methods; k++) {
            trial t = {.shape = shape_as(k % 2, nth_dtype(k / 2 % 2), 70, 20), .seed = k};
            t.activation = kinked[k / 4 % COUNT(kinked)];
            t.method = (method)(k / 4 / COUNT(kinked));
            t.residual = true;
            require_same_side(t, isa);
        }
    }
}
