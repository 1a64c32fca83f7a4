/* Kernels that move pixels without changing them. */
#include <string.h>

#include "kernels.h"

INLINE void flip_loop(Pixels source, bool left_right, bool top_bottom, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint32_t *restrict from = row_of(source, top_bottom ? out.height - 1 - y : y);
        uint32_t *restrict to = row_of(out, y);
        if (!left_right) {
            memcpy(to, from, (size_t)out.width * 4);
            continue;
        }
        const uint32_t *last = from + out.width - 1;
        for (ptrdiff_t x = 0; x < out.width; x++) {
            to[x] = last[-x];
        }
    }
}
FOR_EACH_PROCESSOR(flip, (Pixels source, bool left_right, bool top_bottom, Pixels out),
                   (source, left_right, top_bottom, out))

#if HAS_AVX2_CODE
/* These two do the start of a row of colour, and return how many pixels that was. They move 16 bytes for each 12 that
 * they need, so they stop short of the row's end. */
static AVX2 int unpack_start_avx2(const uint8_t *from, int width, uint32_t *to) {
    const __m128i spread = _mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1);
    int x = 0;
    for (; x + 10 <= width; x += 8) {
        __m256i packed = _mm256_loadu2_m128i((const __m128i *)(from + 3 * x + 12), (const __m128i *)(from + 3 * x));
        _mm256_storeu_si256((__m256i *)(to + x), _mm256_shuffle_epi8(packed, _mm256_broadcastsi128_si256(spread)));
    }
    return x;
}

static AVX2 int pack_start_avx2(const uint32_t *from, int width, uint8_t *to) {
    const __m128i close_up = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    int x = 0;
    for (; x + 6 <= width; x += 4) {
        __m128i pixels = _mm_loadu_si128((const __m128i *)(from + x));
        _mm_storeu_si128((__m128i *)(to + 3 * x), _mm_shuffle_epi8(pixels, close_up));
    }
    return x;
}
#endif

/* Makes pixels from rows that have one byte for each of 1 or 3 bands. */
void unpack(const uint8_t *source, ptrdiff_t stride, int bands, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint8_t *restrict from = source + y * stride;
        uint32_t *restrict to = row_of(out, y);
        ptrdiff_t x = 0;
        if (bands == 1) {
            for (; x < out.width; x++) {
                to[x] = from[x] * 0x010101u;
            }
            continue;
        }
#if HAS_AVX2_CODE
        if (use_avx2) {
            x = unpack_start_avx2(from, out.width, to);
        }
#endif
        for (; x < out.width; x++) {
            to[x] = from[3 * x] | from[3 * x + 1] << 8 | from[3 * x + 2] << 16;
        }
    }
}

/* The reverse of `unpack`, with no gap between the rows. */
void pack(Pixels source, int bands, uint8_t *out) {
    for (int y = 0; y < source.height; y++) {
        const uint32_t *restrict from = row_of(source, y);
        uint8_t *restrict to = out + (ptrdiff_t)y * source.width * bands;
        ptrdiff_t x = 0;
        if (bands == 1) {
            for (; x < source.width; x++) {
                to[x] = (uint8_t)from[x];
            }
            continue;
        }
#if HAS_AVX2_CODE
        if (use_avx2) {
            x = pack_start_avx2(from, source.width, to);
        }
#endif
        for (; x < source.width; x++) {
            memcpy(to + 3 * x, from + x, 3);
        }
    }
}
