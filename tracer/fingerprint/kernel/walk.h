/* A cursor over a Walk of walk.py. */
#pragma once

#include "kernel.h"

/* A walk has no dimension of size 1 beside others, and fewer than 2^63 steps. */
enum { MAX_DIMENSIONS = 64 };

typedef struct {
    int64_t value;
    int dimensions;
    const int64_t *sizes, *strides;
    int64_t coordinates[MAX_DIMENSIONS];
} Cursor;

/* Reads [dimensions, sizes..., strides...] and returns what follows. No dimensions stand for
   `*count` consecutive integers. */
static inline const int64_t *cursor_open(Cursor *cursor, int64_t start, const int64_t *count,
                                         const int64_t *description) {
    static const int64_t unit_stride = 1;
    int64_t given = *description++;
    cursor->value = start;
    cursor->dimensions = given ? (int)given : 1;
    cursor->sizes = given ? description : count;
    cursor->strides = given ? description + given : &unit_stride;
    for (int dimension = 0; dimension < cursor->dimensions; dimension++)
        cursor->coordinates[dimension] = 0;
    return description + 2 * given;
}

static inline int64_t cursor_stride(const Cursor *cursor) {
    return cursor->strides[cursor->dimensions - 1];
}

/* The steps left in the last dimension. */
static inline int64_t cursor_line(const Cursor *cursor) {
    int last = cursor->dimensions - 1;
    return cursor->sizes[last] - cursor->coordinates[last];
}

/* How many consecutive integers begin here. */
static inline int64_t cursor_run(const Cursor *cursor) {
    return cursor_stride(cursor) == 1 ? cursor_line(cursor) : 1;
}

/* `steps` is at most cursor_line(). */
static inline void cursor_advance(Cursor *cursor, int64_t steps) {
    for (int dimension = cursor->dimensions - 1;; dimension--, steps = 1) {
        cursor->value += steps * cursor->strides[dimension];
        cursor->coordinates[dimension] += steps;
        if (dimension == 0 || cursor->coordinates[dimension] < cursor->sizes[dimension]) return;
        cursor->value -= cursor->sizes[dimension] * cursor->strides[dimension];
        cursor->coordinates[dimension] = 0;
    }
}
