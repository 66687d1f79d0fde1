/* Running statistics from data that arrives in chunks, and by other frameworks' rules. */
#include "example.h"

enum { CHUNKS = 10, ROWS = 50, C = 6, CHUNK_SIZE = ROWS * C };

static float data[CHUNKS][CHUNK_SIZE];

static bnorm_layer tracking(float *running_mean, float *running_var) {
    bnorm_layer bn = bnorm_layer_default(C);
    bn.running_mean = running_mean;
    bn.running_var = running_var;
    return bn;
}

static void from_chunks(bnorm_layer bn) {
    bnorm_moments total[C] = {{0}}, part[C];
    for (size_t i = 0; i < CHUNKS; i++) {
        bnorm_forward_args chunk = {.shape = {BNORM_F32, ROWS, C, 1}, .x = data[i]};
        must(bnorm_compute_moments(&bn, &chunk, part, NULL));
        must(bnorm_merge_moments(total, part, C));
    }
    bn.momentum = 1; /* replace the running statistics */
    must(bnorm_update_running(&bn, total));
}

static void cumulative_average(bnorm_layer bn) {
    float y[CHUNK_SIZE];
    bn.convention = BNORM_CUMULATIVE;
    for (size_t i = 0; i < CHUNKS; i++) {
        bnorm_forward_args args = {.shape = {BNORM_F32, ROWS, C, 1}, .x = data[i], .y = y};
        must(bnorm_forward_train(&bn, &args, NULL));
        bn.batches_tracked++;
    }
}

int main(void) {
    for (size_t i = 0; i < CHUNKS; i++) fill_normal(data[i], CHUNK_SIZE, 1000 + (float)i, 1);
    float want_mean[C], want_var[C];
    for (size_t c = 0; c < C; c++) {
        double mean = 0, variance = 0;
        for (size_t i = 0; i < CHUNKS; i++)
            for (size_t n = 0; n < ROWS; n++) mean += data[i][n * C + c] / (double)(CHUNKS * ROWS);
        for (size_t i = 0; i < CHUNKS; i++)
            for (size_t n = 0; n < ROWS; n++)
                variance += pow(data[i][n * C + c] - mean, 2) / (CHUNKS * ROWS - 1);
        want_mean[c] = (float)mean;
        want_var[c] = (float)variance;
    }

    float mean[C] = {0}, variance[C] = {0}, average_mean[C] = {0}, average_variance[C] = {0};
    from_chunks(tracking(mean, variance));
    expect_close(mean, want_mean, C, "the mean of all chunks");
    expect_close(variance, want_var, C, "the variance of all chunks");
    /* An average of the batches' variances misses the drift between batches. */
    cumulative_average(tracking(average_mean, average_variance));
    expect_close(average_mean, want_mean, C, "the average of equal batches' means");
    printf("variance: %.2f over all chunks, %.2f averaged by chunk\n", variance[0],
           average_variance[0]);
    return 0;
}
