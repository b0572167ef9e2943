"""What a rank did, without its values and without what comes by the clock.

Ranks of equal conduct have the same steps, and their n-th calls are counterparts. Their sequence
numbers may still differ, as collectives complete sooner or later.
"""

import json
from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np

from ranktrace._analyzer.compare.calls import TRAINING_KINDS
from ranktrace._analyzer.trace.index.columns import Columns, Rows, chosen, digest
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.stored import dropped_from
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.schema import NO_EVENT
from ranktrace._tracer.format.vocabulary import Kind, Phase, Role

# Steps, shared names and the way in which a rank ended follow from these.
DECISIVE = frozenset(
    {
        *TRAINING_KINDS,
        *(Kind.FRAMEWORK_BACKWARD, Kind.SCALER_STEP, Kind.ZERO_GRAD, Kind.STEP_MARK),
        *(Kind.COLLECTIVE, Kind.MODEL, Kind.DDP_WRAP, Kind.EXCEPTION, Kind.EXIT, Kind.GAP),
    }
)
_KIND = {str(kind): number for number, kind in enumerate(Kind)}
ROLE = {str(role): number for number, role in enumerate(Role)}

text_digest = lru_cache(1 << 12)(digest)


class Conduct:
    """Calls are named by their places in `calls`, which has a row for each beginning and end."""

    def __init__(self, file: TraceFile, kinds: Collection[str] = DECISIVE) -> None:
        self.file, self.columns = file, Columns(file.tables)
        rows = self.columns.rows("events", "kind", {*kinds, Kind.BATCH})
        rows["kind"] = self.columns.mapped(rows["kind"], _KIND.__getitem__).view(np.int64)
        is_end = rows["phase"] == Phase.END
        self._batches = rows["seq"][_is(rows, Kind.BATCH) & ~is_end]
        is_left_out = _is(rows, Kind.COLLECTIVE) & is_end
        is_left_out |= _is(rows, Kind.BATCH) & (Kind.BATCH not in kinds)
        # Calls of background threads, such as a prefetcher's, have no fixed place.
        threads = np.unique(rows["thread"][_is(rows, *TRAINING_KINDS)])
        is_aside = ~np.isin(rows["thread"], threads) & (rows["parent"] < 0) & bool(len(threads))
        is_left_out |= is_aside & ~_is(rows, *DECISIVE)
        self.calls = chosen(rows, ~is_left_out)
        self.seqs = self.calls["seq"]
        self.subjects = self.columns.mapped(self.calls["subject"], text_digest)
        self._telling, self.hyperparameters = self.columns.details(self.calls["details"])

    def places(self, *kinds: Kind) -> np.ndarray:
        """Where calls of these kinds begin."""
        return np.flatnonzero(_is(self.calls, *kinds) & (self.calls["phase"] != Phase.END))

    def readings(self, roles: Collection[str]) -> Rows:
        """In the order of their calls, however late a device delivered them. Adds `place`."""
        rows = self.columns.rows("readings", "role", roles)
        rows["role"] = self.columns.mapped(rows["role"], ROLE.__getitem__).view(np.int64)
        rows["place"] = self.seqs.searchsorted(rows["event"])
        known = np.flatnonzero(np.append(self.seqs, -1)[rows["place"]] == rows["event"])
        order = np.argsort((rows["place"] * len(ROLE) + rows["role"])[known], kind="stable")
        return chosen(rows, known[order])

    def slots(self, readings: Rows) -> np.ndarray:
        """A row for each reading, of what was read and where."""
        owners = self.columns.mapped(readings["owner"], text_digest).view(np.int64)
        replicas, _ = self.columns.numbered(readings["replicas"])
        return np.stack([readings["place"], readings["role"], owners, replicas], axis=1)

    @cached_property
    def groups(self) -> tuple[np.ndarray, list[str]]:
        """The group of each collective, by its place among the labels."""
        details = self.calls["details"][self.places(Kind.COLLECTIVE)]
        return self.columns.numbered(details, _group_in)

    @cached_property
    def rows(self) -> np.ndarray:
        """One for each row of `calls`. Groups go by their order, since each has its own label."""
        calls = self.calls
        links = np.where(calls["phase"] == Phase.END, calls["link"], calls["parent"])
        links[self.places(Kind.COLLECTIVE)] = NO_EVENT  # a hook may call them on any thread
        telling = self._telling.copy()
        telling[self.places(Kind.COLLECTIVE)] = self.groups[0]
        backwards, follows_batch = self.places(Kind.BACKWARD), np.zeros(len(links), np.int64)
        batches = self._batches.searchsorted(self.seqs[backwards])
        follows_batch[backwards] = np.diff(batches, prepend=0) > 0
        flags = 8 * calls["kind"] + 2 * calls["phase"] + follows_batch
        places = self.seqs.searchsorted(links, side="right")
        return np.stack([flags, places, *(c.view(np.int64) for c in (self.subjects, telling))], 1)

    def digest(self, readings: Rows) -> int:
        """With what the answer says of a rank besides. `readings` are of any roles."""
        made, carried = (
            chosen(readings, has_role(readings, role))
            for role in (Role.GRADIENT, Role.CARRIED_GRADIENT)
        )
        accumulates = carried["place"][np.isin(carried["rollup"], made["rollup"])]
        return digest(self.rows, accumulates, _circumstances(Rank(0, self.file)))


def has_role(readings: Rows, *roles: Role) -> np.ndarray:
    return _among(readings["role"], [ROLE[role] for role in roles], len(ROLE))


def _is(rows: Rows, *kinds: Kind) -> np.ndarray:
    return _among(rows["kind"], [_KIND[kind] for kind in kinds], len(_KIND))


def _among(column: np.ndarray, wanted: list[int], count: int) -> np.ndarray:
    is_wanted = np.zeros(count, bool)
    is_wanted[wanted] = True
    found: np.ndarray = is_wanted.take(column)
    return found


@lru_cache(1 << 12)
def _group_in(details: str) -> str:
    return str(json.loads(details)["group"])


def _circumstances(rank: Rank) -> object:
    launch, settings = rank.launch, rank.settings
    return (
        (rank.world_size, rank.file.tables.damage),
        dropped_from(rank).get("detail"),
        (settings.level, settings.steps, settings.match),
        launch and (launch.job, launch.cwd, launch.exit_status, launch.interrupted),
    )
