/* bnorm-errors: the library's errors on the best ISA, for measure_errors.py to tabulate. Each
 * record is a line of JSON. That of a hard input is followed by its x, as rows of floats. */
#include "activation.h"
#include "checks.h"
#include "hard_inputs.h"

#include <stdio.h>
#include <stdlib.h>

static void judge(fixture *f, bnorm_isa isa, report *r) {
    if (fixture_passes(f, isa, r)) return;
    fprintf(stderr, "%s\n", r->failure);
    exit(EXIT_FAILURE);
}

static void measure_hard_input(const hard_input *input) {
    fixture rows, planes;
    report on_rows = {0}, on_planes = {0};
    open_hard_input(&rows, hard_trial(input, input->count, false));
    open_hard_input(&planes, hard_trial(input, input->count, true));
    judge(&rows, BNORM_ISA_BEST, &on_rows);
    judge(&planes, BNORM_ISA_BEST, &on_planes);
    printf("{\"table\": \"hard\", \"name\": \"%s\", \"shape\": [%zu, %zu], \"bias\": %g, "
           "\"training\": %d, \"errors\": [%g, %g]}\n",
           input->name, input->count, input->channels, input->recipe.bias,
           is_training(input->method), on_rows.error[Y], on_planes.error[Y]);
    fwrite(rows.tensors[X].data, 1, rows.tensors[X].bytes, stdout);
    fixture_close(&rows);
    fixture_close(&planes);
}

static void measure_shares(bnorm_isa isa, bnorm_dtype dtype) {
    report r = {0};
    for (uint64_t seed = 0; seed < 2000; seed++) {
        trial t = random_trial(seed, dtype, seed % 20 ? 10000 : 500000);
        t.difficulty = AWKWARD;
        t.activation = BNORM_IDENTITY;
        fixture f;
        fixture_open(&f, &t);
        judge(&f, isa, &r);
        fixture_close(&f);
    }
    printf("{\"table\": \"shares\", \"name\": \"%s, %s\", \"errors\": [%g, %g, %g, %g, %g]}\n",
           formats[dtype].name, bnorm_isa_name(isa), r.share[Y], r.share[RUNNING_VAR],
           r.share[DBIAS], r.share[DWEIGHT], r.share[DX]);
}

/* Through a frozen layer that passes z on unchanged. */
static void measure_activation(const char *name, bnorm_activation activation) {
    enum { POINTS = 1 << 20 };
    static float z[POINTS], y[POINTS], slope[POINTS];
    for (size_t i = 0; i < POINTS; i++) {
        z[i] = (float)sinh(10.0 * (double)i / POINTS - 5); /* to 74, and densest near 0 */
        slope[i] = 1;
    }
    bnorm_layer layer = bnorm_layer_default(1);
    layer.running_mean = &(float){0};
    layer.running_var = &(float){1};
    layer.eps = 0;
    layer.activation = activation;
    bnorm_forward_args forward = {{BNORM_F32, 1, 1, POINTS}, .x = z, .y = y};
    bnorm_backward_args backward = {forward.shape, .x = z, .dy = slope, .dx = slope};
    if (bnorm_forward_eval(&layer, &forward, NULL) || bnorm_backward_eval(&layer, &backward, NULL))
        exit(EXIT_FAILURE);
    double in_value = 0, in_slope = 0;
    for (size_t i = 0; i < POINTS; i++) {
        double exact = activate(&layer, z[i]);
        in_value = fmax(in_value, fabs(y[i] - exact) / (1 + fabs(exact)));
        in_slope = fmax(in_slope, fabs(slope[i] - slope_at(&layer, z[i])));
    }
    printf("{\"table\": \"activations\", \"name\": \"%s\", \"errors\": [%g, %g, %g]}\n", name,
           largest_slope(&layer), in_value, in_slope);
}

int main(void) {
    static const char *const activations[ACTIVATION_COUNT] = {
        "", "ReLU", "clamp", "leaky ReLU", "hard-swish", "sigmoid", "tanh", "SiLU", "GELU"};
    for (size_t i = 0; i < COUNT(hard_inputs); i++) measure_hard_input(&hard_inputs[i]);
    for (bnorm_dtype dtype = BNORM_F32; dtype <= BNORM_F64; dtype++) {
        measure_shares(bnorm_best_isa(), dtype);
        measure_shares(BNORM_ISA_SCALAR, dtype);
    }
    for (bnorm_activation a = BNORM_RELU; a <= BNORM_GELU; a++)
        measure_activation(activations[a], a);
    return EXIT_SUCCESS;
}
