"""Holds a launch's files within its size limit, from outside training."""

import contextlib
import json
import math
from collections.abc import Collection, Iterable
from pathlib import Path

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.maintenance.drop_detail import drop_detail
from ranktrace._tracer.format.reading.reader import TraceFile
from ranktrace._tracer.format.run_folder import DROPPED_FILE, FIRST_SEGMENT, TENSORS
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose, tensor_files_in

_SEGMENTS_SPARED = 2
_BLOCK_BYTES = 4096


class SizeLimiter:
    def __init__(self, folder: Path, max_size: int, wanted: Collection[int] = ()) -> None:
        """`wanted` are steps whose snapshots must stay."""
        self._folder, self._max_size, self._wanted = folder, max_size, wanted
        self._thinned: set[Path] = set()

    def keep_limit(self, headroom: int = 0) -> bool:
        """Drop whatever it takes. False if the steps' calls alone are over the limit.

        The tensors that `tidy` leaves may use `headroom` bytes beyond it.
        """
        excess = self.tidy()
        if excess <= 0:
            return True
        with contextlib.suppress(OSError, TraceError):
            bundles = _bundles_of(self._processes())
            calls_fit = excess <= sum(_size(each.path) for each in bundles)
            for group in _least_useful_first(bundles):
                if excess > headroom:
                    excess -= _drop(group)
            return calls_fit
        return True

    def tidy(self) -> int:
        """Drop what no replay needs. Returns the bytes by which the limit is still passed."""
        with contextlib.suppress(OSError, TraceError):
            processes = self._processes()
            bundles = _bundles_of(processes)
            essential, spaced = _snapshots_to_keep(bundles)
            essential.update(self._wanted)
            snapshots = [each for each in bundles if each.purpose == TensorFilePurpose.SNAPSHOT]
            _drop(each for each in snapshots if each.step not in essential | spaced)
            # Tensors that were written since they were listed are left to the next round.
            files = [*self._folder.glob("*/*.h5"), *(each.path for each in bundles)]
            excess = sum(map(_size, files)) - self._max_size
            for step in sorted(spaced - essential):
                excess -= _drop(each for each in snapshots if each.step == step and excess > 0)
            excess -= self._thin_segments(processes, excess)
            kept = [each for each in bundles if each.purpose == TensorFilePurpose.KEPT]
            for step in sorted({each.step for each in kept})[:-1]:
                excess -= _drop(each for each in kept if each.step == step and excess > 0)
            return excess
        return 0

    def _processes(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"*/{FIRST_SEGMENT}"))

    def _thin_segments(self, processes: list[Path], excess: int) -> int:
        """The oldest first, on all ranks alike. Returns the bytes that this has freed."""
        full = [
            path for each in processes for path in sorted(each.glob("*.h5"))[:-_SEGMENTS_SPARED]
        ]
        files: dict[Path, TraceFile] = {}
        freed = 0
        for segment in sorted(set(full) - self._thinned, key=lambda path: (path.name, path)):
            if freed >= excess:
                break
            if segment.parent not in files:
                files = {segment.parent: TraceFile(segment.parent)}
            before = _size(segment)
            drop_detail(files[segment.parent], segment)
            self._thinned.add(segment)
            _note_dropped(segment.parent, "detail", segment.name)
            freed += before - _size(segment)
        return freed


def _bundles_of(processes: list[Path]) -> list[TensorFile]:
    return [each for process in processes for each in tensor_files_in(process / TENSORS)]


def _least_useful_first(bundles: Collection[TensorFile]) -> list[list[TensorFile]]:
    """In groups of one purpose and step, since a replay needs the files of all ranks."""
    failures = [each.step for each in bundles if each.purpose == TensorFilePurpose.BLACK_BOX]
    first_failure = min(failures, default=math.inf)
    order = [TensorFilePurpose.KEPT, TensorFilePurpose.SNAPSHOT, TensorFilePurpose.BLACK_BOX]
    groups: dict[tuple[int, bool, int], list[TensorFile]] = {}
    for each in bundles:
        key = (order.index(each.purpose), each.step <= first_failure, each.step)
        groups.setdefault(key, []).append(each)
    return [groups[key] for key in sorted(groups)]


def _snapshots_to_keep(bundles: Collection[TensorFile]) -> tuple[set[int], set[int]]:
    """The steps of those that must stay, and of those that stay while there is room."""
    steps_in: dict[Path, set[int]] = {}
    for bundle in bundles:
        if bundle.purpose == TensorFilePurpose.SNAPSHOT:
            steps_in.setdefault(bundle.path.parent, set()).add(bundle.step)
    if not steps_in:
        return set(), set()
    # A replay needs every rank's, and a newer one may still be on its way on some.
    whole = sorted(set.intersection(*steps_in.values()))
    newest = whole[-1] if whole else -1
    essential = set(whole[-2:])
    for steps in steps_in.values():
        essential.update(sorted(step for step in steps if step > newest)[-2:])
    for failure in (
        bundle.step for bundle in bundles if bundle.purpose == TensorFilePurpose.BLACK_BOX
    ):
        # A replay needs a sound step before the failing one.
        for latest in (failure, failure - 1):
            essential.update([step for step in whole if step <= latest][-1:])
    return essential, exponentially_spaced(whole)


def exponentially_spaced(steps: list[int]) -> set[int]:
    """For each power of two, the newest step that is an odd multiple of it.

    The choice depends on the numbers alone, so that nodes which never talk keep the same ones.
    """
    return set({step & -step: step for step in sorted(steps)}.values())


def _drop(bundles: Iterable[TensorFile]) -> int:
    freed = 0
    for bundle in bundles:
        freed += _size(bundle.path)
        bundle.path.unlink(missing_ok=True)
        _note_dropped(bundle.path.parent.parent, bundle.purpose, bundle.step)
    return freed


def _note_dropped(process: Path, what: str, which: object) -> None:
    with (process / DROPPED_FILE).open("a") as file:
        print(json.dumps([what, which]), file=file)


def _size(path: Path) -> int:
    """On disk: a segment is sparse until it is full."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    whole_blocks = math.ceil(status.st_size / _BLOCK_BYTES) * _BLOCK_BYTES
    return min(whole_blocks, status.st_blocks * 512) or status.st_size
