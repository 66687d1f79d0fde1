/* What the Criterion tests share, on top of the trials of selftest/. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include "checks.h"

#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The next available ISA, or BNORM_ISA_BEST after the last. */
bnorm_isa isa_after(bnorm_isa isa);

#define FOR_EACH_ISA(isa)                                                                          \
    for (bnorm_isa isa = BNORM_ISA_SCALAR; (isa) != BNORM_ISA_BEST; (isa) = isa_after(isa))
#define FOR_EACH_DTYPE(dtype)                                                                      \
    for (bnorm_dtype dtype = BNORM_F32; (dtype) <= BNORM_BF16; (dtype)++)                          \
        if (dtype_is_built(dtype))

/* Skips the test in a build that leaves the dtype out. The suite always needs f32. */
void need_dtype(bnorm_dtype dtype);

/* A passing Criterion assertion is a call into its runner, too slow for the inner loops here. */
#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) cr_assert_fail(__VA_ARGS__);                                             \
    } while (0)

#define REQUIRE_STATUS(call, expected)                                                             \
    do {                                                                                           \
        bnorm_status status_ = (call);                                                             \
        REQUIRE(status_ == (expected), "%s gave %d, not " #expected ": %s", #call, status_,        \
                bnorm_status_string(status_));                                                     \
    } while (0)
#define REQUIRE_OK(call) REQUIRE_STATUS(call, BNORM_OK)

#define REQUIRE_NEAR(actual, expected, tolerance)                                                  \
    REQUIRE(fabs((double)(actual) - (expected)) <= (tolerance), "%s is %.17g, not %.17g", #actual, \
            (double)(actual), (double)(expected))

/* These two fail the test unless the oracle is satisfied on every available ISA. */
void require_fixture(fixture *f);
void require_trial(trial t);

/* `native`, unless an emulator runs the suite: they are some fifty times slower. */
size_t scaled(size_t native, size_t emulated);

/* Blocks that start, or end, right at a page that may not be touched. */
extern const allocator guard_before, guard_after;

/* One element of a fixture's tensor; `i` counts along the channel. */
double get_value(const fixture *f, role r, size_t channel, size_t i);
void set_value(fixture *f, role r, size_t channel, size_t i, double value);
void set_channel(fixture *f, role r, size_t channel, double value);

/* `count` values in each of `channels` channels: as rows, or as planes. */
static inline bnorm_shape shape_as(bool planes, bnorm_dtype dtype, size_t count, size_t channels) {
    return (bnorm_shape){dtype, planes ? 1 : count, channels, planes ? count : 1};
}

#endif
