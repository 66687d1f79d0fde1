/* A small classifier, linear -> batch norm + ReLU -> linear, and data for it to learn. */
#pragma once

#include "example.h"

enum { BATCH = 128, FEATURES = 16, HIDDEN = 128, CLASSES = 4 };

typedef struct batch {
    float features[BATCH][FEATURES];
    int labels[BATCH];
} batch;

typedef struct classifier {
    float input_weight[HIDDEN][FEATURES], output_weight[CLASSES][HIDDEN];
    float weight[HIDDEN], bias[HIDDEN], running_mean[HIDDEN], running_var[HIDDEN];
    bnorm_layer bn;
    /* Of the last batch: the batch norm's tensors, and the arguments that point to them. */
    float x[BATCH][HIDDEN], y[BATCH][HIDDEN], dy[BATCH][HIDDEN], dx[BATCH][HIDDEN];
    float dweight[HIDDEN], dbias[HIDDEN];
    double mean[HIDDEN], invstd[HIDDEN];
    bnorm_forward_args forward;
    bnorm_backward_args backward;
} classifier;

void draw_batch(batch *data);

void classifier_init(classifier *net);

/* One step of gradient descent on a new batch. Returns its loss. */
float classifier_train(classifier *net);

/* Inference is these two, with a batch-norm call on net->forward between them. */
void classifier_input(classifier *net, const batch *data);
int classifier_count_right(const classifier *net, const batch *data);
