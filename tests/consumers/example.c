/* The header's worked example, in the C99 that is also C++, as every consumer runs it. */
#include <bnorm.h>
#include <stdio.h>
#include <string.h>

static int is_near(double value, double expected) {
    if (value > expected - 1e-6 && value < expected + 1e-6) return 1;
    printf("got %.9g, expected %.9g\n", value, expected);
    return 0;
}

int main(void) {
    float x[] = {1, 3}, y[2], running_mean[] = {0}, running_var[] = {1};
    bnorm_layer bn = bnorm_layer_default(1);
    bn.running_mean = running_mean;
    bn.running_var = running_var;
    bnorm_shape shape = {BNORM_F32, 2, 1, 1};
    bnorm_forward_args args;
    memset(&args, 0, sizeof args);
    args.shape = shape;
    args.x = x;
    args.y = y;

    bnorm_status status = bnorm_forward_train(&bn, &args, NULL);
    printf("bnorm %s on %s: %s\n", bnorm_version(), bnorm_isa_name(BNORM_ISA_BEST),
           bnorm_status_string(status));
    return !(status == BNORM_OK && is_near(y[0], -0.999995) && is_near(y[1], 0.999995) &&
             is_near(running_mean[0], 0.2) && is_near(running_var[0], 1.1));
}
