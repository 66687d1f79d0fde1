/* A deployed classifier's sensors drift. It loses accuracy, and wins it back without labels. */
#include "classifier.h"

enum { STEPS = 200, TEST_BATCHES = 20 };

static classifier net;

static double accuracy(float gain, float offset, double batch_weight) {
    int right = 0;
    for (int i = 0; i < TEST_BATCHES; i++) {
        batch data;
        draw_batch(&data);
        for (int n = 0; n < BATCH; n++)
            for (int f = 0; f < FEATURES; f++)
                data.features[n][f] = gain * data.features[n][f] + offset * sinf((float)f);
        classifier_input(&net, &data);
        must(bnorm_forward_adapt(&net.bn, &net.forward, batch_weight, NULL));
        right += classifier_count_right(&net, &data);
    }
    return 100.0 * right / (TEST_BATCHES * BATCH);
}

int main(void) {
    classifier_init(&net);
    for (int step = 0; step < STEPS; step++) classifier_train(&net);

    /* A batch weight of 0 is plain eval. */
    const float gain = 0.6F, offset = 3;
    double clean = accuracy(1, 0, 0), shifted = accuracy(gain, offset, 0);
    double adapted = accuracy(gain, offset, 0.9);
    printf("clean input    %.1f%%\nshifted input  %.1f%%\nadapted        %.1f%%\n", clean, shifted,
           adapted);
    expect(shifted < clean - 20, "the shift costs accuracy");
    expect(adapted > clean - 3, "adaptation wins it back");
    expect(accuracy(1, 0, 0) > clean - 2, "the model is unharmed");
    return 0;
}
