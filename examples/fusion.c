/* The end of a residual block, y = relu(bn(x) + residual), forward and backward in a call each. */
#include "example.h"

enum { N = 4, C = 24, H = 7, W = 7, PLANE = H * W, M = N * PLANE, SIZE = M * C };

static float weight[C], bias[C], x[SIZE], residual[SIZE], dy[SIZE];

typedef struct results {
    float y[SIZE], dx[SIZE], dresidual[SIZE], dweight[C], dbias[C];
} results;

static void fused(results *out) {
    bnorm_layer bn = bnorm_layer_default(C);
    bn.weight = weight;
    bn.bias = bias;
    bn.activation = BNORM_RELU;

    bnorm_shape shape = {BNORM_F32, N, C, PLANE};
    double mean[C], invstd[C];
    bnorm_forward_args forward = {
        .shape = shape, .x = x, .residual = residual, .y = out->y, .mean = mean, .invstd = invstd};
    must(bnorm_forward_train(&bn, &forward, NULL));

    bnorm_backward_args backward = {
        .shape = shape, .x = x, .residual = residual, .dy = dy, .mean = mean, .invstd = invstd};
    backward.dx = out->dx;
    backward.dresidual = out->dresidual;
    backward.dweight = out->dweight;
    backward.dbias = out->dbias;
    must(bnorm_backward_train(&bn, &backward, NULL));
}

/* Where the m-th value of channel c lies. */
static size_t at(size_t c, size_t m) { return (m / PLANE * C + c) * PLANE + m % PLANE; }

static void by_formula(results *out, size_t c) {
    double mean = 0, variance = 0, xhat[M], dweight = 0, dbias = 0;
    for (size_t m = 0; m < M; m++) mean += x[at(c, m)] / (double)M;
    for (size_t m = 0; m < M; m++) variance += pow(x[at(c, m)] - mean, 2) / M;
    double invstd = 1 / sqrt(variance + 1e-5);
    for (size_t m = 0; m < M; m++) {
        size_t i = at(c, m);
        xhat[m] = (x[i] - mean) * invstd;
        out->y[i] = (float)fmax(weight[c] * xhat[m] + bias[c] + residual[i], 0);
        out->dresidual[i] = out->y[i] > 0 ? dy[i] : 0;
        dweight += out->dresidual[i] * xhat[m];
        dbias += out->dresidual[i];
    }
    for (size_t m = 0; m < M; m++) {
        double centred = out->dresidual[at(c, m)] - (dbias + xhat[m] * dweight) / M;
        out->dx[at(c, m)] = (float)(weight[c] * invstd * centred);
    }
    out->dweight[c] = (float)dweight;
    out->dbias[c] = (float)dbias;
}

int main(void) {
    static results got, want;
    fill_normal(weight, C, 1, 0.5F);
    fill_normal(bias, C, 0, 0.5F);
    fill_normal(x, SIZE, 3, 2);
    fill_normal(residual, SIZE, 0, 1);
    fill_normal(dy, SIZE, 0, 1);
    fused(&got);
    for (size_t c = 0; c < C; c++) by_formula(&want, c);
    expect_close(got.y, want.y, SIZE, "y");
    expect_close(got.dx, want.dx, SIZE, "dx");
    expect_close(got.dresidual, want.dresidual, SIZE, "dresidual");
    expect_close(got.dweight, want.dweight, C, "dweight");
    expect_close(got.dbias, want.dbias, C, "dbias");
    puts("the fused calls agree with the formulas");
    return 0;
}
