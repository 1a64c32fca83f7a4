/* The affine transform: rotation, shear and translation. The matrix maps the centre of each pixel of the result to a
 * point of the source. A pixel whose point lies outside the source gets the fill colour. */
#include <math.h>

#include "kernels.h"

/* Where a point lies among the centres of the source's pixels. */
typedef struct {
    int x; /* of the nearest centre above and to the left, which may be -1 */
    int y;
    double right; /* how far the point is from it, from 0 to 1 */
    double down;
} Point;

INLINE bool locate(Pixels source, const double *matrix, int x, int y, Point *point) {
    double across = matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2];
    double along = matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5];
    if (!(across >= 0.0 && across < source.width && along >= 0.0 && along < source.height)) {
        return false;
    }
    across -= 0.5;
    along -= 0.5;
    point->x = across < 0.0 ? -1 : (int)across;
    point->y = along < 0.0 ? -1 : (int)along;
    point->right = across - point->x;
    point->down = along - point->y;
    return true;
}

/* Beyond the edges, the pixels of the edges repeat. */
INLINE const uint32_t *row_near(Pixels source, int y) { return row_of(source, clamp(y, 0, source.height - 1)); }

INLINE int column_near(Pixels source, int x) { return clamp(x, 0, source.width - 1); }

/* These are macros so that they serve for numbers and for vectors of numbers. The cubic passes through b and c. */
#define LINEAR(a, b, t) ((a) + ((b) - (a)) * (t))
#define CUBIC(a, b, c, d, t) \
    ((b) + (t) * ((c) - (a) + (t) * (2 * ((a) - (b)) + (c) - (d) + (t) * ((b) - (a) - (c) + (d)))))

INLINE double level_at(Pixels source, int x, int y, int band) {
    return (double)(row_near(source, y)[column_near(source, x)] >> 8 * band & 0xff);
}

INLINE double along_row(Pixels source, Point point, int y, int band, int filter) {
    double b = level_at(source, point.x, y, band);
    double c = level_at(source, point.x + 1, y, band);
    if (filter == BILINEAR) {
        return LINEAR(b, c, point.right);
    }
    double a = level_at(source, point.x - 1, y, band);
    double d = level_at(source, point.x + 2, y, band);
    return CUBIC(a, b, c, d, point.right);
}

INLINE uint32_t interpolate(Pixels source, Point point, int filter) {
    uint32_t pixel = 0;
    for (int band = 0; band < 3; band++) {
        double level = along_row(source, point, point.y, band, filter);
        if (point.down != 0.0) {
            double c = along_row(source, point, point.y + 1, band, filter);
            if (filter == BILINEAR) {
                level = LINEAR(level, c, point.down);
            } else {
                double a = along_row(source, point, point.y - 1, band, filter);
                double d = along_row(source, point, point.y + 2, band, filter);
                level = CUBIC(a, level, c, d, point.down);
            }
        }
        pixel |= (uint32_t)clamp((int)level, 0, 255) << 8 * band;
    }
    return pixel;
}

#define FOR_EACH_PIXEL(interpolation, filter)                                                                   \
    for (int y = 0; y < out.height; y++) {                                                                      \
        uint32_t *restrict to = row_of(out, y);                                                                 \
        for (int x = 0; x < out.width; x++) {                                                                   \
            Point point;                                                                                        \
            to[x] = locate(source, matrix, x, y, &point) ? interpolation(source, point, filter) : fill;         \
        }                                                                                                       \
    }

static void interpolate_all(Pixels source, const double *matrix, int filter, uint32_t fill, Pixels out) {
    if (filter == BILINEAR) {
        FOR_EACH_PIXEL(interpolate, BILINEAR)
    } else {
        FOR_EACH_PIXEL(interpolate, BICUBIC)
    }
}

#if HAS_AVX2_CODE
/* The same, with a pixel's bands in one vector. */
INLINE AVX2 __m256d levels_at(Pixels source, int x, int y) {
    return _mm256_cvtepi32_pd(_mm_cvtepu8_epi32(_mm_loadu_si32(row_near(source, y) + column_near(source, x))));
}

INLINE AVX2 __m256d along_row_avx2(Pixels source, Point point, int y, int filter) {
    __m256d b = levels_at(source, point.x, y);
    if (point.right == 0.0) { /* as all through a vertical shear or translation */
        return b;
    }
    __m256d c = levels_at(source, point.x + 1, y);
    if (filter == BILINEAR) {
        return LINEAR(b, c, point.right);
    }
    __m256d a = levels_at(source, point.x - 1, y);
    __m256d d = levels_at(source, point.x + 2, y);
    return CUBIC(a, b, c, d, point.right);
}

INLINE AVX2 uint32_t interpolate_avx2(Pixels source, Point point, int filter) {
    __m256d levels = along_row_avx2(source, point, point.y, filter);
    if (point.down != 0.0) {
        __m256d c = along_row_avx2(source, point, point.y + 1, filter);
        if (filter == BILINEAR) {
            levels = LINEAR(levels, c, point.down);
        } else {
            __m256d a = along_row_avx2(source, point, point.y - 1, filter);
            __m256d d = along_row_avx2(source, point, point.y + 2, filter);
            levels = CUBIC(a, levels, c, d, point.down);
        }
    }
    __m128i whole = _mm256_cvttpd_epi32(levels);
    __m128i words = _mm_packs_epi32(whole, whole);
    return (uint32_t)_mm_cvtsi128_si32(_mm_packus_epi16(words, words));
}

static AVX2 void interpolate_all_avx2(Pixels source, const double *matrix, int filter, uint32_t fill, Pixels out) {
    if (filter == BILINEAR) {
        FOR_EACH_PIXEL(interpolate_avx2, BILINEAR)
    } else {
        FOR_EACH_PIXEL(interpolate_avx2, BICUBIC)
    }
}
#endif

static int64_t to_fixed_point(double number) { return (int64_t)floor(number * 65536.0 + 0.5); }

/* Pillow finds the nearest pixel with 16 bits after the point, as long as no coordinate reaches 32,768. */
static void take_nearest(Pixels source, const double *matrix, uint32_t fill, Pixels out) {
    int64_t across_step = to_fixed_point(matrix[0]);
    int64_t along_step = to_fixed_point(matrix[3]);
    int64_t first_across = to_fixed_point(matrix[2] + matrix[0] * 0.5 + matrix[1] * 0.5);
    int64_t first_along = to_fixed_point(matrix[5] + matrix[3] * 0.5 + matrix[4] * 0.5);
    for (int y = 0; y < out.height; y++) {
        uint32_t *to = row_of(out, y);
        int64_t across = first_across + y * to_fixed_point(matrix[1]);
        int64_t along = first_along + y * to_fixed_point(matrix[4]);
        for (int x = 0; x < out.width; x++, across += across_step, along += along_step) {
            int64_t column = across >> 16;
            int64_t row = along >> 16;
            bool is_inside = column >= 0 && column < source.width && row >= 0 && row < source.height;
            to[x] = is_inside ? row_of(source, (int)row)[column] : fill;
        }
    }
}

void affine(Pixels source, const double *matrix, int filter, uint32_t fill, Pixels out) {
    if (filter == NEAREST) {
        take_nearest(source, matrix, fill, out);
        return;
    }
#if HAS_AVX2_CODE
    if (use_avx2) {
        interpolate_all_avx2(source, matrix, filter, fill, out);
        return;
    }
#endif
    interpolate_all(source, matrix, filter, fill, out);
}
