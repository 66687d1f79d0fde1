#include "classifier.h"

#include <string.h>

static const float learning_rate = 0.1F;

/* A class is two opposite clouds, so no linear model can learn it. */
void draw_batch(batch *data) {
    for (int n = 0; n < BATCH; n++) {
        int label = data->labels[n] = (int)(uniform() * CLASSES);
        float side = uniform() < 0.5 ? -2 : 2;
        for (int f = 0; f < FEATURES; f++)
            data->features[n][f] = normal() + (f % CLASSES == label ? side : 0);
    }
}

void classifier_init(classifier *net) {
    memset(net, 0, sizeof *net);
    for (int h = 0; h < HIDDEN; h++) {
        fill_normal(net->input_weight[h], FEATURES, 0, 0.25F);
        net->weight[h] = net->running_var[h] = 1;
    }
    net->bn = bnorm_layer_default(HIDDEN);
    net->bn.weight = net->weight;
    net->bn.bias = net->bias;
    net->bn.running_mean = net->running_mean;
    net->bn.running_var = net->running_var;
    net->bn.activation = BNORM_RELU;
    bnorm_shape shape = {BNORM_F32, BATCH, HIDDEN, 1};
    net->forward = (bnorm_forward_args){
        .shape = shape, .x = net->x, .y = net->y, .mean = net->mean, .invstd = net->invstd};
    net->backward = (bnorm_backward_args){.shape = shape,
                                          .x = net->x,
                                          .dy = net->dy,
                                          .mean = net->mean,
                                          .invstd = net->invstd,
                                          .dx = net->dx,
                                          .dweight = net->dweight,
                                          .dbias = net->dbias};
}

static float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_scaled(float *to, float scale, const float *from, int count) {
    for (int i = 0; i < count; i++) to[i] += scale * from[i];
}

void classifier_input(classifier *net, const batch *data) {
    for (int n = 0; n < BATCH; n++)
        for (int h = 0; h < HIDDEN; h++)
            net->x[n][h] = dot(net->input_weight[h], data->features[n], FEATURES);
}

/* Fills the classes' probabilities for row n, and returns the likeliest. */
static int predict(const classifier *net, int n, float probability[CLASSES]) {
    float score[CLASSES], total = 0;
    int best = 0;
    for (int k = 0; k < CLASSES; k++) {
        score[k] = dot(net->output_weight[k], net->y[n], HIDDEN);
        if (score[k] > score[best]) best = k;
    }
    for (int k = 0; k < CLASSES; k++) total += probability[k] = expf(score[k] - score[best]);
    for (int k = 0; k < CLASSES; k++) probability[k] /= total;
    return best;
}

int classifier_count_right(const classifier *net, const batch *data) {
    float probability[CLASSES];
    int right = 0;
    for (int n = 0; n < BATCH; n++) right += predict(net, n, probability) == data->labels[n];
    return right;
}

float classifier_train(classifier *net) {
    batch data;
    draw_batch(&data);
    classifier_input(net, &data);
    must(bnorm_forward_train(&net->bn, &net->forward, NULL));

    float dscore[BATCH][CLASSES], loss = 0;
    memset(net->dy, 0, sizeof net->dy);
    for (int n = 0; n < BATCH; n++) {
        predict(net, n, dscore[n]);
        loss -= logf(dscore[n][data.labels[n]]) / BATCH;
        dscore[n][data.labels[n]] -= 1;
        for (int k = 0; k < CLASSES; k++)
            add_scaled(net->dy[n], dscore[n][k], net->output_weight[k], HIDDEN);
    }
    must(bnorm_backward_train(&net->bn, &net->backward, NULL));

    const float step = -learning_rate / BATCH;
    add_scaled(net->weight, step, net->dweight, HIDDEN);
    add_scaled(net->bias, step, net->dbias, HIDDEN);
    for (int n = 0; n < BATCH; n++) {
        for (int k = 0; k < CLASSES; k++)
            add_scaled(net->output_weight[k], step * dscore[n][k], net->y[n], HIDDEN);
        for (int h = 0; h < HIDDEN; h++)
            add_scaled(net->input_weight[h], step * net->dx[n][h], data.features[n], FEATURES);
    }
    return loss;
}
