/* The first words of the Mersenne Twister, MT19937, for many seeds at once.
 *
 * Word i depends only on words i, i + 1 and i + 397 of the seeded state, so the rest of it is never made. */
#include "kernels.h"

enum { LANES = 64, FAR = 397 };

INLINE uint32_t next_seeded(uint32_t word, uint32_t position) { return 1812433253u * (word ^ word >> 30) + position; }

INLINE uint32_t output_of(uint32_t own, uint32_t next, uint32_t far) {
    uint32_t joined = (own & 0x80000000u) | (next & 0x7fffffffu);
    uint32_t word = far ^ joined >> 1 ^ (joined & 1u) * 0x9908b0dfu;
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680u;
    word ^= word << 15 & 0xefc60000u;
    return word ^ word >> 18;
}

/* `out` gets `word_count` words for the first seed, then those for the second, and so on. */
INLINE void first_words_loop(const uint32_t *seeds, ptrdiff_t seed_count, int word_count, uint32_t *out) {
    for (ptrdiff_t start = 0; start < seed_count; start += LANES) {
        int count = seed_count - start < LANES ? (int)(seed_count - start) : LANES;
        uint32_t far[LANES] = {0};
        for (int lane = 0; lane < count; lane++) {
            far[lane] = seeds[start + lane];
        }
        for (uint32_t position = 1; position <= FAR; position++) {
            for (int lane = 0; lane < LANES; lane++) {
                far[lane] = next_seeded(far[lane], position);
            }
        }
        for (int lane = 0; lane < count; lane++) {
            uint32_t own = seeds[start + lane];
            for (uint32_t position = 0; position < (uint32_t)word_count; position++) {
                uint32_t next = next_seeded(own, position + 1);
                *out++ = output_of(own, next, far[lane]);
                own = next;
                far[lane] = next_seeded(far[lane], FAR + position + 1);
            }
        }
    }
}
FOR_EACH_PROCESSOR(first_words, (const uint32_t *seeds, ptrdiff_t seed_count, int word_count, uint32_t *out),
                   (seeds, seed_count, word_count, out))
