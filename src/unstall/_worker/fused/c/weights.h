/* The weights with which source pixels go into each pixel of a resized image, along one axis. */
#ifndef UNSTALL_WEIGHTS_H
#define UNSTALL_WEIGHTS_H

#include "kernels.h"

enum {
    WEIGHT_BITS = 22, /* after the binary point, as in Pillow */
    LOW_BITS = 11,
};

/* Two neighbouring weights, each cut into parts that a 16-bit multiplication can take: high << LOW_BITS | low. */
typedef struct {
    int16_t high[2];
    int16_t low[2];
} SplitPair;

/* Every position of the result has the same number of weights, some of which may be 0. */
typedef struct {
    int taps;         /* that number; it is even unless the source is too short for that */
    int *starts;      /* for each position, the first source pixel, counted from the start of the source's span */
    int32_t *whole;   /* `taps` for each position */
    SplitPair *pairs; /* the same weights, if `taps` is even */
} Weights;

/* Returns false if memory ran out. Either way, the caller must free the weights. */
bool compute_weights(Axis axis, int filter, Weights *weights);
void free_weights(Weights *weights);

#endif
