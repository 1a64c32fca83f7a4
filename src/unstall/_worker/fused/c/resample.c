/* Resizes in two passes, one along each axis, and rounds to 8 bits after each. */
#include <stdlib.h>
#include <string.h>

#include "weights.h"

enum { HALF = 1 << (WEIGHT_BITS - 1) };

INLINE uint8_t to_level(int32_t sum) { return (uint8_t)clamp(sum >> WEIGHT_BITS, 0, 255); }

static void horizontal_portable(Pixels source, const Weights *weights, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        uint8_t *to = bytes_of_row(out, y);
        for (ptrdiff_t x = 0; x < out.width; x++) {
            const uint8_t *from = (const uint8_t *)(row_of(source, y) + weights->starts[x]);
            const int32_t *factors = weights->whole + x * weights->taps;
            int32_t sums[4] = {HALF, HALF, HALF, HALF};
            for (ptrdiff_t tap = 0; tap < weights->taps; tap++) {
                for (int band = 0; band < 4; band++) {
                    sums[band] += from[4 * tap + band] * factors[tap];
                }
            }
            for (int band = 0; band < 4; band++) {
                to[4 * x + band] = to_level(sums[band]);
            }
        }
    }
}

static void vertical_portable(Pixels source, const Weights *weights, Pixels out) {
    enum { CHUNK = 1024 };
    int32_t sums[CHUNK];
    for (int y = 0; y < out.height; y++) {
        const int32_t *factors = weights->whole + (ptrdiff_t)y * weights->taps;
        for (int start = 0; start < 4 * out.width; start += CHUNK) {
            int count = clamp(4 * out.width - start, 0, CHUNK);
            for (int i = 0; i < count; i++) {
                sums[i] = HALF;
            }
            for (int tap = 0; tap < weights->taps; tap++) {
                const uint8_t *from = bytes_of_row(source, weights->starts[y] + tap) + start;
                for (int i = 0; i < count; i++) {
                    sums[i] += from[i] * factors[tap];
                }
            }
            uint8_t *to = bytes_of_row(out, y) + start;
            for (int i = 0; i < count; i++) {
                to[i] = to_level(sums[i]);
            }
        }
    }
}

#if HAS_AVX2_CODE
/* Eight sums, kept apart for the high and the low parts of the weights. */
typedef struct {
    __m256i high;
    __m256i low;
} Sums;

INLINE AVX2 Sums no_sums(void) { return (Sums){_mm256_setzero_si256(), _mm256_set1_epi32(HALF)}; }

/* `levels` has a pair of 16-bit levels for each sum. */
INLINE AVX2 void add_pair(Sums *sums, __m256i levels, const SplitPair *pair) {
    int32_t high, low;
    memcpy(&high, pair->high, 4);
    memcpy(&low, pair->low, 4);
    sums->high = _mm256_add_epi32(sums->high, _mm256_madd_epi16(levels, _mm256_set1_epi32(high)));
    sums->low = _mm256_add_epi32(sums->low, _mm256_madd_epi16(levels, _mm256_set1_epi32(low)));
}

INLINE AVX2 __m256i total_of(Sums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low), WEIGHT_BITS);
}

INLINE AVX2 __m256i to_words(Sums first, Sums second) { return _mm256_packs_epi32(total_of(first), total_of(second)); }

/* Makes one pixel in each of four rows, and returns them as 16-bit levels: rows 0 and 2, then rows 1 and 3. */
INLINE AVX2 __m256i four_rows(const uint32_t *const *rows, int start, const SplitPair *pairs, int taps) {
    /* Each puts the same band of two neighbouring pixels side by side. */
    const __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    const __m256i last_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
    Sums sums[2] = {no_sums(), no_sums()};
    int tap = 0;
    for (; tap + 4 <= taps; tap += 4, pairs += 2) {
        for (int half = 0; half < 2; half++) {
            __m256i pixels = _mm256_loadu2_m128i((const __m128i *)(rows[2 * half + 1] + start + tap),
                                                 (const __m128i *)(rows[2 * half] + start + tap));
            add_pair(&sums[half], _mm256_shuffle_epi8(pixels, first_two), pairs);
            add_pair(&sums[half], _mm256_shuffle_epi8(pixels, last_two), pairs + 1);
        }
    }
    if (tap < taps) {
        for (int half = 0; half < 2; half++) {
            __m256i pixels = _mm256_set_m128i(_mm_loadu_si64(rows[2 * half + 1] + start + tap),
                                              _mm_loadu_si64(rows[2 * half] + start + tap));
            add_pair(&sums[half], _mm256_shuffle_epi8(pixels, first_two), pairs);
        }
    }
    return to_words(sums[0], sums[1]);
}

/* It works on four rows and two columns at a time. The last of each overlap those before. */
INLINE AVX2 void horizontal_with_taps(Pixels source, const Weights *weights, int taps, Pixels out) {
    const int *starts = weights->starts;
    const SplitPair *all_pairs = weights->pairs;
    for (int next_y = 0; next_y < out.height; next_y += 4) {
        int y = clamp(next_y, 0, out.height - 4);
        const uint32_t *rows[4] = {row_of(source, y), row_of(source, y + 1), row_of(source, y + 2),
                                   row_of(source, y + 3)};
        for (int next_x = 0; next_x < out.width; next_x += 2) {
            int x = clamp(next_x, 0, out.width - 2);
            const SplitPair *pairs = all_pairs + (ptrdiff_t)x * (taps / 2);
            __m256i left = four_rows(rows, starts[x], pairs, taps);
            __m256i right = four_rows(rows, starts[x + 1], pairs + taps / 2, taps);
            __m256i pixels = _mm256_shuffle_epi32(_mm256_packus_epi16(left, right), _MM_SHUFFLE(3, 1, 2, 0));
            __m128i even_rows = _mm256_castsi256_si128(pixels);
            __m128i odd_rows = _mm256_extracti128_si256(pixels, 1);
            _mm_storeu_si64(row_of(out, y) + x, even_rows);
            _mm_storeu_si64(row_of(out, y + 1) + x, odd_rows);
            _mm_storeu_si64(row_of(out, y + 2) + x, _mm_unpackhi_epi64(even_rows, even_rows));
            _mm_storeu_si64(row_of(out, y + 3) + x, _mm_unpackhi_epi64(odd_rows, odd_rows));
        }
    }
}

/* It works on eight pixels of a row at a time. The last eight overlap those before. */
INLINE AVX2 void vertical_with_taps(Pixels source, const Weights *weights, int taps, Pixels out) {
    const __m256i zero = _mm256_setzero_si256();
    for (int y = 0; y < out.height; y++) {
        const SplitPair *pairs = weights->pairs + (ptrdiff_t)y * (taps / 2);
        const int top = weights->starts[y];
        for (int next_x = 0; next_x < out.width; next_x += 8) {
            int x = clamp(next_x, 0, out.width - 8);
            Sums sums[4] = {no_sums(), no_sums(), no_sums(), no_sums()};
            for (int pair = 0; pair < taps / 2; pair++) {
                __m256i upper = _mm256_loadu_si256((const __m256i *)(row_of(source, top + 2 * pair) + x));
                __m256i lower = _mm256_loadu_si256((const __m256i *)(row_of(source, top + 2 * pair + 1) + x));
                __m256i left = _mm256_unpacklo_epi8(upper, lower);
                __m256i right = _mm256_unpackhi_epi8(upper, lower);
                add_pair(&sums[0], _mm256_unpacklo_epi8(left, zero), pairs + pair);
                add_pair(&sums[1], _mm256_unpackhi_epi8(left, zero), pairs + pair);
                add_pair(&sums[2], _mm256_unpacklo_epi8(right, zero), pairs + pair);
                add_pair(&sums[3], _mm256_unpackhi_epi8(right, zero), pairs + pair);
            }
            __m256i pixels = _mm256_packus_epi16(to_words(sums[0], sums[1]), to_words(sums[2], sums[3]));
            _mm256_storeu_si256((__m256i *)(row_of(out, y) + x), pixels);
        }
    }
}

/* The usual numbers of taps are given as constants, for which the compiler unrolls the loops. */
#define CALL_WITH_TAPS(function)                           \
    switch (weights->taps) {                               \
        case 2:                                            \
            function(source, weights, 2, out);             \
            break;                                         \
        case 4:                                            \
            function(source, weights, 4, out);             \
            break;                                         \
        case 6:                                            \
            function(source, weights, 6, out);             \
            break;                                         \
        case 8:                                            \
            function(source, weights, 8, out);             \
            break;                                         \
        default:                                           \
            function(source, weights, weights->taps, out); \
    }

static AVX2 void horizontal_avx2(Pixels source, const Weights *weights, Pixels out) {
    CALL_WITH_TAPS(horizontal_with_taps)
}

static AVX2 void vertical_avx2(Pixels source, const Weights *weights, Pixels out) {
    CALL_WITH_TAPS(vertical_with_taps)
}
#endif

static bool run_pass(Pixels source, Axis axis, int filter, bool is_vertical, Pixels out) {
    Weights weights;
    bool has_weights = compute_weights(axis, filter, &weights);
    void (*pass)(Pixels, const Weights *, Pixels) = is_vertical ? vertical_portable : horizontal_portable;
#if HAS_AVX2_CODE
    if (use_avx2 && weights.taps % 2 == 0 && out.width >= 8 && out.height >= 4) {
        pass = is_vertical ? vertical_avx2 : horizontal_avx2;
    }
#endif
    if (has_weights) {
        pass(source, &weights, out);
    }
    free_weights(&weights);
    return has_weights;
}

/* `source` holds just the spans that `find_source_span` gives. Returns false if memory ran out. */
bool resample(Pixels source, Axis x, Axis y, int filter, bool vertical_first, Pixels out) {
    bool keeps_width = x.source_length == x.out_length;
    bool keeps_height = y.source_length == y.out_length;
    if (keeps_width && keeps_height) {
        flip(source, false, false, out);
        return true;
    }
    if (keeps_width || keeps_height) {
        return run_pass(source, keeps_width ? y : x, filter, keeps_width, out);
    }

    Pixels between;
    between.width = vertical_first ? source.width : out.width;
    between.height = vertical_first ? out.height : source.height;
    between.stride = 4 * (ptrdiff_t)between.width;
    between.first = malloc((size_t)between.stride * (size_t)between.height);
    bool is_done = between.first && run_pass(source, vertical_first ? y : x, filter, vertical_first, between) &&
                   run_pass(between, vertical_first ? x : y, filter, !vertical_first, out);
    free(between.first);
    return is_done;
}
