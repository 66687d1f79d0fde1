/* The methods of bnorm_online.h on wrong arguments, and on values that are not finite. */
#include "online.h"
#include "support.h"

enum { CHANNELS = 9, BAD_CHANNEL = 4 };

static uint64_t hash_of_all(const stream *s) {
    uint64_t hash = tensor_hash(&s->saved, tensor_hash(&s->state, 0));
    for (int which = 0; which < STREAM_ARRAYS; which++)
        hash = tensor_hash(&s->tensors[which], hash);
    return hash;
}

static bnorm_status forward(stream *s) {
    return bnorm_online_forward_train(&s->layer, &s->forward, &s->context);
}

static bnorm_status backward(stream *s) {
    return bnorm_online_backward(&s->layer, &s->backward, &s->context);
}

static bnorm_status eval(stream *s) {
    return bnorm_online_forward_eval(&s->layer, &s->forward, &s->context);
}

static bnorm_status end_batch(stream *s) {
    return bnorm_online_end_batch(&s->layer, s->backward.dweight, s->backward.dbias);
}

static bnorm_status reset(stream *s) { return bnorm_online_reset(&s->layer); }

/* ---- Errors ---------------------------------------------------------------------------------- */

static bnorm_status (*const calls[])(stream *) = {forward, eval, backward, end_batch, reset};
enum { TRAINING = 1, FORWARDS = 3, BACKWARD = 4, WITH_TENSORS = 7, END_BATCH = 8, ALL = 31 };

static void open_trained(stream *s, size_t variant) {
    stream_open(
        s, &(stream_trial){variant, .shape = {nth_dtype(0), 4, CHANNELS, 3}, .workspace = true},
        BNORM_ISA_BEST);
    REQUIRE_OK(forward(s));
    REQUIRE_OK(backward(s));
}

static void require_error(stream *s, unsigned which, bnorm_status expected, const char *change) {
    const uint64_t before = hash_of_all(s);
    for (size_t i = 0; i < COUNT(calls); i++) {
        if (!(which >> i & 1)) continue;
        const bnorm_status status = calls[i](s);
        REQUIRE(status == expected, "call %d gave %d after %s", (int)i, status, change);
        REQUIRE(hash_of_all(s) == before, "call %d wrote after %s", (int)i, change);
    }
}

/* After `change` to a stream `s` that works, these calls fail with `status` and write nothing. */
#define REFUSED(variant, which, status, change)                                                    \
    do {                                                                                           \
        stream s;                                                                                  \
        open_trained(&s, variant);                                                                 \
        (change);                                                                                  \
        require_error(&s, which, status, #change);                                                 \
        stream_close(&s);                                                                          \
    } while (0)

static void *nudged(const void *pointer) { return (char *)pointer + 1; }

/* NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange): that is the input under test */
Test(online_errors, a_wrong_layer) {
    for (size_t v = 0; v < ONLINE_METHODS; v++) {
        REFUSED(v, ALL, BNORM_ERROR_METHOD, s.layer.method = (bnorm_online_method)ONLINE_METHODS);
        REFUSED(v, ALL, BNORM_ERROR_EPS, s.layer.eps = 0);
        REFUSED(v, ALL, BNORM_ERROR_EPS, s.layer.eps = NAN);
        REFUSED(v, ALL, BNORM_ERROR_EPS, s.layer.eps = INFINITY);
        REFUSED(v, ALL, BNORM_ERROR_PARAM_DTYPE, s.layer.param_dtype = BNORM_F16);
        REFUSED(v, ALL, BNORM_ERROR_SIZE, s.layer.channels = SIZE_MAX / 64);
        REFUSED(v, ALL, BNORM_ERROR_ALIGNMENT, s.layer.weight = nudged(s.layer.weight));
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_CHANNELS, s.layer.channels--);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_PARAM_DTYPE, s.layer.param_dtype ^= 1);
        if (v == BNORM_FILTER_RESPONSE_NORM) continue;
        REFUSED(v, ALL, BNORM_ERROR_NULL, s.layer.state = NULL);
        REFUSED(v, ALL, BNORM_ERROR_ALIGNMENT, s.layer.state = nudged(s.layer.state));
        REFUSED(v, TRAINING | BACKWARD | END_BATCH, BNORM_ERROR_OVERLAP,
                s.layer.bias = s.layer.state);
    }
}

Test(online_errors, a_setting_out_of_range) {
    const bnorm_status status = BNORM_ERROR_SETTING;
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.forward_decay = 1.01);
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.backward_decay = NAN);
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.guard = (bnorm_guard)3);
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.limit = 0);
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.scaling_eps = 0);
    REFUSED(BNORM_ONLINE_NORM, ALL, status, s.layer.online.scaling_eps = INFINITY);
    REFUSED(BNORM_DELAYED_BATCH_NORM, ALL, status, s.layer.delayed.decay = -0.1);
    REFUSED(BNORM_BATCH_RENORM, ALL, status, s.layer.renorm.momentum = 2);
    REFUSED(BNORM_BATCH_RENORM, ALL, status, s.layer.renorm.rmax = 0.9);
    REFUSED(BNORM_BATCH_RENORM, ALL, status, s.layer.renorm.dmax = NAN);
    REFUSED(BNORM_STREAMING_NORM, ALL, status, s.layer.streaming.statistics.current = -1);
    REFUSED(BNORM_STREAMING_NORM, ALL, status, s.layer.streaming.gradients.decay = 1.5);
}

Test(online_errors, wrong_arguments) {
    for (size_t v = 0; v < ONLINE_METHODS; v++) {
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_NULL, s.forward.x = s.backward.x = NULL);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_NULL, s.backward.dy = s.forward.y = NULL);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_SAMPLES, s.forward.samples = s.backward.samples = 3);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_SAMPLES, s.forward.samples = s.backward.samples = 8);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_WORKSPACE, s.context.workspace_size--);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_ISA, s.context.isa = (bnorm_isa)99);
        REFUSED(v, WITH_TENSORS, BNORM_ERROR_ALIGNMENT,
                s.backward.saved = s.forward.saved = nudged(s.forward.saved));
        REFUSED(v, FORWARDS, BNORM_ERROR_SIZE, s.forward.shape.outer = SIZE_MAX / 4);
        REFUSED(v, FORWARDS, BNORM_ERROR_OVERLAP, s.forward.saved = s.forward.y);
        REFUSED(v, FORWARDS, BNORM_ERROR_OVERLAP, s.forward.y = tensor_row(s.tensors, 1));
        REFUSED(v, BACKWARD, BNORM_ERROR_OVERLAP, s.backward.dx = s.tensors[STREAM_X].data);
        REFUSED(v, BACKWARD, BNORM_ERROR_OVERLAP, s.backward.dthreshold = s.saved.data);
        REFUSED(v, BACKWARD | END_BATCH, BNORM_ERROR_OVERLAP,
                s.backward.dweight = s.backward.dbias);
    }
}

Test(online_errors, backward_takes_only_what_a_forward_like_it_saved) {
    for (size_t v = 0; v < ONLINE_METHODS; v++) {
        REFUSED(v, BACKWARD, BNORM_ERROR_NULL, s.backward.saved = NULL);
        REFUSED(v, BACKWARD, BNORM_ERROR_SAVED, memset(s.saved.data, 0, s.saved.bytes));
        REFUSED(v, BACKWARD, BNORM_ERROR_SAVED, s.backward.samples = 2);
        REFUSED(v, BACKWARD, BNORM_ERROR_SAVED, s.backward.shape.inner = 2);
    }
    REFUSED(BNORM_ONLINE_NORM, BACKWARD, BNORM_ERROR_SAVED,
            s.layer.online.guard = BNORM_GUARD_NONE);
    REFUSED(BNORM_ONLINE_NORM, BACKWARD, BNORM_ERROR_SAVED, s.layer.method = BNORM_BATCH_RENORM);
}

Test(online_errors, batch_statistics_need_several_values_and_eval_needs_some) {
    for (size_t v = BNORM_BATCH_RENORM; v <= BNORM_STREAMING_NORM; v++)
        REFUSED(v, TRAINING, BNORM_ERROR_ONE_VALUE,
                s.forward.shape.outer = s.forward.shape.inner = 1);
    REFUSED(BNORM_STREAMING_NORM, FORWARDS & ~TRAINING, BNORM_ERROR_UNTRAINED, reset(&s));
}

Test(online_errors, null_structs_and_invalid_sizes) {
    bnorm_online_layer layer = bnorm_online_default(BNORM_FILTER_RESPONSE_NORM, 3);
    const bnorm_shape shape = {BNORM_F32, 4, 3, 2}, huge = {BNORM_F16, PTRDIFF_MAX / 13, 3, 2};
    REQUIRE_STATUS(bnorm_online_forward_train(&layer, NULL, NULL), BNORM_ERROR_NULL);
    REQUIRE_STATUS(bnorm_online_backward(&layer, NULL, NULL), BNORM_ERROR_NULL);
    REQUIRE_STATUS(bnorm_online_forward_eval(NULL, &(bnorm_online_forward_args){0}, NULL),
                   BNORM_ERROR_NULL);
    REQUIRE_STATUS(bnorm_online_reset(NULL), BNORM_ERROR_NULL);
    REQUIRE_STATUS(bnorm_online_end_batch(NULL, NULL, NULL), BNORM_ERROR_NULL);
    REQUIRE_STATUS(bnorm_renorm_schedule(NULL, 0), BNORM_ERROR_NULL);
    cr_expect_eq(bnorm_online_state_size(NULL), 0);
    cr_expect_eq(bnorm_online_workspace_size(NULL, 1), 0);
    cr_expect_eq(bnorm_online_saved_size(&layer, NULL, 0), 0);
    cr_expect_eq(bnorm_online_saved_size(&layer, &shape, 3), 0);
    cr_expect_eq(bnorm_online_saved_size(&layer, &huge, 0), 0);
    for (bnorm_status status = BNORM_ERROR_UNTRAINED; status <= BNORM_ERROR_METHOD; status++)
        cr_expect_str_neq(bnorm_status_string(status), bnorm_status_string((bnorm_status)-1000));
}
/* NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange) */

/* ---- Sizes ----------------------------------------------------------------------------------- */

Test(online_sizes, the_state_is_a_few_rows_and_rows_of_samples_save_no_more_than_one) {
    static const size_t bytes_per_channel[ONLINE_METHODS] = {20, 56, 8, 96, 0};
    const bnorm_shape one = {BNORM_F32, 1, 100, 1}, many = {BNORM_F32, 100000, 100, 1};
    for (size_t v = 0; v < ONLINE_METHODS; v++) {
        const bnorm_online_layer layer = bnorm_online_default((bnorm_online_method)v, 100);
        cr_expect_eq(bnorm_online_state_size(&layer), 100 * bytes_per_channel[v]);
        cr_expect_eq(bnorm_online_saved_size(&layer, &many, 0),
                     bnorm_online_saved_size(&layer, &one, 0));
    }
}

Test(online_sizes, an_empty_batch_leaves_the_state_and_gives_gradients_of_zero) {
    for (size_t v = 0; v < ONLINE_VARIANTS; v++) {
        stream s;
        open_trained(&s, v);
        REQUIRE_OK(end_batch(&s));
        const uint64_t state = tensor_hash(&s.state, 0);
        s.forward.shape.outer = s.backward.shape.outer = 0;
        s.forward.x = s.backward.x = s.backward.dy = s.forward.y = s.backward.dx = NULL;
        REQUIRE_OK(forward(&s));
        REQUIRE_OK(backward(&s));
        REQUIRE_OK(end_batch(&s));
        cr_expect_eq(tensor_hash(&s.state, 0), state);
        for (int which = STREAM_DWEIGHT; which < STREAM_ARRAYS; which++)
            REQUIRE_NEAR(load_number(s.layer.param_dtype, s.tensors[which].data, 2), 0, 0);
        stream_close(&s);
    }
}

/* ---- Values that are not finite -------------------------------------------------------------- */

typedef struct fault {
    stream_array tensor;
    double value;
} fault;

/* Whether a row of the state can depend on dy. The others must not notice a fault in it. */
static bool follows_dy(const stream *s, size_t row) {
    switch (s->layer.method) {
    case BNORM_ONLINE_NORM: return row >= 3;
    case BNORM_STREAMING_NORM: return row >= 6;
    default: return s->layer.method == BNORM_DELAYED_BATCH_NORM;
    }
}

/* Two streams take one step in common. One then goes on with a fault, and the other without. */
static void require_state_kept(const stream_trial *t, bnorm_isa isa, fault f) {
    stream s, clean;
    stream_open(&s, t, isa);
    stream_open(&clean, t, isa);
    for (int step = 0; step < 3; step++) {
        REQUIRE_OK(forward(step ? &clean : &s));
        REQUIRE_OK(backward(step ? &clean : &s));
    }
    double before[12] = {0};
    for (size_t row = 0; row < stream_state_rows(&s); row++)
        before[row] = stream_state(&s, row, BAD_CHANNEL);
    store_number(t->shape.dtype, s.tensors[f.tensor].data, BAD_CHANNEL * t->shape.inner, f.value);
    const bnorm_status statuses[] = {forward(&s), backward(&s)};
    REQUIRE(statuses[0] >= 0 && statuses[1] >= 0, "an error");
    const bool unnoticed = f.tensor == STREAM_DY && t->variant == BNORM_BATCH_RENORM;
    REQUIRE((statuses[0] + statuses[1] == BNORM_OK) == unnoticed, "variant %d: statuses %d and %d",
            (int)t->variant, statuses[0], statuses[1]);

    /* Layer scaling spreads a fault over the sample's gradients. */
    const bool spreads = s.layer.online.guard == BNORM_GUARD_LAYER_SCALING;
    for (size_t row = 0; row < stream_state_rows(&s); row++) {
        const bool kept = f.tensor == STREAM_X || follows_dy(&s, row);
        const double actual = stream_state(&s, row, BAD_CHANNEL);
        const double expected = kept ? before[row] : stream_state(&clean, row, BAD_CHANNEL);
        REQUIRE(fabs(actual - expected) <= 1e-6 * (1 + fabs(expected)),
                "variant %d on %s: row %d is %g, not %g", (int)t->variant, bnorm_isa_name(isa),
                (int)row, actual, expected);
        if (!(spreads && follows_dy(&s, row)))
            REQUIRE_NEAR(stream_state(&s, row, 5), stream_state(&clean, row, 5), 0);
    }
    report r = {0};
    stream_draw(&s);
    REQUIRE(stream_step_passes(&s, true, &r), "%s", r.failure);
    stream_close(&s);
    stream_close(&clean);
}

Test(online_faults, a_channel_keeps_its_state_and_the_others_go_on) {
    static const fault faults[] = {
        {STREAM_X, NAN}, {STREAM_X, INFINITY}, {STREAM_X, -INFINITY}, {STREAM_DY, NAN}};
    static const size_t extents[][2] = {{1, 1}, {1, 21}, {5, 1}};
    for (size_t i = 0; i < ONLINE_VARIANTS * COUNT(extents) * COUNT(faults); i++) {
        const size_t variant = i % ONLINE_VARIANTS, *extent = extents[i % COUNT(extents)];
        const bool batched = variant == BNORM_BATCH_RENORM || variant == BNORM_STREAMING_NORM;
        if (variant == BNORM_FILTER_RESPONSE_NORM || (batched && extent[0] == extent[1])) continue;
        FOR_EACH_DTYPE(dtype) {
            /* Without parameters z stays inside the clamp, which would cut a fault in dy off. */
            const stream_trial t = {
                variant, {dtype, extent[0], CHANNELS, extent[1]}, .samples = 1, .no_params = true};
            FOR_EACH_ISA(isa) require_state_kept(&t, isa, faults[i % COUNT(faults)]);
        }
    }
}

Test(online_faults, a_finite_value_too_large_for_the_state_is_passed_over) {
    if (!dtype_is_built(BNORM_F32)) cr_skip_test("the value is chosen for f32");
    for (size_t i = 0; i < 4; i++) {
        const stream_trial t = {i / 2, .shape = {BNORM_F32, 1, CHANNELS, i % 2 ? 21 : 1}};
        FOR_EACH_ISA(isa) require_state_kept(&t, isa, (fault){STREAM_X, 1e30});
    }
}

Test(online_faults, a_nan_shows_in_y_and_in_eval_is_no_notice) {
    for (size_t i = 0; i < 2 * (size_t)ONLINE_VARIANTS; i++) {
        FOR_EACH_ISA(isa) {
            stream s;
            stream_open(&s,
                        &(stream_trial){i / 2, .shape = {nth_dtype(i), 2, CHANNELS, i % 2 ? 9 : 1}},
                        isa);
            const bnorm_dtype dtype = s.trial.shape.dtype;
            REQUIRE_OK(forward(&s));
            store_number(dtype, s.tensors[STREAM_X].data, 0, NAN);
            REQUIRE_OK(eval(&s));
            REQUIRE_OK(backward(&s));
            REQUIRE(isnan(load_number(dtype, s.forward.y, 0)), "case %d in eval", (int)i);
            REQUIRE(forward(&s) >= 0 && isnan(load_number(dtype, s.forward.y, 0)), "case %d",
                    (int)i);
            stream_close(&s);
        }
    }
}

Test(online_faults, a_delayed_batch_whose_terms_overflow_keeps_the_old_ones) {
    stream s;
    open_trained(&s, BNORM_DELAYED_BATCH_NORM);
    store_number(s.layer.param_dtype, s.tensors[STREAM_WEIGHT].data, BAD_CHANNEL, INFINITY);
    REQUIRE_STATUS(end_batch(&s), BNORM_NONFINITE);
    for (size_t row = 0; row < stream_state_rows(&s); row++)
        REQUIRE_NEAR(stream_state(&s, row, BAD_CHANNEL), row == 1, 0);
    cr_expect_neq(stream_state(&s, 1, 0), 1);
    stream_close(&s);
}
