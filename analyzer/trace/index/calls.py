"""The calls in a rank's index: their order and nesting, without values and without timing.

A diff of many ranks cannot afford to load their events, so it compares these tables. Ranks with
equal `CallTable.pattern`s have the same steps, and their n-th calls correspond. Their sequence
numbers may still differ, since collectives complete sooner or later.
"""

import json
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache

import numpy as np

from ranktrace._analyzer.trace.index.collectives import CollectiveTable
from ranktrace._analyzer.trace.index.columns import ColumnReader, Columns, select_rows, stable_hash
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.step_boundaries import reaches_inputs
from ranktrace._tracer.format.vocabulary import KIND_SPECS, Kind, Phase, Role

# What `divide_into_steps` looks at. tests/analyzer/trace/index/test_calls.py collects the same
# from its source, and fails if anything is missing here.
STEP_KINDS = frozenset(
    {
        Kind.FORWARD,
        Kind.BACKWARD,
        Kind.FRAMEWORK_BACKWARD,
        Kind.GRAPH,
        Kind.CLIP,
        Kind.OPTIMIZER_STEP,
        Kind.SCALER_STEP,
        Kind.ZERO_GRAD,
        Kind.STEP_MARK,
        Kind.COLLECTIVE,
        Kind.EXCEPTION,
        Kind.EXIT,
    }
)
STEP_DETAILS = (
    "grad",
    "wrapper",
    "skipped",
    "optimizer",
    "raised",
    "new_optimizer",
    "keeps_gradients",
    "closure",
    "in_flight",
)
# Steps also depend on these, which vary between ranks that train alike. The pattern has only what
# matters: whether a backward pass follows a new batch, and whether a graph reaches inputs.
SUMMARISED_KINDS = frozenset({Kind.BATCH})
SUMMARISED_DETAILS = ("nodes",)

# The names of models, their buffers, gaps, and the way in which a rank ended depend on these too.
_DECIDING_KINDS = STEP_KINDS | {Kind.MODEL, Kind.DDP_WRAP, Kind.GAP}
_DECIDING_DETAILS = (*STEP_DETAILS, "module", "class", "model", "statistics", "status", "cause")
# The calls that make up training. A thread that makes none of them is a background thread.
TRAINING_KINDS = (Kind.FORWARD, Kind.BACKWARD, Kind.OPTIMIZER_STEP)

_KIND_NUMBERS = {str(kind): number for number, kind in enumerate(KIND_SPECS)}
_ROLE_NUMBERS = {str(role): number for number, role in enumerate(Role)}

_text_hash = lru_cache(1 << 12)(stable_hash)


class CallTable:
    """A row for each beginning and each end of a call. A call's *place* is its row here."""

    def __init__(
        self,
        reader: ColumnReader,
        collectives: CollectiveTable,
        extra_kinds: frozenset[str] = frozenset(),
    ) -> None:
        self.reader = reader
        self.collectives = collectives
        rows = reader.events(_DECIDING_KINDS | SUMMARISED_KINDS | extra_kinds)
        rows["kind"] = reader.map_texts(rows["kind"], _KIND_NUMBERS.__getitem__).view(np.int64)
        is_end = rows["phase"] == Phase.END
        is_batch = _has_kind(rows, Kind.BATCH)
        self._batch_seqs = rows["seq"][is_batch & ~is_end]

        # Timing decides where the ends of collectives and the calls of background threads fall.
        is_left_out = _has_kind(rows, Kind.COLLECTIVE) & is_end
        is_left_out |= _is_in_background(rows) & ~_has_kind(rows, *_DECIDING_KINDS)
        if Kind.BATCH not in extra_kinds:
            is_left_out |= is_batch
        self._rows = select_rows(rows, ~is_left_out)

        self.seqs = self._rows["seq"]
        self.subject_hashes = reader.map_texts(self._rows["subject"], _text_hash)

    def places(self, *kinds: Kind) -> np.ndarray:
        """Return the places at which calls of these kinds begin."""
        return np.flatnonzero(_has_kind(self._rows, *kinds) & (self._rows["phase"] != Phase.END))

    def hyperparameter_hashes(self, counts: Callable[[str], bool]) -> np.ndarray:
        """Return, for each place, a hash of the optimizer's parameter groups; 0 at other calls.

        `counts` picks the keys. It must be the comparison's own test: a key that the comparison
        ignores would otherwise make ranks look different, and hide those that are.
        """
        places = self.places(Kind.OPTIMIZER_STEP)
        hashes = np.zeros(len(self.seqs), np.uint64)
        hashes[places] = self.reader.map_texts(
            self._rows["details"][places], lambda text: _param_groups_hash(text, counts)
        )
        return hashes

    @cached_property
    def pattern(self) -> np.ndarray:
        """A row of numbers for each place, which says what was called and from where."""
        rows = self._rows
        collectives = self.places(Kind.COLLECTIVE)

        # An end refers to its beginning, and a beginning to its caller.
        referred_seqs = np.where(rows["phase"] == Phase.END, rows["link"], rows["parent"])
        referred_seqs[collectives] = NO_EVENT  # a hook may call them on any thread
        referred_places = self.seqs.searchsorted(referred_seqs, side="right")

        # Groups count by their order, since corresponding groups have different labels.
        group_numbers = {label: number for number, label in enumerate(self.collectives.groups)}
        details = self.reader.map_texts(rows["details"], _deciding_details_hash).view(np.int64)
        details[collectives] = self.collectives.column(lambda args: group_numbers[args.group], int)

        backwards = self.places(Kind.BACKWARD)
        batches_so_far = self._batch_seqs.searchsorted(self.seqs[backwards])
        follows_batch = np.zeros(len(self.seqs), np.int64)
        follows_batch[backwards] = np.diff(batches_so_far, prepend=0) > 0

        # One column for three small numbers, since there is less to hash.
        packed = (rows["kind"] << 3) | (rows["phase"] << 1) | follows_batch
        subjects = self.subject_hashes.view(np.int64)
        return np.stack([packed, referred_places, subjects, details], axis=1)

    def readings(self, roles: Collection[str]) -> Columns:
        """Return the readings of these calls that have these roles, with a column `place`.

        They are in the order of their calls, however late a device delivered them. Use `has_role`
        on the column `role`.
        """
        rows = self.reader.readings(roles)
        rows["role"] = self.reader.map_texts(rows["role"], _ROLE_NUMBERS.__getitem__).view(np.int64)
        rows["place"] = self.seqs.searchsorted(rows["event"])
        seq_at_place = np.append(self.seqs, NO_EVENT)[rows["place"]]
        of_these_calls = np.flatnonzero(seq_at_place == rows["event"])
        sort_keys = rows["place"] * len(_ROLE_NUMBERS) + rows["role"]
        order = np.argsort(sort_keys[of_these_calls], kind="stable")
        return select_rows(rows, of_these_calls[order])

    def reading_pattern(self, readings: Columns) -> np.ndarray:
        """Return a row of numbers for each reading, which says what was read and at which call."""
        owners = self.reader.map_texts(readings["owner"], _text_hash).view(np.int64)
        replicas, _ = self.reader.number_texts(readings["replicas"])
        return np.stack([readings["place"], readings["role"], owners, replicas], axis=1)


def has_role(readings: Columns, *roles: Role) -> np.ndarray:
    """Return a mask of those of `CallTable.readings` that have one of these roles."""
    return _is_among(readings["role"], roles, _ROLE_NUMBERS)


def _has_kind(rows: Columns, *kinds: Kind) -> np.ndarray:
    return _is_among(rows["kind"], kinds, _KIND_NUMBERS)


def _is_among(column: np.ndarray, wanted: Collection[str], numbers: dict[str, int]) -> np.ndarray:
    """Like `np.isin`, but by a lookup table, which is quicker for so few values."""
    is_wanted = np.zeros(len(numbers), bool)
    is_wanted[[numbers[name] for name in wanted]] = True
    mask: np.ndarray = is_wanted.take(column)
    return mask


def _is_in_background(rows: Columns) -> np.ndarray:
    """Return a mask of the outermost calls of threads that do not train, such as a prefetcher."""
    main_threads = np.unique(rows["thread"][_has_kind(rows, *TRAINING_KINDS)])
    if not len(main_threads):
        return np.zeros(len(rows["thread"]), bool)
    mask: np.ndarray = ~np.isin(rows["thread"], main_threads) & (rows["parent"] < 0)
    return mask


@lru_cache(1 << 14)  # ranks mostly have the same texts, so a worker parses each once
def _deciding_details_hash(details_json: str) -> int:
    details = json.loads(details_json or "{}")
    deciding = [details.get(key) for key in _DECIDING_DETAILS]
    deciding.append(reaches_inputs(details.get("nodes", ())))
    return stable_hash(deciding)


@lru_cache(1 << 14)
def _param_groups_hash(details_json: str, counts: Callable[[str], bool]) -> int:
    groups = []
    for group in json.loads(details_json or "{}").get("groups", ()):
        groups.append({key: value for key, value in group.items() if counts(key)})
    return stable_hash(groups)
