/* Brings the numbers of a strided tensor side by side, in row-major order. */
#pragma once

#include "walk.h"

/* Inlined for each size, so that every memcpy of one number becomes one move. */
#define FOR_A_SIZE static inline __attribute__((always_inline))

/* Columns that are copied together. More would evict each other at strides that are powers of 2. */
enum { TILE = 8 };

/* How many whole lines from here on begin at consecutive numbers, as in a transposed matrix or an
   image with its channels last. */
static inline int64_t adjacent_lines(const Cursor *offsets) {
    const int last = offsets->dimensions - 1;
    if (last == 0 || offsets->strides[last - 1] != 1 || offsets->coordinates[last]) return 0;
    return offsets->sizes[last - 1] - offsets->coordinates[last - 1];
}

FOR_A_SIZE void transpose(const uint8_t *from, uint8_t *to, int64_t lines, int64_t length,
                          int64_t stride, int64_t size) {
    int64_t column = 0;
    for (; column + TILE <= length; column += TILE)
        for (int64_t line = 0; line < lines; line++)
            for (int64_t i = column; i < column + TILE; i++)
                memcpy(to + (line * length + i) * size, from + (i * stride + line) * size, size);
    for (; column < length; column++)
        for (int64_t line = 0; line < lines; line++)
            memcpy(to + (line * length + column) * size, from + (column * stride + line) * size,
                   size);
}

FOR_A_SIZE void gather_sized(const uint8_t *data, Cursor *offsets, int64_t count, int64_t size,
                             uint8_t *to) {
    const int64_t stride = cursor_stride(offsets);
    while (count > 0) {
        const uint8_t *from = data + offsets->value * size;
        const int64_t length = min_int64(cursor_line(offsets), count);
        int64_t lines = 1;
        if (stride == 1) memcpy(to, from, (size_t)(length * size));
        else {
            if (adjacent_lines(offsets)) lines = min_int64(adjacent_lines(offsets), count / length);
            transpose(from, to, lines, length, stride, size);
        }
        for (int64_t line = 0; line < lines; line++) cursor_advance(offsets, length);
        to += lines * length * size;
        count -= lines * length;
    }
}

/* The next `count` numbers: where they lie if they are side by side, or else copied to `room`. */
static const uint8_t *gather(const uint8_t *data, Cursor *offsets, int64_t count, int64_t size,
                             uint8_t *room) {
    if (cursor_run(offsets) >= count) {
        const uint8_t *numbers = data + offsets->value * size;
        cursor_advance(offsets, count);
        return numbers;
    }
    if (size == 8) gather_sized(data, offsets, count, 8, room);
    else if (size == 4) gather_sized(data, offsets, count, 4, room);
    else if (size == 2) gather_sized(data, offsets, count, 2, room);
    else gather_sized(data, offsets, count, 1, room);
    return room;
}
