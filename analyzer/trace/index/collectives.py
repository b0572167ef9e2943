"""The collectives in a rank's index: a row for each call, with its arguments and its group.

The table is built from the file's columns, without loading events. `distributed/collectives.py`
matches the tables of all ranks.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ranktrace._analyzer.trace.index.columns import (
    ColumnReader,
    number_by_first_appearance,
    select_rows,
)
from ranktrace._tracer.format.event_details import CollectiveDetails
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.vocabulary import Kind, Note, Phase

POINT_TO_POINT = ("send", "recv")
# Other operations may have shares of different sizes, or a payload on the root alone.
_SAME_PAYLOAD_ON_ALL_RANKS = ("all_reduce", "broadcast", "reduce", "send")


class CollectiveSignature(NamedTuple):
    """The arguments of a collective that must be the same on all ranks that take part."""

    operation: str  # a receive counts as a send
    root: int | None
    reduce_op: str | None
    dtype: str | None = None
    elements: int | None = None


class CollectiveArgs(NamedTuple):
    """The arguments of one call. A training loop repeats a few of these in every step."""

    operation: str
    group: str  # its label
    signature: CollectiveSignature
    shape: tuple[int, ...]  # of an all-reduce; empty for other operations
    peer: int | None  # within the group; None unless it sends to, or receives from, a named rank
    tag: int
    factor: float | None  # by which this rank's input is multiplied; see `input_factor`

    @property
    def is_point_to_point(self) -> bool:
        return self.operation in POINT_TO_POINT


class RecordedGroup(NamedTuple):
    """A process group, as a rank recorded it."""

    members: tuple[int, ...]  # global ranks, in the group's own order
    backend: str


class CollectiveTable(NamedTuple):
    """A rank's collectives. Row `n` is the event `rank.of_kind(Kind.COLLECTIVE)[n]`."""

    seqs: np.ndarray
    args_ids: np.ndarray  # indices into `args`
    args: list[CollectiveArgs]  # the distinct ones, in order of first use
    groups: dict[str, RecordedGroup | None]  # by label, in order of first use; None if unknown

    def column(self, function: Callable[[CollectiveArgs], int], dtype: type) -> np.ndarray:
        """Return `function` of the arguments of each row."""
        return np.array([function(args) for args in self.args], dtype).take(self.args_ids)

    def is_in_groups(self, labels: set[str]) -> np.ndarray:
        """Return a mask of the collectives of these groups, without sends and receives."""
        return self.column(lambda args: args.group in labels and not args.is_point_to_point, bool)

    def groups_containing(self, ranks: tuple[int, ...]) -> set[str]:
        """Return the labels of the groups that have all of these ranks as members."""
        wanted = set(ranks)
        labels = set()
        for label, group in self.groups.items():
            if group is not None and wanted.issubset(group.members):
                labels.add(label)
        return labels


def signature_of(operation: str, details: CollectiveDetails) -> CollectiveSignature:
    """Return the signature of a call, given its event's subject and details."""
    if operation == "recv":
        operation = "send"
    root = details.get("root")
    reduce_op = details.get("op")
    if operation not in _SAME_PAYLOAD_ON_ALL_RANKS:
        return CollectiveSignature(operation, root, reduce_op)
    dtype = details.get("dtype")
    return CollectiveSignature(operation, root, reduce_op, dtype, details.get("elements"))


def input_factor(details: CollectiveDetails) -> float | None:
    """Return what a rank's input is multiplied by before it is added, apart from any averaging.

    It is None if that is not known, and for a reduction that is no sum.
    """
    operation = details.get("op", "sum")  # the shares of a gather add up too
    if operation in ("sum", "avg"):
        return 1.0
    return details.get("factor")


def collective_table(file: TraceFile, reader: ColumnReader) -> CollectiveTable:
    """Build the table of a file's collectives."""
    rows = reader.events([Kind.COLLECTIVE])
    rows = select_rows(rows, rows["phase"] != Phase.END)

    # Each distinct pair of texts is parsed once. Several pairs may give equal arguments.
    text_pairs = (rows["subject"].astype(np.uint64) << np.uint64(32)) | rows["details"]
    pair_of_row, first_rows = number_by_first_appearance(text_pairs)
    operations = reader.texts(rows["subject"][first_rows])
    details = reader.texts(rows["details"][first_rows])
    try:
        args_of_pair = list(map(_parse_args, operations, details))
    except ValueError as error:
        raise reader.damage_error(error) from error
    ids: dict[CollectiveArgs, int] = {}
    id_of_pair = np.array([ids.setdefault(args, len(ids)) for args in args_of_pair], np.int32)

    labels = dict.fromkeys(args.group for args in ids)
    groups = {label: _recorded_group(file, label) for label in labels}
    return CollectiveTable(rows["seq"], id_of_pair[pair_of_row], list(ids), groups)


@lru_cache(1 << 12)  # ranks mostly have the same texts, so a worker parses each once
def _parse_args(operation: str, details_json: str) -> CollectiveArgs:
    details: CollectiveDetails = json.loads(details_json)
    return CollectiveArgs(
        operation=operation,
        group=details["group"],
        signature=signature_of(operation, details),
        shape=tuple(details.get("shape", ())) if operation == "all_reduce" else (),
        peer=details.get("peer"),
        tag=details.get("tag", 0),
        factor=input_factor(details),
    )


def _recorded_group(file: TraceFile, label: str) -> RecordedGroup | None:
    note = file.note(Note.GROUP + label)
    return RecordedGroup(tuple(note["ranks"]), note["backend"]) if note else None
