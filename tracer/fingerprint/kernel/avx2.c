/* The kernel's steps for AVX2. Only these functions are compiled for it, so the file loads on any
   x86-64. */
#include "kernel.h"

#if HAVE_AVX2
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
/* Inlined into one loop per encoding, in which the tests of `encoding` fold away. */
#define INLINE static inline __attribute__((always_inline)) TARGET

enum { ROWS_PREFETCH_DISTANCE = 4096 };

bool avx2_is_supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

INLINE __m256i load(const uint8_t *data) { return _mm256_loadu_si256((const __m256i *)data); }

/* Any address will do: a prefetch never faults. */
INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_T1); }

INLINE __m256i scramble_4(__m256i z) {
    __m256i swapped = _mm256_shuffle_epi32(z, _MM_SHUFFLE(2, 3, 0, 1));
    return _mm256_add_epi64(_mm256_mul_epu32(z, swapped), swapped);
}

TARGET uint64_t avx2_hash(const uint8_t *data, int64_t words, uint64_t first_word,
                          uintptr_t *ahead) {
    const __m256i salt = _mm256_set1_epi64x((int64_t)HASH_SALT);
    const __m256i step = _mm256_set1_epi64x((int64_t)(4 * GOLDEN));
    uint64_t lanes[4];
    for (unsigned i = 0; i < 4; i++) lanes[i] = (first_word + i + 1) * GOLDEN;
    __m256i keys = load((const uint8_t *)lanes), totals = _mm256_setzero_si256();

    int64_t done = 0;
    uintptr_t upcoming = *ahead;
    for (; done + 16 <= words; done += 16, data += 128, upcoming += 64) {
        prefetch(upcoming);
        for (int i = 0; i < 4; i++) {
            __m256i once = scramble_4(_mm256_xor_si256(load(data + 32 * i), keys));
            totals = _mm256_add_epi64(totals, scramble_4(_mm256_xor_si256(once, salt)));
            keys = _mm256_add_epi64(keys, step);
        }
    }
    *ahead = upcoming;
    _mm256_storeu_si256((__m256i *)lanes, totals);
    uint64_t total = lanes[0] + lanes[1] + lanes[2] + lanes[3];
    return total + portable_hash(data, words - done, first_word + (uint64_t)done);
}

/* Without their signs, floats order as their bits do, with infinity and NaN last. */
INLINE __m256i larger_bits(__m256i largest, __m256i numbers, bool wide) {
    if (wide)
        return _mm256_max_epu32(largest, _mm256_and_si256(numbers, _mm256_set1_epi32(INT32_MAX)));
    return _mm256_max_epu16(largest, _mm256_and_si256(numbers, _mm256_set1_epi16(INT16_MAX)));
}

INLINE __m256i largest_bits(const uint8_t *data, int64_t bytes, bool wide) {
    __m256i even = _mm256_setzero_si256(), odd = even;
    for (; bytes >= 64; bytes -= 64, data += 64) {
        even = larger_bits(even, load(data), wide);
        odd = larger_bits(odd, load(data + 32), wide);
    }
    if (bytes) {
        uint8_t padded[64] = {0};
        memcpy(padded, data, (size_t)bytes);
        even = larger_bits(even, load(padded), wide);
        odd = larger_bits(odd, load(padded + 32), wide);
    }
    return larger_bits(even, odd, wide);
}

INLINE float largest_of(__m256i eight, Encoding encoding) {
    if (encoding != FLOAT32)
        eight = _mm256_srli_epi32(_mm256_max_epu16(eight, _mm256_slli_epi32(eight, 16)), 16);
    __m128i four = _mm_max_epu32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    __m128i two = _mm_max_epu32(four, _mm_srli_si128(four, 8));
    uint32_t bits = (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(two, _mm_srli_si128(two, 4)));
    if (encoding == FLOAT16) return float_from_half((uint16_t)bits);
    return float_from_bits(encoding == FLOAT32 ? bits : bits << 16);
}

/* Not finite if any number is not. */
TARGET float avx2_max_abs(const uint8_t *data, int64_t count, Encoding encoding) {
    if (encoding == FLOAT32) return largest_of(largest_bits(data, 4 * count, true), encoding);
    return largest_of(largest_bits(data, 2 * count, false), encoding);
}

#define SIGN(bits, bit) ((bits) >> (bit) & 1 ? -1.0f : 1.0f)
#define SIGNS(b)                                                                                   \
    {SIGN(b, 0), SIGN(b, 1), SIGN(b, 2), SIGN(b, 3), SIGN(b, 4), SIGN(b, 5), SIGN(b, 6), SIGN(b, 7)}
#define SIGNS_4(b) SIGNS(b), SIGNS(b + 1), SIGNS(b + 2), SIGNS(b + 3)
#define SIGNS_16(b) SIGNS_4(b), SIGNS_4(b + 4), SIGNS_4(b + 8), SIGNS_4(b + 12)
#define SIGNS_64(b) SIGNS_16(b), SIGNS_16(b + 16), SIGNS_16(b + 32), SIGNS_16(b + 48)
static const _Alignas(32) float BYTE_SIGNS[256][8] = {
    SIGNS_64(0), SIGNS_64(64), SIGNS_64(128), SIGNS_64(192)};

INLINE __m256 load_8(const uint8_t *row, int eighth, Encoding encoding) {
    if (encoding == FLOAT32) return _mm256_castsi256_ps(load(row + 32 * eighth));
    __m128i halves = _mm_loadu_si128((const __m128i *)(row + 16 * eighth));
    if (encoding == FLOAT16) return _mm256_cvtph_ps(halves);
    /* Both 128-bit lanes get all eight, so that one shuffle can widen them. */
    const __m256i widen = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                            -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), widen));
}

typedef struct {
    __m256 squares[4];
    uint32_t used;
} Running;

INLINE void add_row(const uint8_t *data, Encoding encoding, uint64_t row, NarrowSums *sums,
                    Running *running) {
    uint64_t key = row_key(row);
    float *lanes = sums->by_rotation[rotation_of(key)];
    running->used |= 1u << rotation_of(key);
    for (int i = 0; i < 4; i++) {
        __m256 numbers = load_8(data, i, encoding);
        __m256 signs = _mm256_load_ps(BYTE_SIGNS[key >> 8 * i & 0xFF]);
        __m256 before = _mm256_load_ps(lanes + 8 * i);
        _mm256_store_ps(lanes + 8 * i, _mm256_fmadd_ps(numbers, signs, before));
        running->squares[i] = _mm256_fmadd_ps(numbers, numbers, running->squares[i]);
    }
}

INLINE double sum_of(const __m256 *parts) {
    __m256 eight = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    __m256d four = _mm256_cvtps_pd(_mm256_castps256_ps128(eight)) +
                   _mm256_cvtps_pd(_mm256_extractf128_ps(eight, 1));
    return (four[0] + four[1]) + (four[2] + four[3]);
}

INLINE double sketch_run(const uint8_t *data, int64_t count, Encoding encoding,
                         uint64_t first_index, NarrowSums *sums, uintptr_t *ahead) {
    const int64_t size = encoding == FLOAT32 ? 4 : 2;
    Running running = {.used = sums->used};
    uintptr_t upcoming = *ahead;
    uint64_t row = first_index / ROW;
    for (int64_t first_lane = (int64_t)(first_index % ROW); count > 0; first_lane = 0) {
        if (first_lane || count < ROW) {
            int64_t length = min_int64(count, ROW - first_lane);
            uint8_t padded[4 * ROW] = {0};
            memcpy(padded + first_lane * size, data, (size_t)(length * size));
            add_row(padded, encoding, row++, sums, &running);
            data += length * size;
            count -= length;
        }
        for (; count >= ROW; count -= ROW, data += ROW * size) {
            prefetch(upcoming);
            upcoming += (uintptr_t)(ROW * size / 2);
            add_row(data, encoding, row++, sums, &running);
        }
    }
    sums->used = running.used;
    *ahead = upcoming;

    return sum_of(running.squares);
}

TARGET double avx2_sketch_and_sum_squares(const uint8_t *data, int64_t count, Encoding encoding,
                                          uint64_t first_index, NarrowSums *sums,
                                          uintptr_t *ahead) {
    if (encoding == FLOAT32) return sketch_run(data, count, FLOAT32, first_index, sums, ahead);
    if (encoding == BFLOAT16) return sketch_run(data, count, BFLOAT16, first_index, sums, ahead);
    return sketch_run(data, count, FLOAT16, first_index, sums, ahead);
}

INLINE Totals whole_rows(const uint8_t *data, int64_t rows, Encoding encoding, uint64_t first_word,
                         uint64_t row, NarrowSums *sums) {
    const int vectors = encoding == FLOAT32 ? 4 : 2; /* in a row */
    const __m256i salt = _mm256_set1_epi64x((int64_t)HASH_SALT);
    const __m256i step = _mm256_set1_epi64x((int64_t)(4 * GOLDEN));
    uint64_t lanes[4];
    for (unsigned i = 0; i < 4; i++) lanes[i] = (first_word + i + 1) * GOLDEN;
    __m256i keys = load((const uint8_t *)lanes), hashes = _mm256_setzero_si256(), largest = hashes;
    double squares = 0;

    while (rows > 0) {
        int64_t run = min_int64(rows, BLOCK / ROW);
        /* Stored first, so that each byte of a key is one load below and no chain of shifts. */
        uint64_t row_keys[BLOCK / ROW];
        for (int64_t i = 0; i < run; i++) row_keys[i] = row_key(row++);
        __m256 sum[4] = {0};
        for (int64_t at = 0; at < run; at++, data += 32 * vectors) {
            const uint8_t *key = (const uint8_t *)&row_keys[at];
            float *bucket = sums->by_rotation[key[7] >> 3];
            for (int i = 0; i < vectors; i++) {
                if (i % 2 == 0) prefetch((uintptr_t)data + 32 * i + ROWS_PREFETCH_DISTANCE);
                __m256i bits = load(data + 32 * i);
                __m256i once = scramble_4(_mm256_xor_si256(bits, keys));
                hashes = _mm256_add_epi64(hashes, scramble_4(_mm256_xor_si256(once, salt)));
                keys = _mm256_add_epi64(keys, step);
                largest = larger_bits(largest, bits, encoding == FLOAT32);
            }
            for (int i = 0; i < 4; i++) {
                __m256 numbers = load_8(data, i, encoding);
                __m256 signs = _mm256_load_ps(BYTE_SIGNS[key[i]]);
                __m256 before = _mm256_load_ps(bucket + 8 * i);
                _mm256_store_ps(bucket + 8 * i, _mm256_fmadd_ps(numbers, signs, before));
                sum[i] = _mm256_fmadd_ps(numbers, numbers, sum[i]);
            }
        }
        squares += sum_of(sum);
        rows -= run;
    }
    sums->used = UINT32_MAX;
    _mm256_storeu_si256((__m256i *)lanes, hashes);
    uint64_t hash = lanes[0] + lanes[1] + lanes[2] + lanes[3];
    return (Totals){hash, squares, largest_of(largest, encoding)};
}

TARGET Totals avx2_rows(const uint8_t *data, int64_t rows, Encoding encoding, uint64_t first_word,
                        uint64_t first_row, NarrowSums *sums) {
    if (encoding == FLOAT32) return whole_rows(data, rows, FLOAT32, first_word, first_row, sums);
    if (encoding == BFLOAT16) return whole_rows(data, rows, BFLOAT16, first_word, first_row, sums);
    return whole_rows(data, rows, FLOAT16, first_word, first_row, sums);
}
#endif
