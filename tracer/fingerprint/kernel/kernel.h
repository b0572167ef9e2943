/* What the parts of the fingerprint kernel share. docs/fingerprints.md is the definition. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel reads words as little-endian"
#endif

/* Raise it here and in native.py whenever the jobs or the functions' arguments change. */
#define INTERFACE_VERSION 2

#define GOLDEN 0x9E3779B97F4A7C15ULL
#define HASH_SALT 0xD6E8FEB86659FD93ULL

enum {
    TINY = 64,   /* TINY_BYTES of tracer/format/schema.py */
    ROW = 32,    /* numbers that share a key; also the count of buckets */
    BLOCK = 2048 /* numbers that are read from memory once and then worked on in the L1 cache */
};

/* As in native.py. */
typedef enum { PORTABLE, AVX2 } Variant;

/* As in encodings.py. The encodings from FIRST_BYTE_TABLE on are one byte, decoded by table. */
typedef enum {
    FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT16, INT32, INT64, UINT16, UINT32, UINT64, OPAQUE,
    FIRST_BYTE_TABLE
} Encoding;

/* A sketch in the making. Each rotation has its own sums by lane, so that no row needs rotating
   as it is added. The sums of a rotation that is not in `used` are zero. */
typedef struct {
    _Alignas(64) double by_rotation[ROW][ROW];
    uint32_t used;
} WideSums;

typedef struct {
    _Alignas(64) float by_rotation[ROW][ROW];
    uint32_t used;
} NarrowSums;

/* What one block adds to the fields other than hash and sketch. */
typedef struct {
    double norm, max_abs;
    uint64_t nonfinite;
} Magnitudes;

static inline int64_t min_int64(int64_t a, int64_t b) { return a < b ? a : b; }

static inline uint64_t scramble(uint64_t z) {
    return (z & 0xFFFFFFFF) * (z >> 32) + (z << 32 | z >> 32);
}

static inline uint64_t hash_term(uint64_t word, uint64_t position) {
    return scramble(scramble(word ^ (position + 1) * GOLDEN) ^ HASH_SALT);
}

/* SplitMix64. The low 32 bits are the signs of the row's lanes. */
static inline uint64_t row_key(uint64_t row) {
    uint64_t z = (row + 1) * GOLDEN;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ z >> 27) * 0x94D049BB133111EBULL;
    return z ^ z >> 31;
}

static inline unsigned rotation_of(uint64_t key) { return (unsigned)(key >> 59); }

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x400) /* subnormal: by way of an integer, which flush-to-zero leaves alone */
        return (float)magnitude * float_from_bits(sign | (127 - 24) << 23);
    uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

/* portable.c: every encoding and every value, in double precision. */
uint64_t portable_hash(const uint8_t *data, int64_t words, uint64_t first_word);
void portable_decode(const uint8_t *data, int64_t count, Encoding encoding,
                     const double *byte_values, double *values);
Magnitudes portable_measure_and_clean(double *values, int64_t count);
void portable_sketch(const double *values, int64_t count, uint64_t first_index, WideSums *sums);

/* avx2.c: FLOAT32, BFLOAT16 and FLOAT16 of ordinary size, in single precision.

   Only a block's first step reads from memory. So that memory does not idle during the others, the
   hash and the sketch each prefetch half as many bytes as they work on, advancing `*ahead`. */
#if defined(__x86_64__)
#define HAVE_AVX2 1
bool avx2_is_supported(void);
uint64_t avx2_hash(const uint8_t *data, int64_t words, uint64_t first_word, uintptr_t *ahead);
float avx2_max_abs(const uint8_t *data, int64_t count, Encoding encoding);
double avx2_sketch_and_sum_squares(const uint8_t *data, int64_t count, Encoding encoding,
                                   uint64_t first_index, NarrowSums *sums, uintptr_t *ahead);

/* All three steps in one loop, for whole rows that lie side by side in memory and in the whole. */
typedef struct {
    uint64_t hash;
    double squares;
    float max_abs;
} Totals;
Totals avx2_rows(const uint8_t *data, int64_t rows, Encoding encoding, uint64_t first_word,
                 uint64_t first_row, NarrowSums *sums);
#else
#define HAVE_AVX2 0
#endif
