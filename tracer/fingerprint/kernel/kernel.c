/* The entry points, and the pass that takes a tensor through every step block by block.

   No Python here: native.py loads the library with ctypes. It allocates nothing, keeps no state
   and leaves the floating-point modes alone. */
#include <math.h>

#include "kernel.h"
#include "walk.h"

#define EXPORT __attribute__((visibility("default")))

/* FINGERPRINT of tracer/format/fingerprint.py. */
typedef struct {
    uint64_t hash;
    double norm, max_abs;
    uint64_t nonfinite;
    float sketch[ROW];
} Fingerprint;

_Static_assert(sizeof(Fingerprint) == 160, "must match FINGERPRINT");

/* Single-precision sums are emptied this often, which keeps their error near one rounding. */
enum { BLOCKS_PER_DRAIN = 16 };

enum { PREFETCH_DISTANCE = 8192 };

typedef struct {
    Variant variant;
    uintptr_t ahead; /* the next address to prefetch */
    const double *byte_values;
    NarrowSums narrow;
    double narrow_squares; /* of the blocks that went into `narrow`; the others return a norm */
    WideSums wide;
    double buckets[2 * ROW]; /* at lane + rotation, not yet wrapped around */
    _Alignas(64) double values[BLOCK];
    _Alignas(64) uint8_t gathered[8 * BLOCK];
} Workspace;

static int64_t size_of(Encoding encoding) {
    switch (encoding) {
    case FLOAT64: case INT64: case UINT64: return 8;
    case FLOAT32: case INT32: case UINT32: return 4;
    case BFLOAT16: case FLOAT16: case INT16: case UINT16: return 2;
    default: return 1;
    }
}

#define COPY_STRIDED(size)                                                                         \
    for (int64_t i = 0; i < length; i++) memcpy(to + i * size, from + i * stride * size, size)

/* The next `count` numbers, side by side: where they lie if they are, or else in `gathered`. */
static const uint8_t *next_block(const uint8_t *data, Cursor *offsets, int64_t count, int64_t size,
                                 uint8_t *gathered) {
    if (cursor_run(offsets) >= count) {
        const uint8_t *block = data + offsets->value * size;
        cursor_advance(offsets, count);
        return block;
    }
    const int64_t stride = cursor_stride(offsets);
    for (int64_t done = 0, length; done < count; done += length) {
        const uint8_t *from = data + offsets->value * size;
        uint8_t *to = gathered + done * size;
        length = min_int64(cursor_line(offsets), count - done);
        if (stride == 1) memcpy(to, from, (size_t)(length * size));
        else if (size == 8) COPY_STRIDED(8);
        else if (size == 4) COPY_STRIDED(4);
        else if (size == 2) COPY_STRIDED(2);
        else COPY_STRIDED(1);
        cursor_advance(offsets, length);
    }
    return gathered;
}

static uint64_t hash_block(const uint8_t *block, int64_t bytes, uint64_t first_word,
                           Workspace *work) {
    int64_t words = bytes / 8;
    uint64_t total = 0;
    if (bytes % 8) {
        uint64_t padded = 0;
        memcpy(&padded, block + 8 * words, (size_t)(bytes % 8));
        total = hash_term(padded, first_word + (uint64_t)words);
    }
#if HAVE_AVX2
    if (work->variant == AVX2) return total + avx2_hash(block, words, first_word, &work->ahead);
#endif
    (void)work;
    return total + portable_hash(block, words, first_word);
}

static Magnitudes add_block(const uint8_t *block, int64_t count, Encoding encoding, Cursor *indices,
                            Workspace *work) {
#if HAVE_AVX2
    if (work->variant == AVX2 && encoding <= FLOAT16) {
        float max_abs = avx2_max_abs(block, count, encoding);
        /* In this range no square that matters overflows or vanishes in single precision. */
        if (max_abs == 0 || (max_abs >= 0x1p-44f && max_abs <= 0x1p56f)) {
            for (int64_t done = 0, length; done < count; done += length) {
                length = min_int64(cursor_run(indices), count - done);
                work->narrow_squares += avx2_sketch_and_sum_squares(
                    block + done * size_of(encoding), length, encoding, (uint64_t)indices->value,
                    &work->narrow, &work->ahead);
                cursor_advance(indices, length);
            }
            return (Magnitudes){.max_abs = max_abs};
        }
    }
#endif
    portable_decode(block, count, encoding, work->byte_values, work->values);
    Magnitudes magnitudes = portable_measure_and_clean(work->values, count);
    for (int64_t done = 0, length; done < count; done += length) {
        length = min_int64(cursor_run(indices), count - done);
        portable_sketch(work->values + done, length, (uint64_t)indices->value, &work->wide);
        cursor_advance(indices, length);
    }
    return magnitudes;
}

/* Moves NarrowSums or WideSums into their buckets, leaving them zero. */
#define DRAIN(sums, buckets)                                                                       \
    for (; (sums).used; (sums).used &= (sums).used - 1) {                                          \
        int rotation = __builtin_ctz((sums).used);                                                 \
        for (int lane = 0; lane < ROW; lane++) {                                                   \
            (buckets)[rotation + lane] += (sums).by_rotation[rotation][lane];                      \
            (sums).by_rotation[rotation][lane] = 0;                                                \
        }                                                                                          \
    }

/* Does the job that native.run describes, and returns the next. */
static const int64_t *fingerprint_one(const int64_t *job, Workspace *work, Fingerprint *out) {
    const uint8_t *data = (const uint8_t *)(uintptr_t)job[0];
    const int64_t count = job[1];
    const Encoding encoding = (Encoding)job[2];
    const int64_t size = size_of(encoding);
    Cursor indices, offsets;
    job = cursor_open(&indices, job[3], &count, job + 4);
    job = cursor_open(&offsets, 0, &count, job);

    const uint64_t bytes = (uint64_t)(count * size);
    const double nothing = encoding == OPAQUE ? NAN : 0;
    *out = (Fingerprint){hash_term(bytes, (bytes + 7) / 8), nothing, nothing, 0, {0}};
    for (int i = 0; i < 2 * ROW; i++) work->buckets[i] = nothing;
    work->narrow_squares = 0;

    for (int64_t done = 0; done < count; done += BLOCK) {
        int64_t length = min_int64(BLOCK, count - done);
        const uint8_t *block = next_block(data, &offsets, length, size, work->gathered);
        work->ahead = (uintptr_t)block + PREFETCH_DISTANCE;
        out->hash += hash_block(block, length * size, (uint64_t)(done * size / 8), work);
        if (encoding == OPAQUE) continue;
        Magnitudes magnitudes = add_block(block, length, encoding, &indices, work);
        if (magnitudes.norm > 0) out->norm = hypot(out->norm, magnitudes.norm);
        out->nonfinite += magnitudes.nonfinite;
        if (magnitudes.max_abs > out->max_abs) out->max_abs = magnitudes.max_abs;
        if ((done / BLOCK + 1) % BLOCKS_PER_DRAIN == 0) DRAIN(work->narrow, work->buckets)
    }
    out->norm = hypot(out->norm, sqrt(work->narrow_squares));
    DRAIN(work->narrow, work->buckets)
    DRAIN(work->wide, work->buckets)
    for (int i = 0; i < ROW; i++)
        out->sketch[i] = (float)(work->buckets[i] + work->buckets[i + ROW]);
    return job;
}

EXPORT void ranktrace_fingerprint(const int64_t *jobs, int64_t count, const double *byte_values,
                                  int64_t variant, Fingerprint *rows) {
    Workspace work; /* 45 KB: most of it needs no clearing */
    work.variant = (Variant)variant;
    work.byte_values = byte_values;
    memset(&work.narrow, 0, sizeof work.narrow);
    memset(&work.wide, 0, sizeof work.wide);
    for (int64_t i = 0; i < count; i++) jobs = fingerprint_one(jobs, &work, &rows[i]);
}

EXPORT int ranktrace_best_variant(void) {
#if HAVE_AVX2
    if (avx2_is_supported()) return AVX2;
#endif
    return PORTABLE;
}

EXPORT int ranktrace_interface_version(void) { return INTERFACE_VERSION; }
