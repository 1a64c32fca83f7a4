#include "weights.h"

#include <math.h>
#include <stdlib.h>

static const double PI = 3.14159265358979323846;

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(x * PI) / (x * PI); }

static double radius_of(int filter) {
    switch (filter) {
        case BOX:
            return 0.5;
        case BICUBIC:
            return 2.0;
        case LANCZOS:
            return 3.0;
        default:
            return 1.0;
    }
}

/* The filter's value at a signed distance from its centre. */
INLINE double response(int filter, double offset) {
    double distance = fabs(offset);
    if (filter == BOX) {
        return offset > -0.5 && offset <= 0.5;
    }
    if (filter == LANCZOS) {
        return offset >= -3.0 && offset < 3.0 ? sinc(offset) * sinc(offset / 3) : 0.0;
    }
    if (distance >= radius_of(filter)) {
        return 0.0;
    }
    if (filter == BILINEAR) {
        return 1.0 - distance;
    }
    if (filter == HAMMING) {
        return distance == 0.0 ? 1.0 : sinc(distance) * (0.54f + 0.46f * cos(distance * PI));
    }
    /* Keys' cubic, with a = -0.5 */
    if (distance < 1.0) {
        return (1.5 * distance - 2.5) * distance * distance + 1;
    }
    return (((distance - 5) * distance + 8) * distance - 4) * -0.5;
}

/* The source pixels under the filter, for one position of the result. */
typedef struct {
    double centre;
    int start;
    int stop;
} Window;

static double scale_of(Axis axis) { return (double)axis.source_length / axis.out_length; }

/* A filter is stretched when the image shrinks, but not narrowed when it grows. */
static double stretch_of(Axis axis) { return axis.source_length > axis.out_length ? scale_of(axis) : 1.0; }

INLINE Window window_at(Axis axis, int filter, int position) {
    double centre = (position + 0.5) * scale_of(axis);
    double radius = radius_of(filter) * stretch_of(axis);
    int start = clamp((int)(centre - radius + 0.5), 0, axis.source_length);
    int stop = clamp((int)(centre + radius + 0.5), 0, axis.source_length);
    return (Window){centre, start, stop};
}

/* Finds the source pixels that the wanted part of the result depends on. */
void find_source_span(Axis axis, int filter, int *start, int *stop) {
    if (axis.source_length == axis.out_length) {
        *start = axis.start;
        *stop = axis.stop;
        return;
    }
    *start = window_at(axis, filter, axis.start).start;
    *stop = window_at(axis, filter, axis.stop - 1).stop;
}

static int count_taps(Axis axis, int filter, int span_length) {
    int taps = 1;
    for (int position = axis.start; position < axis.stop; position++) {
        Window window = window_at(axis, filter, position);
        if (window.stop - window.start > taps) {
            taps = window.stop - window.start;
        }
    }
    return taps < span_length ? taps + taps % 2 : taps;
}

/* Writes a window's weights, which add up to about 1. `responses` is scratch space. */
INLINE void weigh_window(Window window, int filter, double shrink, double *responses, int32_t *out) {
    int count = window.stop - window.start;
    double total = 0.0;
    for (int tap = 0; tap < count; tap++) {
        responses[tap] = response(filter, (window.start + tap - window.centre + 0.5) * shrink);
        total += responses[tap];
    }
    for (int tap = 0; tap < count; tap++) {
        double share = total == 0.0 ? responses[tap] : responses[tap] / total;
        out[tap] = (int32_t)(share * (1 << WEIGHT_BITS) + copysign(0.5, share));
    }
}

bool compute_weights(Axis axis, int filter, Weights *weights) {
    int span_start, span_stop;
    find_source_span(axis, filter, &span_start, &span_stop);
    int taps = count_taps(axis, filter, span_stop - span_start);
    size_t positions = (size_t)(axis.stop - axis.start);
    size_t count = positions * (size_t)taps;
    weights->taps = taps;
    weights->starts = malloc(positions * sizeof(int));
    weights->whole = calloc(count, sizeof(int32_t));
    weights->pairs = malloc((count / 2 + 1) * sizeof(SplitPair));
    double *responses = malloc((size_t)taps * sizeof(double));
    if (!weights->starts || !weights->whole || !weights->pairs || !responses) {
        free(responses);
        return false;
    }

    double shrink = 1.0 / stretch_of(axis);
    for (size_t position = 0; position < positions; position++) {
        Window window = window_at(axis, filter, axis.start + (int)position);
        /* Near the end, the weights of 0 go in front, so that no tap lies outside the source. */
        int start = clamp(window.start, span_start, span_stop - taps);
        weights->starts[position] = start - span_start;
        weigh_window(window, filter, shrink, responses, weights->whole + position * taps + (window.start - start));
    }
    for (size_t index = 0; index < count; index++) {
        SplitPair *pair = &weights->pairs[index / 2];
        pair->high[index % 2] = (int16_t)(weights->whole[index] >> LOW_BITS);
        pair->low[index % 2] = (int16_t)(weights->whole[index] & ((1 << LOW_BITS) - 1));
    }
    free(responses);
    return true;
}

void free_weights(Weights *weights) {
    free(weights->starts);
    free(weights->whole);
    free(weights->pairs);
}
