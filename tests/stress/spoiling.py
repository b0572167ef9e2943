"""Ways to spoil one file of a run: by accident, and on purpose."""

import json

import h5py
import numpy as np

from ranktrace._tracer.format.schema import TABLES

_ODD_NUMBERS = [0, 1, 2, 255, 2**16, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 2, 2**64 - 1]
_ODD_VALUES = [None, True, -1, 0, 10**9, 10**30, 1e308, "", "../x", [], [[]], [10**12], {}]


def truncate(path, random):
    with path.open("r+b") as file:
        file.truncate(_used_offset(path.read_bytes(), random))


def flip_a_bit(path, random):
    data = path.read_bytes()
    at = _used_offset(data, random)
    _overwrite(path, at, bytes([data[at] ^ 1 << random.randrange(8)]))


def zero_a_page(path, random):
    data = path.read_bytes()
    at = _used_offset(data, random) // 512 * 512
    _overwrite(path, at, bytes(min(random.choice([512, 4096]), len(data) - at)))


def scribble_on_headers(path, random):
    """HDF5's oldest layout has no checksums, so this reaches libhdf5's parsers."""
    rewrite(path, lambda tables: None, chunks=True, compression="gzip")
    data = path.read_bytes()
    for _ in range(random.randint(1, 6)):
        odd = random.choice(_ODD_NUMBERS).to_bytes(8, "little")[: random.choice([1, 1, 2, 4, 8])]
        _overwrite(path, _used_offset(data[:8192], random), odd)


def change_a_cell(path, random):
    def change(tables):
        table = random.choice([each for each in tables.values() if each.dtype.names and len(each)])
        column = table[random.choice(table.dtype.names)]
        rows = random.choice([slice(None), random.randrange(len(table))])
        odd = np.array(random.choice(_ODD_NUMBERS), np.uint64).astype(column.dtype)
        column[rows] = random.choice([odd, column[random.randrange(len(table))]])

    rewrite(path, change)


def change_some_json(path, random):
    def change(tables):
        heap = tables["heap"].tobytes()
        texts = [heap[start : start + size] for start, size in tables["texts"].tolist()]
        row = random.choice([row for row, text in enumerate(texts) if text[:1] in (b"{", b"[")])
        set_text(tables, row, json.dumps(_changed(json.loads(texts[row]), random)))

    rewrite(path, change)


ACCIDENTS = [truncate, flip_a_bit, zero_a_page]
CRAFTS = [scribble_on_headers, change_a_cell, change_some_json]


def rewrite(path, change, **storage):
    """With the tables as `change` leaves them, in a dict."""
    with h5py.File(path) as file:
        tables, attributes = {name: file[name][:] for name in TABLES}, dict(file.attrs)
    change(tables)
    with h5py.File(path, "w", libver="earliest") as file:
        file.attrs.update(attributes)
        for name, rows in tables.items():
            file.create_dataset(name, data=rows, **(storage if len(rows) else {}))


def set_text(tables, row, text):
    tables["texts"][row] = len(tables["heap"]), len(text.encode())
    tables["heap"] = np.append(tables["heap"], np.frombuffer(text.encode(), "u1"))


def _changed(value, random):
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(_ODD_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if random.random() < 0.25:
        del value[key]
    else:
        value[key] = _changed(value[key], random)
    return value


def _used_offset(data, random):
    """Most of a segment is room for later rows."""
    return int(random.choice(np.flatnonzero(np.frombuffer(data, "u1"))))


def _overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
