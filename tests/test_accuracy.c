/* Inputs chosen to break the error bounds. */
#include "hard_inputs.h"
#include "support.h"

static void require_hard_inputs(bool planes) {
    for (size_t i = 0; i < COUNT(hard_inputs); i++) {
        size_t count = hard_inputs[i].count;
        count = scaled(count, count > 4096 ? count / 32 : count);
        trial t = hard_trial(&hard_inputs[i], count, planes);
        if (count > 4096) t.sample = 3; /* the channels are all alike */
        fixture f;
        open_hard_input(&f, t);
        require_fixture(&f);
        if (t.method == EVAL) {
            f.trial.method = PREPARED;
            require_fixture(&f);
        }
        fixture_close(&f);
    }
}

Test(accuracy, hard_inputs_as_rows) { require_hard_inputs(false); }
Test(accuracy, hard_inputs_as_planes) { require_hard_inputs(true); }

/* A tiny eps hides no error in the variance. */
static void require_patterns(bnorm_dtype dtype) {
    need_dtype(dtype);
    static const double offsets[] = {0, 100.1, -1e4, 1.6e7};
    const bnorm_shape shapes[] = {{dtype, 2, 17, 1},  {dtype, 67, 17, 1}, {dtype, 4099, 2, 1},
                                  {dtype, 131, 3, 7}, {dtype, 7, 2, 200}, {dtype, 1, 1, 9001}};
    uint64_t seed = 0;
    for (pattern p = NORMAL; p < PATTERN_COUNT; p++) {
        for (size_t i = 0; i < COUNT(offsets) * COUNT(shapes); i += scaled(1, 5), seed++) {
            recipe r = {.pattern = p, .offset = offsets[i / COUNT(shapes)], .spread = 1};
            require_trial((trial){.shape = shapes[i % COUNT(shapes)],
                                  .recipe = &r,
                                  .seed = seed,
                                  .difficulty = AWKWARD,
                                  .eps = seed % 5 ? 1e-30 : 0,
                                  .method = seed % 7 ? TRAIN : PHASES});
        }
    }
}

Test(accuracy, patterns_f32) { require_patterns(BNORM_F32); }
Test(accuracy, patterns_f64) { require_patterns(BNORM_F64); }
Test(accuracy, patterns_f16) { require_patterns(BNORM_F16); }
Test(accuracy, patterns_bf16) { require_patterns(BNORM_BF16); }

/* Calls `fill` on each channel of long rows, folded rows, short planes and long planes. */
static void require_long_channels(void (*fill)(fixture *, size_t channel, size_t count)) {
    static const recipe plain = {.spread = 1};
    static const size_t shapes[][3] = {{8191, 32, 1}, {30011, 7, 1}, {1499, 14, 9}, {1, 14, 16381}};
    for (size_t i = 0; i < COUNT(shapes); i += scaled(1, 3)) {
        bnorm_shape shape = {BNORM_F32, shapes[i][0], shapes[i][1], shapes[i][2]};
        fixture f;
        fixture_open(&f, &(trial){.shape = shape, .recipe = &plain, .eps = 1e-20});
        for (size_t c = 0; c < shape.channels; c++) fill(&f, c, shape.outer * shape.inner);
        require_fixture(&f);
        fixture_close(&f);
    }
}

/* A centre taken from the first values is far from all the others. */
static void fill_with_late_level(fixture *f, size_t channel, size_t count) {
    size_t first = (size_t)4 << channel % 8;
    double level = 1.1 + 0.137 * (double)channel;
    for (size_t i = 0; i < count; i++) set_value(f, X, channel, i, i < first ? 0 : level);
}

Test(accuracy, a_level_that_changes_after_the_first_values) {
    require_long_channels(fill_with_late_level);
}

/* The worst case of a sum in f32: after a term of 1, each that is just under half its last bit is
 * lost whole. The channels differ in how many terms it takes to make one of those. */
static void fill_with_absorbed_terms(fixture *f, size_t channel, size_t count) {
    double term = ldexp(0.99, -24 - (int)(channel % 7));
    size_t spike = channel / 7 * count / 5;
    for (size_t i = 0; i < count; i++) {
        set_value(f, X, channel, i, i == spike ? 1 : i % 3 == 0 ? sqrt(term) : -sqrt(term));
        set_value(f, DY, channel, i, i == spike ? 1 : term);
    }
}

Test(accuracy, small_terms_after_a_large_one) { require_long_channels(fill_with_absorbed_terms); }

Test(accuracy, a_negative_running_variance_that_eps_barely_outweighs) {
    for (unsigned i = 0; i < 4; i++) {
        fixture f;
        fixture_open(&f, &(trial){.shape = shape_as(i % 2, BNORM_F32, 70, 3),
                                  .method = i / 2 ? EVAL : PREPARED});
        set_channel(&f, OLD_VAR, 1, -0.9999 * f.layer.eps);
        set_channel(&f, WEIGHT, 1, 1);
        require_fixture(&f);
        fixture_close(&f);
    }
}

/* Every combination of sizes whose products, squares or reciprocals leave the range of f32. */
Test(accuracy, sums_and_coefficients_beyond_f32) {
    static const double spreads[] = {1e-43, 1e-37, 1e-22, 1e-12, 1, 1e12, 1e19, 1e30, 1e38};
    static const double sizes[] = {1e-42, 1e-30, 1e-15, 1, 1e15, 1e30, 1e38};
    static const double epsilons[] = {1e-5, 1e-100, 1e60};
    uint64_t seed = 0;
    for (size_t s = 0; s < COUNT(spreads); s++) {
        for (size_t i = 0; i < COUNT(sizes) * COUNT(sizes) * COUNT(epsilons); i += scaled(1, 4)) {
            recipe r = {.offset = seed % 3 ? spreads[s] : 0, .spread = spreads[s]};
            r.weight = r.bias = sizes[i % COUNT(sizes)];
            r.gradient = sizes[i / COUNT(sizes) % COUNT(sizes)];
            trial t = {.recipe = &r, .difficulty = EXTREME, .seed = seed++};
            t.in_place = seed % 5 == 0;
            t.eps = epsilons[i / COUNT(sizes) / COUNT(sizes)];
            for (unsigned k = 0; k < 4; k++) {
                t.shape = shape_as(k % 2, BNORM_F32, 70, 2);
                t.method = k / 2 ? EVAL : TRAIN;
                require_trial(t);
            }
        }
    }
}

static void require_extremes(bnorm_dtype dtype) {
    need_dtype(dtype);
    static const double epsilons[] = {0, 0, 1e-12, 1e-45, 1e-100, 1e30};
    for (uint64_t seed = 0; seed < scaled(1500, 150); seed++) {
        trial t = random_trial(seed, dtype, 1500);
        t.difficulty = seed % 4 ? EXTREME : NONFINITE;
        t.eps = epsilons[seed % COUNT(epsilons)];
        require_trial(t);
    }
}

Test(accuracy, extreme_channels_among_tame_ones_f32) { require_extremes(BNORM_F32); }
Test(accuracy, extreme_channels_among_tame_ones_f64) { require_extremes(BNORM_F64); }
Test(accuracy, extreme_channels_among_tame_ones_f16) { require_extremes(BNORM_F16); }
Test(accuracy, extreme_channels_among_tame_ones_bf16) { require_extremes(BNORM_BF16); }

/* The weights make products that are exact in f32 and that land on, below and above ties, overflow,
 * and become subnormal: so the bits of y are those of one rounding to nearest even. */
static void require_every_value(bnorm_dtype dtype) {
    need_dtype(dtype);
    enum { VALUES = 65536 };
    static const float weights[] = {1, 1.5F, -1.125F, 0.25F, 3};
    static uint16_t x[VALUES], y[VALUES];
    for (size_t i = 0; i < VALUES; i++) x[i] = (uint16_t)i;
    float mean[16] = {0}, variance[16], weight[16];
    FOR_EACH_ISA(isa) {
        for (size_t k = 0; k < 2 * COUNT(weights); k++) {
            for (size_t c = 0; c < 16; c++) variance[c] = 1, weight[c] = weights[k / 2];
            bnorm_layer layer = {16, weight, NULL, mean, variance, .eps = 0};
            bnorm_forward_args args = {shape_as(k % 2, dtype, VALUES / 16, 16), .x = x, .y = y};
            REQUIRE_OK(bnorm_forward_eval(&layer, &args, &(bnorm_context){.isa = isa}));
            for (size_t i = 0; i < VALUES; i++) {
                uint16_t rounded;
                store_number(dtype, &rounded, 0, load_number(dtype, x, i) * weight[0]);
                double actual = load_number(dtype, y, i),
                       expected = load_number(dtype, &rounded, 0);
                REQUIRE(isnan(expected) ? isnan(actual) : actual == expected,
                        "%s: %#zx times %g gave %#x, not %#x", bnorm_isa_name(isa), i, weight[0],
                        y[i], rounded);
            }
        }
    }
}

Test(accuracy, every_f16_value) { require_every_value(BNORM_F16); }
Test(accuracy, every_bf16_value) { require_every_value(BNORM_BF16); }

/* The oracle's own conversions, against the formats' definitions. */
Test(accuracy, known_16_bit_patterns) {
    static const struct {
        bnorm_dtype dtype;
        uint16_t bits;
        double value;
    } known[] = {{BNORM_F16, 0x3c00, 1},          {BNORM_F16, 0xc001, -2.001953125},
                 {BNORM_F16, 0x0001, 0x1p-24},    {BNORM_F16, 0x7bff, 65504},
                 {BNORM_F16, 0xfc00, -INFINITY},  {BNORM_BF16, 0x3f80, 1},
                 {BNORM_BF16, 0xc049, -3.140625}, {BNORM_BF16, 0x0001, 0x1p-133},
                 {BNORM_BF16, 0x7f80, INFINITY}};
    for (size_t i = 0; i < COUNT(known); i++) {
        uint16_t bits;
        store_number(known[i].dtype, &bits, 0, known[i].value);
        cr_assert_eq(bits, known[i].bits);
        cr_assert_eq(load_number(known[i].dtype, &bits, 0), known[i].value);
    }
}

static double loss(fixture *f) {
    fixture_run(f, BNORM_ISA_SCALAR);
    double sum = 0;
    for (size_t c = 0; c < 2; c++) {
        for (size_t i = 0; i < 6; i++) sum += get_value(f, Y, c, i) * get_value(f, DY, c, i);
    }
    return sum;
}

/* This owes nothing to the oracle's formulas for the gradients. */
Test(accuracy, gradients_match_finite_differences) {
    need_dtype(BNORM_F64);
    static const role pairs[][2] = {
        {X, DX}, {RESIDUAL, DRESIDUAL}, {WEIGHT, DWEIGHT}, {BIAS, DBIAS}};
    const double step = 1e-6;
    for (unsigned k = 0; k < 2 * ACTIVATION_COUNT; k++) {
        fixture f;
        fixture_open(&f, &(trial){.shape = {BNORM_F64, 3, 2, 2},
                                  .method = k % 2 ? EVAL : TRAIN,
                                  .seed = k,
                                  .activation = (bnorm_activation)(k / 2),
                                  .residual = true});
        for (size_t p = 0; p < COUNT(pairs); p++) {
            role input = pairs[p][0];
            for (size_t n = 0; n < (input < WEIGHT ? 12 : 2); n++) {
                double value = get_value(&f, input, n % 2, n / 2);
                set_value(&f, input, n % 2, n / 2, value + step);
                double rise = loss(&f);
                set_value(&f, input, n % 2, n / 2, value - step);
                rise -= loss(&f);
                set_value(&f, input, n % 2, n / 2, value);
                fixture_run(&f, BNORM_ISA_SCALAR);
                REQUIRE_NEAR(get_value(&f, pairs[p][1], n % 2, n / 2), rise / (2 * step), 1e-7);
            }
        }
        fixture_close(&f);
    }
}
