"""The step signatures in a rank's index: a hash of everything about a step but its numbers' values.

A signature covers:

- the step's calls, in order, with their source lines and their details;
- which of its readings equal which others, in this step or the one before;
- which tensors each reading has, and which of those are zero, non-finite or unchanged.

The steps of steady training share one signature, or a few if the program has a cycle, such as an
evaluation after each epoch. A step with a new signature is one in which something new happened.
Signatures are built from the file's columns and digests, and are equal in every process.
"""

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ranktrace._analyzer.trace.index.columns import ColumnReader, select_rows, stable_hash
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import KIND_SPECS, Kind, Phase

# Details that move on in every step of healthy training. Only their presence counts.
_ADVANCING_DETAILS = frozenset({"position", "indices", "epoch"})
# Hyperparameters that schedulers change in every step. Only whether they are zero counts.
_SCHEDULED_DETAILS = frozenset({"lr", "momentum", "betas"})
# The recorder's own events, which come by the clock.
_TIMED_KINDS = frozenset({Kind.PROGRESS, Kind.SNAPSHOT, Kind.STALL})


def step_signatures(file: TraceFile, reader: ColumnReader, stops: np.ndarray) -> np.ndarray:
    """Return the signature of each step. `stops` is the column `stop` of the steps' rows."""
    calls = _call_hashes(reader, stops)
    readings = _reading_hashes(file, reader, stops)
    return np.array([stable_hash(*both) for both in zip(calls, readings, strict=True)], np.uint64)


def _call_hashes(reader: ColumnReader, stops: np.ndarray) -> Iterator[int]:
    """Yield a hash of each step's calls."""
    rows = reader.events(frozenset(KIND_SPECS) - _TIMED_KINDS)
    # Timing decides where the end of a collective falls.
    is_collective = reader.is_one_of(rows["kind"], [Kind.COLLECTIVE])
    rows = select_rows(rows, ~(is_collective & (rows["phase"] == Phase.END)))

    columns = [rows["phase"].astype(np.uint64), reader.map_texts(rows["details"], _details_hash)]
    for name in ("kind", "subject", "stack"):
        columns.append(reader.map_texts(rows[name], stable_hash))
    calls = np.stack(columns, axis=1)
    for start, stop in pairwise([0, *rows["seq"].searchsorted(stops)]):
        yield stable_hash(calls[start:stop])


def _details_hash(details_json: str) -> int:
    return stable_hash(json.loads(details_json or "{}", object_hook=_without_varying_values))


def _without_varying_values(details: dict[str, Any]) -> dict[str, Any]:
    for key in details.keys() & _ADVANCING_DETAILS:
        details[key] = None
    for key in details.keys() & _SCHEDULED_DETAILS:
        details[key] = _zeros_in(details[key])
    return details


def _zeros_in(value: object) -> object:
    """Replace a number, or each number in a list, by whether it is zero."""
    if isinstance(value, list):
        return [_zeros_in(item) for item in value]
    return value == 0


def _reading_hashes(file: TraceFile, reader: ColumnReader, stops: np.ndarray) -> Iterator[int]:
    """Yield a hash of what each step read, and of how that relates to earlier readings."""
    readings = reader.tables.rows("readings", 0, reader.tables.length("readings"))
    roles = reader.map_texts(readings["role"], stable_hash)
    owners = reader.map_texts(readings["owner"], stable_hash)
    replicas = reader.map_texts(readings["replicas"], stable_hash)

    # A device may deliver readings late, so they are put in the order of their calls.
    order = np.lexsort((roles, readings["event"]))
    order = order[readings["event"][order] != NO_EVENT]
    bounds = [0, *readings["event"][order].searchsorted(stops)]
    steps = np.repeat(np.arange(len(stops)), np.diff(bounds))
    order = order[
        : len(steps)
    ]  # a live trace may have readings of events that it does not have yet
    repeats = _distances_to_equal_readings(readings["rollup"][order], steps)
    features = np.stack([roles[order], owners[order], repeats], axis=1)

    previous: dict[tuple[int, int, int], Digest] = {}
    for start, stop in pairwise(bounds):
        tensor_states: list[object] = []
        for row in order[start:stop].tolist():
            slot = (roles.item(row), owners.item(row), replicas.item(row))
            digest = file.digests.of(row)
            unchanged = _unchanged_tensors(digest, previous.get(slot))
            tensor_states += [digest.contents.names_hash, digest.flags, unchanged]
            previous[slot] = digest
        yield stable_hash(features[start:stop], *tensor_states)


def _distances_to_equal_readings(rollups: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return how many readings back each reading's last equal is, if in its step or the one before.

    The distance is 0 if there is no such reading.
    """
    by_rollup = np.argsort(rollups, kind="stable")
    earlier = by_rollup[:-1]
    later = by_rollup[1:]
    is_repeat = (rollups[earlier] == rollups[later]) & (steps[later] - steps[earlier] <= 1)
    distances = np.zeros(len(rollups), np.uint64)
    distances[later[is_repeat]] = (later - earlier)[is_repeat]
    return distances


def _unchanged_tensors(digest: Digest, previous: Digest | None) -> bytes:
    """Return a byte for each tensor: whether the last reading of its role had the same values."""
    if previous is None or previous.contents.names_hash != digest.contents.names_hash:
        return b""
    is_unchanged: np.ndarray = digest.hashes == previous.hashes
    return is_unchanged.tobytes()
