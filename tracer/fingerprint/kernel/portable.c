/* The kernel's steps in plain C. They also take the blocks that the AVX2 steps decline. */
#include <float.h>
#include <math.h>

#include "kernel.h"

uint64_t portable_hash(const uint8_t *data, int64_t words, uint64_t first_word) {
    uint64_t total = 0;
    for (int64_t i = 0; i < words; i++) {
        uint64_t word;
        memcpy(&word, data + 8 * i, sizeof word);
        total += hash_term(word, first_word + (uint64_t)i);
    }
    return total;
}

/* By memcpy, because a tensor made from a buffer may have any alignment. */
#define DECODE(type, expression)                                                                   \
    for (int64_t i = 0; i < count; i++) {                                                          \
        type stored;                                                                               \
        memcpy(&stored, data + i * (int64_t)sizeof stored, sizeof stored);                         \
        values[i] = (double)(expression);                                                          \
    }

void portable_decode(const uint8_t *restrict data, int64_t count, Encoding encoding,
                     const double *byte_values, double *restrict values) {
    switch (encoding) {
    case FLOAT32: DECODE(float, stored) break;
    case BFLOAT16: DECODE(uint16_t, float_from_bits((uint32_t)stored << 16)) break;
    case FLOAT16: DECODE(uint16_t, float_from_half(stored)) break;
    case FLOAT64: DECODE(double, stored) break;
    case INT16: DECODE(int16_t, stored) break;
    case INT32: DECODE(int32_t, stored) break;
    case INT64: DECODE(int64_t, stored) break;
    case UINT16: DECODE(uint16_t, stored) break;
    case UINT32: DECODE(uint32_t, stored) break;
    case UINT64: DECODE(uint64_t, stored) break;
    default: DECODE(uint8_t, byte_values[256 * (encoding - FIRST_BYTE_TABLE) + stored])
    }
}

/* Sums kept side by side: the compiler may not reorder one sum, but it can vectorise several. */
enum { STREAMS = 8 };

/* Replaces what is not finite by zero. `values` has room for a multiple of STREAMS. */
Magnitudes portable_measure_and_clean(double *values, int64_t count) {
    while (count % STREAMS) values[count++] = 0;

    double largest[STREAMS] = {0}, nonfinite[STREAMS] = {0}, squares[STREAMS] = {0};
    for (int64_t i = 0; i < count; i += STREAMS)
#pragma GCC unroll 1
        for (int s = 0; s < STREAMS; s++) {
            double value = values[i + s];
            bool finite = fabs(value) <= DBL_MAX;
            nonfinite[s] += finite ? 0.0 : 1.0;
            values[i + s] = value = finite ? value : 0.0;
            largest[s] = fabs(value) > largest[s] ? fabs(value) : largest[s];
        }
    Magnitudes block = {0};
    for (int s = 0; s < STREAMS; s++) {
        block.nonfinite += (uint64_t)nonfinite[s];
        if (largest[s] > block.max_abs) block.max_abs = largest[s];
    }

    /* Only float64 gets far enough from 1 for its squares to overflow or vanish. */
    double scale = block.max_abs > 0x1p400 ? 0x1p-600 : block.max_abs < 0x1p-400 ? 0x1p600 : 1;
    for (int64_t i = 0; i < count; i += STREAMS)
#pragma GCC unroll 1
        for (int s = 0; s < STREAMS; s++) {
            double scaled = values[i + s] * scale;
            squares[s] += scaled * scaled;
        }
    double total = 0;
    for (int s = 0; s < STREAMS; s++) total += squares[s];
    block.norm = sqrt(total) / scale;
    return block;
}

#define SIGN(bits, bit) ((bits) >> (bit) & 1 ? -1.0 : 1.0)
#define SIGNS(bits) {SIGN(bits, 0), SIGN(bits, 1), SIGN(bits, 2), SIGN(bits, 3)}
#define SIGNS_4(first) SIGNS(first), SIGNS(first + 1), SIGNS(first + 2), SIGNS(first + 3)
static const double NIBBLE_SIGNS[16][4] = {SIGNS_4(0), SIGNS_4(4), SIGNS_4(8), SIGNS_4(12)};

void portable_sketch(const double *restrict values, int64_t count, uint64_t first_index,
                     WideSums *restrict sums) {
    int64_t first_lane = (int64_t)(first_index % ROW);
    for (uint64_t row = first_index / ROW; count > 0; row++, first_lane = 0) {
        uint64_t key = row_key(row);
        double *lanes = sums->by_rotation[rotation_of(key)];
        sums->used |= 1u << rotation_of(key);
        int64_t length = min_int64(count, ROW - first_lane);
        if (length == ROW)
            for (int lane = 0; lane < ROW; lane += 4)
                for (int i = 0; i < 4; i++)
                    lanes[lane + i] += NIBBLE_SIGNS[key >> lane & 15][i] * values[lane + i];
        else
            for (int64_t i = 0; i < length; i++)
                lanes[first_lane + i] += NIBBLE_SIGNS[key >> (first_lane + i) & 1][0] * values[i];
        values += length;
        count -= length;
    }
}
