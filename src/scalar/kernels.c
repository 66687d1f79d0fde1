/* The reference: textbook Welford and plain loops, in double, on centred values. It is also the
 * portable fallback, and takes the channels that do not fit a vector table's range. */
#include "activation.h"
#include "element.h"
#include "per_channel.h"

/* Channels that are walked together, so that a row of a wide tensor is read by whole lines. */
enum { STRIP = 16 };

/* Kahan's sum, which keeps the f64 bounds for any number of values. */
typedef struct sum {
    double total, excess;
} sum;

static inline void add(sum *to, double value) {
    const double corrected = value - to->excess, total = to->total + corrected;
    to->excess = isfinite(total) ? (total - to->total) - corrected : 0;
    to->total = total;
}

typedef struct channel {
    double mean, invstd, weight, bias, threshold, slope, offset;
    bool frozen;
    const real *forward;
    sum first, second;
} channel;

typedef struct position {
    size_t row, channel, inner;
    double count; /* of this channel's values in the tile, up to and with this one */
} position;

static inline double value_at(const bnorm_job *job, bnorm_role role, position at) {
    const bnorm_view *view = &job->tensors[role];
    return view->data ? from_element(*element_at(view, at.row, at.channel, at.inner)) : 0;
}

static inline void write_at(const bnorm_job *job, bnorm_role role, position at, double value) {
    const bnorm_view *view = &job->tensors[role];
    if (view->data) *element_at(view, at.row, at.channel, at.inner) = to_element(value);
}

static inline double param_at(const void *params, size_t index, double otherwise) {
    return params ? ((const real *)params)[index] : otherwise;
}

static void invert(size_t channels, const double *m2, double count, double eps, double *invstd) {
    for (size_t c = 0; c < channels; c++) invstd[c] = 1 / sqrt(m2[c] / count + eps);
}

/* Channel `c` of the tile. Without terms, its first value stands in for the mean. */
static channel start_channel(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                             size_t c) {
    const bnorm_layer *layer = job->layer;
    const size_t index = tile->first_channel + c;
    if (!terms) {
        const position corner = {tile->first_row, index, tile->first_inner, 1};
        return (channel){.mean = value_at(job, BNORM_X, corner)};
    }
    return (channel){.mean = terms->mean ? terms->mean[c] : param_at(layer->running_mean, index, 0),
                     .invstd = terms->mean
                                   ? terms->invstd[c]
                                   : 1 / sqrt(param_at(layer->running_var, index, 1) + layer->eps),
                     .weight = param_at(layer->weight, index, 1),
                     .bias = param_at(layer->bias, index, 0),
                     .threshold = param_at(job->threshold, index, 0),
                     .slope = terms->slope ? terms->slope[c] : 0,
                     .offset = terms->slope ? terms->offset[c] : 0,
                     .frozen = !terms->slope,
                     .forward = terms->forward};
}

static inline double normalized(const bnorm_job *job, const channel *state, position at) {
    return (value_at(job, BNORM_X, at) - state->mean) * state->invstd;
}

static inline double before_activation(const bnorm_job *job, const channel *state, position at) {
    /* Only forward's own roundings land on its side of a kink. */
    const real *f = state->forward;
    if (f)
        return REAL_FUNCTION(fma)((real)value_at(job, BNORM_X, at) - f[0], f[1], f[2]) +
               (real)value_at(job, BNORM_RESIDUAL, at);
    return state->weight * normalized(job, state, at) + state->bias +
           value_at(job, BNORM_RESIDUAL, at);
}

static inline double gradient_at(const bnorm_job *job, const channel *state, position at) {
    const double dy = value_at(job, BNORM_DY, at);
    if (job->threshold)
        return threshold_gradient(state->threshold, before_activation(job, state, at), dy);
    if (job->layer->activation == BNORM_IDENTITY) return dy;
    return activation_gradient(job->layer, before_activation(job, state, at), dy);
}

static inline void welford_step(const bnorm_job *job, channel *state, position at) {
    const double value = value_at(job, BNORM_X, at) - state->mean;
    const double gap = value - state->first.total;
    add(&state->first, gap / at.count);
    add(&state->second, gap * (value - state->first.total));
}

static inline void apply_step(const bnorm_job *job, channel *state, position at) {
    const double z = before_activation(job, state, at);
    write_at(job, BNORM_OUTPUT, at,
             job->threshold ? clamp(z, state->threshold, INFINITY) : activate(job->layer, z));
}

static inline void gradient_sums_step(const bnorm_job *job, channel *state, position at) {
    const double gradient = gradient_at(job, state, at);
    add(&state->first, gradient);
    add(&state->second, gradient * normalized(job, state, at));
}

static inline void gradient_apply_step(const bnorm_job *job, channel *state, position at) {
    const double gradient = gradient_at(job, state, at);
    double dx = state->weight * state->invstd * gradient;
    if (!state->frozen) dx += state->slope * normalized(job, state, at) + state->offset;
    write_at(job, BNORM_OUTPUT, at, dx);
    write_at(job, BNORM_DRESIDUAL, at, gradient);
}

/* Takes `step` on every element of the tile, and gives each channel's sums if they are wanted. */
ALWAYS_INLINE void walk(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                        void (*step)(const bnorm_job *, channel *, position), double *first,
                        double *second) {
    for (size_t start = 0; start < tile->channels; start += STRIP) {
        const size_t width = min_size(STRIP, tile->channels - start);
        channel strip[STRIP];
        for (size_t c = 0; c < width; c++) strip[c] = start_channel(job, tile, terms, start + c);
        for (size_t r = 0; r < tile->rows; r++)
            for (size_t c = 0; c < width; c++)
                for (size_t i = 0; i < tile->inner; i++)
                    step(job, &strip[c],
                         (position){tile->first_row + r, tile->first_channel + start + c,
                                    tile->first_inner + i, (double)(r * tile->inner + i + 1)});
        for (size_t c = 0; first && c < width; c++) {
            first[start + c] = strip[c].first.total + (terms ? 0 : strip[c].mean);
            second[start + c] = strip[c].second.total;
        }
    }
}

static void moments(const bnorm_job *job, const bnorm_tile *tile, double *mean, double *m2,
                    void *scratch) {
    (void)scratch;
    walk(job, tile, NULL, welford_step, mean, m2);
}

static void apply(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                  void *scratch) {
    (void)scratch;
    walk(job, tile, terms, apply_step, NULL, NULL);
}

static void gradient_sums(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                          double *gradient, double *gradient_by_xhat, void *scratch) {
    (void)scratch;
    walk(job, tile, terms, gradient_sums_step, gradient, gradient_by_xhat);
}

static void gradient_apply(const bnorm_job *job, const bnorm_tile *tile, const bnorm_terms *terms,
                           void *scratch) {
    (void)scratch;
    walk(job, tile, terms, gradient_apply_step, NULL, NULL);
}

const bnorm_kernels TABLE_OF(scalar) = {.moments = moments,
                                        .apply = apply,
                                        .gradient_sums = gradient_sums,
                                        .gradient_apply = gradient_apply,
                                        .invert = invert,
                                        PER_CHANNEL_KERNELS};
