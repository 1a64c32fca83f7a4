/* Turns bytes into a tensor's floats. `tables` has the float for each of the 256 levels of each band. */
#include "kernels.h"

/* The result has its bands one after another, or else side by side in each pixel. */
void to_floats(ByteImage source, const float *tables, bool channels_last, float *out) {
    ptrdiff_t out_band_stride = channels_last ? 1 : (ptrdiff_t)source.width * source.height;
    ptrdiff_t out_column_stride = channels_last ? source.bands : 1;
    for (ptrdiff_t y = 0; y < source.height; y++) {
        for (int band = 0; band < source.bands; band++) {
            const float *restrict table = tables + 256 * band;
            const uint8_t *restrict from = source.first + y * source.row_stride + band * source.band_stride;
            float *restrict to = out + y * source.width * out_column_stride + band * out_band_stride;
#pragma GCC unroll 8
            for (ptrdiff_t x = 0; x < source.width; x++) {
                to[x * out_column_stride] = table[from[x * source.column_stride]];
            }
        }
    }
}

#if HAS_AVX2_CODE
static AVX2 void stream_floats_avx2(ByteImage source, const float *tables, float *out) {
    const ptrdiff_t step = source.column_stride;
    for (int band = 0; band < source.bands; band++) {
        const float *table = tables + 256 * band;
        for (ptrdiff_t y = 0; y < source.height; y++) {
            const uint8_t *from = source.first + y * source.row_stride + band * source.band_stride;
            ptrdiff_t x = 0;
            for (; x < source.width && (uintptr_t)out % 16 != 0; x++) {
                *out++ = table[from[x * step]];
            }
            for (; x + 4 <= source.width; x += 4, out += 4) {
                const uint8_t *four = from + x * step;
                _mm_stream_ps(out, _mm_setr_ps(table[four[0]], table[four[step]], table[four[2 * step]],
                                               table[four[3 * step]]));
            }
            for (; x < source.width; x++) {
                *out++ = table[from[x * step]];
            }
        }
    }
    _mm_sfence();
}
#endif

/* Like `to_floats` with the bands one after another, for a result that this process will not read. Where it can, it
 * writes past the processor's cache, which then keeps what the next sample needs. */
void stream_floats(ByteImage source, const float *tables, float *out) {
#if HAS_AVX2_CODE
    if (use_avx2) {
        stream_floats_avx2(source, tables, out);
        return;
    }
#endif
    to_floats(source, tables, false, out);
}

/* Makes an image from the given rows and columns of the source, with its bands one after another. A row or a column
 * of -1 has the colour `fill`. */
void gather_floats(ByteImage source, const int32_t *rows, int height, const int32_t *columns, int width,
                   const uint8_t *fill, const float *tables, float *out) {
    for (int band = 0; band < source.bands; band++) {
        const float *restrict table = tables + 256 * band;
        const float padding = table[fill[band]];
        for (int y = 0; y < height; y++, out += width) {
            if (rows[y] < 0) {
                for (int x = 0; x < width; x++) {
                    out[x] = padding;
                }
                continue;
            }
            const uint8_t *restrict from = source.first + rows[y] * source.row_stride + band * source.band_stride;
#pragma GCC unroll 4
            for (int x = 0; x < width; x++) {
                out[x] = columns[x] < 0 ? padding : table[from[columns[x] * source.column_stride]];
            }
        }
    }
}
