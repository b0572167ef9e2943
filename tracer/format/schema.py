"""The tables of a trace file, as NumPy dtypes. docs/format.md explains them.

An event has readings, a reading has tensors, and a tensor has a fingerprint and perhaps a value.
Columns marked `text` hold a row number of the `texts` table.
"""

import numpy as np

from ranktrace._tracer.format.fingerprint import FINGERPRINT

FORMAT_NAME = "ranktrace"
FORMAT_VERSION = 1
NO_EVENT = -1  # also marks the rows of `events` and `readings` that were dropped
DROPPED = 2**64 - 1  # marks such rows of `tensors`
TINY_BYTES = 64  # a tensor up to this size is stored by value too

EVENT = np.dtype(
    [
        ("seq", "<i8"),
        ("time_ns", "<i8"),
        ("step", "<u4"),  # provisional: the updates so far
        ("thread", "<u2"),
        ("phase", "<u2"),
        ("kind", "<u4"),  # text
        ("parent", "<i8"),
        ("link", "<i8"),
        ("subject", "<u4"),  # text
        ("details", "<u4"),  # text, JSON
        ("stack", "<u4"),  # text, JSON
    ]
)
READING = np.dtype(
    [
        ("event", "<i8"),
        ("role", "<u4"),  # text
        ("owner", "<u4"),  # text
        ("replicas", "<u4"),  # text, JSON
        ("count", "<u4"),
        ("first", "<u8"),  # row of `tensors`
        ("rollup", "<u8"),
    ]
)
TENSOR = np.dtype(
    [
        ("name", "<u4"),  # text
        ("layout", "<u4"),  # text, JSON
        ("fingerprint", "<u8"),  # row of `fingerprints`
        ("value", "<u8"),  # row of `values` plus 1, or 0 if it has none
    ]
)
VALUE = np.dtype([("bytes", "u1", (TINY_BYTES,))])  # in row-major order, then zeros
NOTE = np.dtype([("key", "<u4"), ("value", "<u4")])  # text; text, JSON
TEXT = np.dtype([("start", "<u8"), ("size", "<u4")])  # bytes of `heap`

TABLES = {
    "events": EVENT,
    "readings": READING,
    "tensors": TENSOR,
    "fingerprints": FINGERPRINT,
    "values": VALUE,
    "notes": NOTE,
    "texts": TEXT,
    "heap": np.dtype("u1"),
}
TEXT_COLUMNS = {
    "events": ("kind", "subject", "details", "stack"),
    "readings": ("role", "owner", "replicas"),
    "tensors": ("name", "layout"),
    "notes": ("key", "value"),
}

# Only segments have this table. A row vouches for the first `rows` rows of each other table.
COMMIT = np.dtype(
    [
        ("rows", "<u4", (len(TABLES),)),
        ("crcs", "<u4", (len(TABLES),)),
        ("crc", "<u4"),  # of the two columns above
    ]
)

# Lone surrogates, as in file names that are not UTF-8, must survive the round trip.
TEXT_ENCODING = ("utf-8", "surrogatepass")
