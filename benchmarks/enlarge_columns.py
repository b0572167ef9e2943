"""Varies finished ranks a column at a time, which is six times as quick as writing them anew."""

import functools
import json
from typing import NamedTuple

import numpy as np

from ranktrace._tracer.format.maintenance.compact import note_rows, write_tables
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import NO_EVENT, TABLES
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role

FLIPPED_TENSOR, FLIPPED_BY = 2, 2**-7  # its place among the weights; what one element gains


class Flip(NamedTuple):
    rank: int
    step: int


class Columns:
    """All tables of a rank, in memory."""

    def __init__(self, path):
        self.file = TraceFile(path)
        self.tables = {name: np.concatenate([*self.file.tables.blocks(name)]) for name in TABLES}

    def is_one_of(self, table, column, *texts):
        rows = self.tables[table][column]
        return np.isin(rows, [row for row in np.unique(rows) if self.file.text(int(row)) in texts])


def flip(path, step):
    """One element of one weight changes before the forward pass of `step`, and stays changed."""
    rank = Columns(path)
    tables = rank.tables
    readings, tensors = tables["readings"], tables["tensors"]
    is_struck = rank.is_one_of("readings", "role", Role.WEIGHT, Role.UPDATED_WEIGHT)
    is_struck &= tables["events"]["step"][readings["event"]] >= step
    rows = readings["first"][is_struck] + FLIPPED_TENSOR
    struck = tables["fingerprints"][tensors["fingerprint"][rows]]
    struck["hash"] ^= 1
    struck["sketch"][:, 0] += FLIPPED_BY
    readings["rollup"][is_struck] ^= 1
    tensors["fingerprint"][rows] = len(tables["fingerprints"]) + np.arange(len(rows))
    tables["fingerprints"] = np.concatenate([tables["fingerprints"], struck])
    _write(path, tables, {})


def write_sibling(pair, target, number, side, notes):
    """A rank like the two in `pair`, which strays from their mean to the given side."""
    ours, theirs = map(_read, pair)
    tables = {name: rows.copy() for name, rows in ours.tables.items()}
    own, paired = np.random.default_rng((2, number)), np.random.default_rng((1, number // 2))
    fingerprints, others = tables["fingerprints"], theirs.tables["fingerprints"]
    is_own, salt = fingerprints["hash"] != others["hash"], own.bit_generator.random_raw(1) | 1
    a, b = fingerprints["sketch"][is_own], others["sketch"][is_own]
    stray = side * paired.uniform(0.7, 1.3, 32).astype(np.float32)
    fingerprints["sketch"][is_own] = (a + b + stray * (a - b)) / 2
    fingerprints["hash"][is_own] *= salt
    rollups = tables["readings"]["rollup"]
    rollups[rollups != theirs.tables["readings"]["rollup"]] *= salt
    _redraw(ours, tables, own)
    _reorder_completions(ours, tables, own)
    _write(target, tables, notes)


_read = functools.lru_cache(2)(Columns)


def _redraw(rank, tables, random):
    """Its own seed, and its own samples where the recorder noted them."""
    events = tables["events"]
    rows = np.flatnonzero(rank.is_one_of("events", "kind", Kind.SEED, Kind.BATCH))
    for text in np.unique(events["details"][rows]).tolist():
        details = json.loads(rank.file.text(text) or "{}")
        if details.get("seed"):
            details["seed"] = int(random.integers(2**31))
        elif "indices" in details:
            details["indices"] = random.permutation(details["indices"]).tolist()
        else:
            continue
        added = note_rows({name: len(each) for name, each in tables.items()}, {"": details})
        events["details"][events["details"] == text] = added["notes"]["value"][0]
        tables |= {name: np.concatenate([tables[name], added[name]]) for name in ("texts", "heap")}


def _reorder_completions(rank, tables, random):
    events, readings = tables["events"], tables["readings"]
    places = events["seq"].astype(float)
    moved = rank.is_one_of("events", "kind", Kind.COLLECTIVE) & (events["phase"] == Phase.END)
    places[moved] = random.uniform(events["link"][moved] + 0.5, places[moved] + 0.5)
    order = np.argsort(places)
    new_seq = np.append(np.argsort(order), NO_EVENT)
    times = np.sort(events["time_ns"] + random.integers(2**14, size=len(events)))
    tables["events"] = events = events[order]
    events["time_ns"] = times
    for column in ("seq", "parent", "link"):
        events[column] = new_seq[events[column]]
    readings["event"] = new_seq[readings["event"]]


def _write(target, tables, notes):
    extra = note_rows({name: len(rows) for name, rows in tables.items()}, notes)
    lengths = {name: len(tables[name]) + len(extra[name]) for name in TABLES}
    write_tables(target, lengths, lambda name: [np.concatenate([tables[name], extra[name]])])
