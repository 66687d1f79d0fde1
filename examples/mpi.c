/* Synchronized batch norm: two ranks hold unequal parts of a batch, and get what one process gets
 * from the whole. Run it with `mpiexec -n 2`. */
#include "example.h"

#include <mpi.h>
#include <string.h>

enum { RANKS = 2, ROWS = 13, C = 10, SIZE = ROWS * C };

static void sync_forward(bnorm_layer *bn, const bnorm_forward_args *args, uint64_t *count) {
    bnorm_moments mine[C], all[RANKS][C], total[C] = {{0}};
    must(bnorm_compute_moments(bn, args, mine, NULL));
    MPI_Allgather(mine, sizeof mine, MPI_BYTE, all, sizeof mine, MPI_BYTE, MPI_COMM_WORLD);
    /* Every rank merges in the same order, so all get the same bits. */
    for (int rank = 0; rank < RANKS; rank++) must(bnorm_merge_moments(total, all[rank], C));
    must(bnorm_apply_moments(bn, args, total, NULL));
    must(bnorm_update_running(bn, total));
    *count = total[0].count;
}

static void sync_backward(const bnorm_layer *bn, const bnorm_backward_args *args, uint64_t count) {
    bnorm_sums mine[C], total[C];
    must(bnorm_gradient_sums(bn, args, mine, NULL));
    MPI_Allreduce(mine, total, 2 * C, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    must(bnorm_gradient_apply(bn, args, total, count, NULL));
}

static float weight[C], bias[C], x[SIZE], dy[SIZE];

typedef struct results {
    float y[SIZE], dx[SIZE], dweight[C], dbias[C], running_mean[C], running_var[C];
} results;

/* A training step on some rows of the batch, alone or in step with the other rank. */
static results train(size_t first, size_t rows, int synchronized) {
    results out = {0};
    bnorm_layer bn = bnorm_layer_default(C);
    bn.weight = weight;
    bn.bias = bias;
    bn.running_mean = out.running_mean;
    bn.running_var = out.running_var;
    bn.activation = BNORM_RELU;
    bnorm_shape shape = {BNORM_F32, rows, C, 1};
    double mean[C], invstd[C];
    bnorm_forward_args forward = {
        .shape = shape, .x = x + first * C, .y = out.y, .mean = mean, .invstd = invstd};
    bnorm_backward_args backward = {
        .shape = shape, .x = x + first * C, .dy = dy + first * C, .mean = mean, .invstd = invstd};
    backward.dx = out.dx;
    backward.dweight = out.dweight;
    backward.dbias = out.dbias;
    if (!synchronized) {
        must(bnorm_forward_train(&bn, &forward, NULL));
        must(bnorm_backward_train(&bn, &backward, NULL));
        return out;
    }
    uint64_t count = 0;
    sync_forward(&bn, &forward, &count);
    sync_backward(&bn, &backward, count);
    /* These are this rank's share, like any other parameter's gradient. */
    float dweight[C], dbias[C];
    MPI_Allreduce(out.dweight, dweight, C, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(out.dbias, dbias, C, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    memcpy(out.dweight, dweight, sizeof dweight);
    memcpy(out.dbias, dbias, sizeof dbias);
    return out;
}

int main(int argc, char **argv) {
    int rank = 0, ranks = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    expect(ranks == RANKS, "this runs under mpiexec -n 2");

    /* Both ranks draw the same numbers, so that each can check its part. */
    fill_normal(weight, C, 1, 0.5F);
    fill_normal(bias, C, 0, 0.5F);
    fill_normal(x, SIZE, 100, 2);
    fill_normal(dy, SIZE, 0, 1);
    results whole = train(0, ROWS, 0);

    const size_t splits[] = {4, 1, ROWS - 1, 0, ROWS};
    for (size_t i = 0; i < sizeof splits / sizeof *splits; i++) {
        size_t first = rank == 0 ? 0 : splits[i], rows = rank == 0 ? splits[i] : ROWS - first;
        results part = train(first, rows, 1);
        expect_close(part.y, whole.y + first * C, rows * C, "y");
        expect_close(part.dx, whole.dx + first * C, rows * C, "dx");
        expect_close(part.dweight, whole.dweight, C, "dweight");
        expect_close(part.dbias, whole.dbias, C, "dbias");
        expect_close(part.running_mean, whole.running_mean, C, "running mean");
        expect_close(part.running_var, whole.running_var, C, "running variance");
        if (rank == 0) printf("%2zu + %2zu rows agree with one process\n", rows, ROWS - rows);
    }
    MPI_Finalize();
    return 0;
}
