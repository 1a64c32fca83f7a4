/* The kernels of the fused image path. They decide nothing and use no Python object, so they run without the GIL.
 *
 * Each must give the very bytes that Pillow gives. So the order and the precision of floating-point operations
 * matter, and the build turns fused multiply-add off.
 */
#ifndef UNSTALL_KERNELS_H
#define UNSTALL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernels take a pixel's first byte to be its lowest."
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2_CODE 1
#define AVX2 __attribute__((target("avx2")))
#include <immintrin.h>
#else
#define HAS_AVX2_CODE 0
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

extern bool use_avx2;

/* Defines `name` from the inline function `name##_loop`. The compiler vectorises that twice: for any processor, and
 * for AVX2. */
#if HAS_AVX2_CODE
#define FOR_EACH_PROCESSOR(name, parameters, arguments)                \
    static AVX2 void name##_avx2 parameters { name##_loop arguments; } \
    void name parameters {                                             \
        if (use_avx2) {                                                \
            name##_avx2 arguments;                                     \
        } else {                                                       \
            name##_loop arguments;                                     \
        }                                                              \
    }
#else
#define FOR_EACH_PROCESSOR(name, parameters, arguments) \
    void name parameters { name##_loop arguments; }
#endif

/* A rectangle of pixels. Each has four bytes: red, green, blue and one that means nothing. A grey image has the same
 * value in all three bands. */
typedef struct {
    uint8_t *first;
    int width;
    int height;
    ptrdiff_t stride; /* bytes from one row to the next; 0 if all rows are the same */
} Pixels;

INLINE uint8_t *bytes_of_row(Pixels pixels, int y) { return pixels.first + y * pixels.stride; }

INLINE uint32_t *row_of(Pixels pixels, int y) { return (uint32_t *)bytes_of_row(pixels, y); }

INLINE int clamp(int value, int low, int high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

/* Pillow's numbers for its filters. */
enum { NEAREST = 0, LANCZOS = 1, BILINEAR = 2, BICUBIC = 3, BOX = 4, HAMMING = 5 };

/* layout.c */
void flip(Pixels source, bool left_right, bool top_bottom, Pixels out);
void unpack(const uint8_t *source, ptrdiff_t stride, int bands, Pixels out);
void pack(Pixels source, int bands, uint8_t *out);

/* resample.c */
typedef struct {
    int source_length; /* of the whole image along this axis */
    int out_length;
    int start; /* of the part of the result that is wanted */
    int stop;
} Axis;

void find_source_span(Axis axis, int filter, int *start, int *stop);
bool resample(Pixels source, Axis x, Axis y, int filter, bool vertical_first, Pixels out);

/* colour.c */
void to_grey(Pixels source, Pixels out);
void look_up(Pixels source, const uint8_t *tables, Pixels out);
void blend(Pixels from, Pixels to, float share, Pixels out);
void shift_hue(Pixels source, int shift, Pixels out);
void smooth(Pixels source, Pixels out);
void count_levels(Pixels source, int bands, uint32_t *counts);

/* affine.c */
void affine(Pixels source, const double *matrix, int filter, uint32_t fill, Pixels out);

/* floats.c */
typedef struct {
    const uint8_t *first;
    int bands;
    int height;
    int width;
    ptrdiff_t band_stride;
    ptrdiff_t row_stride;
    ptrdiff_t column_stride;
} ByteImage;

void to_floats(ByteImage source, const float *tables, bool channels_last, float *out);
void stream_floats(ByteImage source, const float *tables, float *out);
void gather_floats(ByteImage source, const int32_t *rows, int height, const int32_t *columns, int width,
                   const uint8_t *fill, const float *tables, float *out);

/* draws.c */
enum { MAX_FIRST_WORDS = 64 };
void first_words(const uint32_t *seeds, ptrdiff_t seed_count, int word_count, uint32_t *out);

#endif
