/* Trains a classifier with batch norm, evaluates it, and times its batch norm on two paths. */
#include "classifier.h"

#include <time.h>

enum { STEPS = 300, TEST_BATCHES = 40, TURNS = 21, CALLS_PER_TURN = 10 };
typedef enum pass { TRAIN, EVAL, BACKWARD } pass;

static classifier net;

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double microseconds_per_call(pass which, bnorm_isa isa) {
    bnorm_context context = {.isa = isa};
    double start = now();
    for (int i = 0; i < CALLS_PER_TURN; i++) switch (which) {
        case TRAIN: must(bnorm_forward_train(&net.bn, &net.forward, &context)); break;
        case EVAL: must(bnorm_forward_eval(&net.bn, &net.forward, &context)); break;
        case BACKWARD: must(bnorm_backward_train(&net.bn, &net.backward, &context)); break;
        }
    return 1e6 * (now() - start) / CALLS_PER_TURN;
}

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

static double median(double times[TURNS]) {
    qsort(times, TURNS, sizeof *times, ascending);
    return times[TURNS / 2];
}

static void compare_speed(const char *name, pass which) {
    double scalar[TURNS], best[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        scalar[turn] = microseconds_per_call(which, BNORM_ISA_SCALAR);
        best[turn] = microseconds_per_call(which, BNORM_ISA_BEST);
    }
    printf("  %-9s %8.1f us %8.1f us %8.1fx\n", name, median(scalar), median(best),
           median(scalar) / median(best));
}

int main(void) {
    const char *isa = bnorm_isa_name(bnorm_best_isa());
    printf("bnorm %s, on the %s path\n\n", bnorm_version(), isa);

    printf("Training linear -> batch norm + ReLU -> linear on %d classes\n", CLASSES);
    classifier_init(&net);
    for (int step = 0; step <= STEPS; step++) {
        float loss = classifier_train(&net);
        if (step % (STEPS / 5) == 0) printf("  step %3d  loss %.3f\n", step, loss);
    }

    int right = 0;
    for (int i = 0; i < TEST_BATCHES; i++) {
        batch data;
        draw_batch(&data);
        classifier_input(&net, &data);
        must(bnorm_forward_eval(&net.bn, &net.forward, NULL));
        right += classifier_count_right(&net, &data);
    }
    double accuracy = 100.0 * right / (TEST_BATCHES * BATCH);
    printf("Accuracy on %d new samples: %.1f%%\n\n", TEST_BATCHES * BATCH, accuracy);
    expect(accuracy > 95, "the classifier learns");

    printf("Its %d x %d batch norm, per call\n", BATCH, HIDDEN);
    printf("  %-9s %11s %11s %9s\n", "", "scalar", isa, "speed-up");
    compare_speed("eval", EVAL);
    compare_speed("train", TRAIN);
    compare_speed("backward", BACKWARD);
    return 0;
}
