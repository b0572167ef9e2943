/* The entry points, and the pass that takes a tensor through every step block by block.

   No Python here: native.py loads the library with ctypes. It keeps no state and leaves the
   floating-point modes alone. */
#include <math.h>
#include <stdlib.h>

#include "gather.h"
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

/* Numbers after which single-precision sums are emptied, which keeps their error near one
   rounding. As many of a strided tensor are gathered at a time. */
enum { SPAN = 16 * BLOCK };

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
    _Alignas(64) uint8_t small_room[8 * BLOCK];
    uint8_t *large_room; /* for a span, once one is needed: too much for a thread's stack */
} Workspace;

static int64_t size_of(Encoding encoding) {
    switch (encoding) {
    case FLOAT64: case INT64: case UINT64: return 8;
    case FLOAT32: case INT32: case UINT32: return 4;
    case BFLOAT16: case FLOAT16: case INT16: case UINT16: return 2;
    default: return 1;
    }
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

/* In this range no square that matters overflows or vanishes. */
static inline bool suits_single_precision(float max_abs) {
    return max_abs == 0 || (max_abs >= 0x1p-44f && max_abs <= 0x1p56f);
}

static Magnitudes add_block(const uint8_t *block, int64_t count, Encoding encoding, Cursor *indices,
                            Workspace *work) {
#if HAVE_AVX2
    if (work->variant == AVX2 && encoding <= FLOAT16) {
        float max_abs = avx2_max_abs(block, count, encoding);
        if (suits_single_precision(max_abs)) {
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

/* The quick way for whole rows, which most tensors can take. `narrow` is empty. */
static bool add_rows(const uint8_t *data, int64_t count, Encoding encoding, uint64_t first_word,
                     Cursor *indices, Workspace *work, Fingerprint *out) {
#if HAVE_AVX2
    if (work->variant != AVX2 || encoding > FLOAT16 || count < BLOCK) return false;
    if (cursor_run(indices) < count || indices->value % ROW) return false;
    Totals totals = avx2_rows(data, count / ROW, encoding, first_word,
                              (uint64_t)indices->value / ROW, &work->narrow);
    if (!suits_single_precision(totals.max_abs)) {
        memset(&work->narrow, 0, sizeof work->narrow);
        return false;
    }
    out->hash += totals.hash;
    if (totals.max_abs > out->max_abs) out->max_abs = totals.max_abs;
    work->narrow_squares += totals.squares;
    cursor_advance(indices, count);
    return true;
#else
    return false;
#endif
}

/* `first_word` is the place of `data` among the tensor's words. */
static void add_span(const uint8_t *data, int64_t count, Encoding encoding, uint64_t first_word,
                     Cursor *indices, Workspace *work, Fingerprint *out) {
    const int64_t size = size_of(encoding), in_rows = count / ROW * ROW;
    int64_t done = add_rows(data, in_rows, encoding, first_word, indices, work, out) ? in_rows : 0;
    for (; done < count; done += BLOCK) {
        const int64_t length = min_int64(BLOCK, count - done);
        const uint8_t *block = data + done * size;
        work->ahead = (uintptr_t)block + PREFETCH_DISTANCE;
        out->hash += hash_block(block, length * size, first_word + (uint64_t)(done * size / 8), work);
        if (encoding == OPAQUE) continue;
        Magnitudes magnitudes = add_block(block, length, encoding, indices, work);
        if (magnitudes.norm > 0) out->norm = hypot(out->norm, magnitudes.norm);
        out->nonfinite += magnitudes.nonfinite;
        if (magnitudes.max_abs > out->max_abs) out->max_abs = magnitudes.max_abs;
    }
    DRAIN(work->narrow, work->buckets)
}

/* Does one job that native.Jobs describes, and returns the next. A tiny tensor's bytes go to
   `*values`, which moves on. */
static const int64_t *fingerprint_one(const uint8_t *data, const int64_t *job, Workspace *work,
                                      Fingerprint *out, uint8_t **values) {
    const int64_t count = job[0];
    const Encoding encoding = (Encoding)job[1];
    const int64_t size = size_of(encoding);
    Cursor indices, offsets;
    job = cursor_open(&indices, job[2], &count, job + 3);
    job = cursor_open(&offsets, 0, &count, job);

    const uint64_t bytes = (uint64_t)(count * size);
    const double nothing = encoding == OPAQUE ? NAN : 0;
    *out = (Fingerprint){hash_term(bytes, (bytes + 7) / 8), nothing, nothing, 0, {0}};
    for (int i = 0; i < 2 * ROW; i++) work->buckets[i] = nothing;
    work->narrow_squares = 0;

    uint8_t *room = work->small_room;
    int64_t span = SPAN;
    if (count > BLOCK && cursor_run(&offsets) < count) {
        if (!work->large_room) work->large_room = malloc(8 * SPAN);
        if (work->large_room) room = work->large_room;
        else span = BLOCK;
    }
    for (int64_t done = 0; done < count; done += span) {
        const int64_t length = min_int64(span, count - done);
        const uint8_t *numbers = gather(data, &offsets, length, size, room);
        if (bytes <= TINY) *values = (uint8_t *)memcpy(*values, numbers, bytes) + TINY;
        add_span(numbers, length, encoding, (uint64_t)(done * size / 8), &indices, work, out);
    }
    out->norm = hypot(out->norm, sqrt(work->narrow_squares));
    DRAIN(work->wide, work->buckets)
    for (int i = 0; i < ROW; i++)
        out->sketch[i] = (float)(work->buckets[i] + work->buckets[i + ROW]);
    return job;
}

/* `jobs` starts with their count, the variant and the address of the byte tables. The tiny
   tensors' values follow the rows, and are zeros so far. */
EXPORT void ranktrace_fingerprint(const int64_t *jobs, const uint64_t *addresses,
                                  Fingerprint *rows) {
    const int64_t count = jobs[0];
    Workspace work; /* 45 KB: most of it needs no clearing */
    work.variant = (Variant)jobs[1];
    work.byte_values = (const double *)(uintptr_t)jobs[2];
    memset(&work.narrow, 0, sizeof work.narrow);
    memset(&work.wide, 0, sizeof work.wide);
    work.large_room = NULL;
    uint8_t *values = (uint8_t *)(rows + count);
    jobs += 3;
    for (int64_t i = 0; i < count; i++)
        jobs = fingerprint_one((const uint8_t *)(uintptr_t)addresses[i], jobs, &work, &rows[i],
                               &values);
    free(work.large_room);
}

EXPORT int ranktrace_best_variant(void) {
#if HAVE_AVX2
    if (avx2_is_supported()) return AVX2;
#endif
    return PORTABLE;
}

EXPORT int ranktrace_interface_version(void) { return INTERFACE_VERSION; }
