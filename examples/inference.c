/* A linear layer and its batch norm, deployed in two ways: prepared, and folded. */
#include "example.h"

enum { N = 8, K = 12, C = 20, SIZE = N * C };

static float input[N][K], linear_weight[C][K], linear_bias[C];

static void linear(float *output) {
    for (size_t n = 0; n < N; n++)
        for (size_t c = 0; c < C; c++) {
            output[n * C + c] = linear_bias[c];
            for (size_t k = 0; k < K; k++) output[n * C + c] += linear_weight[c][k] * input[n][k];
        }
}

int main(void) {
    float weight[C], bias[C], running_mean[C], running_var[C];
    for (size_t n = 0; n < N; n++) fill_normal(input[n], K, 0, 1);
    for (size_t c = 0; c < C; c++) fill_normal(linear_weight[c], K, 0, 0.3F);
    fill_normal(linear_bias, C, 0, 1);
    fill_normal(weight, C, 1, 0.5F);
    fill_normal(bias, C, 0, 1);
    fill_normal(running_mean, C, 0, 1);
    fill_normal(running_var, C, 2, 0.2F);
    bnorm_layer bn = bnorm_layer_default(C);
    bn.weight = weight;
    bn.bias = bias;
    bn.running_mean = running_mean;
    bn.running_var = running_var;

    float x[SIZE], y[SIZE], want[SIZE];
    bnorm_shape shape = {BNORM_F32, N, C, 1};
    linear(x);
    must(bnorm_forward_eval(&bn, &(bnorm_forward_args){.shape = shape, .x = x, .y = want}, NULL));

    /* Once, when the model is loaded: */
    size_t size = bnorm_prepared_size(C);
    bnorm_prepared *prepared = malloc(size);
    must(bnorm_prepare(&bn, prepared, size));
    /* For each input: */
    bnorm_forward_args args = {.shape = shape, .x = x, .y = y};
    must(bnorm_forward_prepared(prepared, &args, NULL));
    free(prepared);
    expect_close(y, want, SIZE, "prepared inference is eval");

    bnorm_fold_args fold = {.shape = {BNORM_F32, 1, C, K},
                            .weight = linear_weight,
                            .bias = linear_bias,
                            .folded_weight = linear_weight,
                            .folded_bias = linear_bias};
    must(bnorm_fold(&bn, &fold, NULL));
    linear(y);
    expect_close(y, want, SIZE, "the folded layer is both layers");
    puts("prepared and folded inference agree with eval");
    return 0;
}
