/* Kernels that change the colours of pixels, and leave them where they are. */
#include <string.h>

#include "kernels.h"

INLINE int32_t band_of(uint32_t pixel, int band) { return (int32_t)(pixel >> 8 * band & 0xff); }

INLINE void to_grey_loop(Pixels source, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint32_t *restrict from = row_of(source, y);
        uint32_t *restrict to = row_of(out, y);
        for (int x = 0; x < out.width; x++) {
            /* The luma of ITU-R 601, with 16 bits after the point. */
            int32_t sum = 19595 * band_of(from[x], 0) + 38470 * band_of(from[x], 1) + 7471 * band_of(from[x], 2);
            uint32_t level = (uint32_t)(sum + 0x8000) >> 16;
            to[x] = level | level << 8 | level << 16;
        }
    }
}
FOR_EACH_PROCESSOR(to_grey, (Pixels source, Pixels out), (source, out))

/* `tables` has 256 levels for each of the three bands. */
void look_up(Pixels source, const uint8_t *tables, Pixels out) {
    uint32_t shifted[3][256];
    for (int band = 0; band < 3; band++) {
        for (int level = 0; level < 256; level++) {
            shifted[band][level] = (uint32_t)tables[256 * band + level] << 8 * band;
        }
    }
    for (int y = 0; y < out.height; y++) {
        const uint8_t *from = bytes_of_row(source, y);
        uint32_t *to = row_of(out, y);
        for (int x = 0; x < out.width; x++, from += 4) {
            to[x] = shifted[0][from[0]] | shifted[1][from[1]] | shifted[2][from[2]];
        }
    }
}

INLINE uint32_t blend_band(uint32_t from, uint32_t to, int band, float share) {
    float level = (float)band_of(from, band) + share * (float)(band_of(to, band) - band_of(from, band));
    return (uint32_t)clamp((int32_t)level, 0, 255) << 8 * band;
}

/* Goes `share` of the way from one image to the other. It may be below 0 or above 1. */
INLINE void blend_loop(Pixels from, Pixels to, float share, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint32_t *restrict a = row_of(from, y);
        const uint32_t *restrict b = row_of(to, y);
        uint32_t *restrict mixed = row_of(out, y);
        for (int x = 0; x < out.width; x++) {
            mixed[x] = blend_band(a[x], b[x], 0, share) | blend_band(a[x], b[x], 1, share) |
                       blend_band(a[x], b[x], 2, share);
        }
    }
}
FOR_EACH_PROCESSOR(blend, (Pixels from, Pixels to, float share, Pixels out), (from, to, share, out))

INLINE int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

/* Like `condition ? a : b`, in a form that compilers do not turn into a branch. */
INLINE int32_t choose(int32_t condition, int32_t a, int32_t b) { return b ^ ((a ^ b) & -condition); }

/* Returns hue, saturation and value as the bands of a pixel. Where the exact hue is a whole number, the roundings to
 * float decide between that and the one below, so they are those of Pillow. */
INLINE uint32_t to_hsv(uint32_t pixel) {
    int32_t red = band_of(pixel, 0), green = band_of(pixel, 1), blue = band_of(pixel, 2);
    int32_t value = larger(red, larger(green, blue));
    int32_t chroma = larger(value - red, larger(value - green, value - blue));
    int32_t is_red = red == value;
    int32_t is_green = green == value;
    int32_t base = choose(is_red, 0, choose(is_green, 2, 4));
    int32_t next = choose(is_red, green, choose(is_green, blue, red));
    int32_t previous = choose(is_red, blue, choose(is_green, red, green));

    float divisor = (float)larger(chroma, 1);
    float ahead = (float)(value - previous) / divisor;
    float behind = (float)(value - next) / divisor;
    float sixths = (float)((double)base + ahead - behind);
    double turns = sixths * (1.0 / 6.0) + 1.0;
    float turn = (float)(turns - (int32_t)turns);
    int32_t hue = (int32_t)(turn * 255.0);
    int32_t saturation = (int32_t)((float)(255 * chroma) / (float)larger(value, 1));
    return (uint32_t)(hue | saturation << 8 | value << 16);
}

/* Divides by 255, rounding down. It is right for any number below 65,535. */
INLINE int32_t over_255(int32_t number) { return (number + 1 + (number >> 8)) >> 8; }

INLINE uint32_t from_hsv(int32_t hue, int32_t saturation, int32_t value) {
    int32_t sector = over_255(6 * hue);
    int32_t within = 6 * hue - 255 * sector;
    int32_t slope = choose(sector & 1, within, 255 - within);
    int32_t least = over_255(value * (255 - saturation) + 127);
    /* This divides by 65,025 in two steps, each exact at these sizes. Compilers would not vectorise one. */
    int32_t middle = over_255((int32_t)((float)(value * (65025 - saturation * slope) + 32512) / 255.0f));
    /* Bit n of each mask says that a band has that level in sector n. Sector 6 is sector 0 again. */
    int32_t red = choose(0x61 >> sector & 1, value, choose(0x12 >> sector & 1, middle, least));
    int32_t green = choose(0x06 >> sector & 1, value, choose(0x49 >> sector & 1, middle, least));
    int32_t blue = choose(0x18 >> sector & 1, value, choose(0x24 >> sector & 1, middle, least));
    return (uint32_t)(red | green << 8 | blue << 16);
}

/* Converts to 8-bit HSV, adds `shift` to the hue modulo 256, and converts back. */
INLINE void shift_hue_loop(Pixels source, int shift, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint32_t *restrict from = row_of(source, y);
        uint32_t *restrict to = row_of(out, y);
        for (int x = 0; x < out.width; x++) {
            to[x] = to_hsv(from[x]);
        }
        for (int x = 0; x < out.width; x++) {
            to[x] = from_hsv((band_of(to[x], 0) + shift) & 0xff, band_of(to[x], 1), band_of(to[x], 2));
        }
    }
}
FOR_EACH_PROCESSOR(shift_hue, (Pixels source, int shift, Pixels out), (source, shift, out))

/* The mean of a pixel, counted five times, and its eight neighbours. The pixels at the edges stay as they are. */
INLINE void smooth_loop(Pixels source, Pixels out) {
    for (int y = 0; y < out.height; y++) {
        const uint8_t *restrict here = bytes_of_row(source, y);
        uint8_t *restrict to = bytes_of_row(out, y);
        memcpy(to, here, (size_t)out.width * 4);
        if (y == 0 || y == out.height - 1) {
            continue;
        }
        const uint8_t *restrict above = bytes_of_row(source, y - 1);
        const uint8_t *restrict below = bytes_of_row(source, y + 1);
        for (ptrdiff_t i = 4; i < 4 * (ptrdiff_t)(out.width - 1); i++) {
            uint16_t sum = (uint16_t)(above[i - 4] + above[i] + above[i + 4] + here[i - 4] + 5 * here[i] +
                                      here[i + 4] + below[i - 4] + below[i] + below[i + 4] + 6);
            to[i] = (uint8_t)(sum / 13);
        }
    }
}
FOR_EACH_PROCESSOR(smooth, (Pixels source, Pixels out), (source, out))

/* Adds to 256 counts for each of the first `bands` bands. */
void count_levels(Pixels source, int bands, uint32_t *counts) {
    for (int y = 0; y < source.height; y++) {
        const uint8_t *from = bytes_of_row(source, y);
        for (int x = 0; x < source.width; x++, from += 4) {
            counts[from[0]]++;
            if (bands == 3) {
                counts[256 + from[1]]++;
                counts[512 + from[2]]++;
            }
        }
    }
}
