"""Checks that snapshots have room on the disk and in memory, and tells the user when they have not.

A rank knows only its own size. What all ranks take together, once their replicas are counted once,
is known to `trace record`, which leaves a marker if that is too much.
"""

import contextlib
import math
import shutil
from collections.abc import Sequence

from ranktrace._tracer.format.event_details import SnapshotDetails
from ranktrace._tracer.format.run_folder import SHARED
from ranktrace._tracer.format.settings import format_size
from ranktrace._tracer.format.shared_files import names_in, pool_of, size_in_name
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.launch.stop_markers import mark_no_snapshots, why_no_snapshots
from ranktrace._tracer.runtime.process.facts import rank_facts
from ranktrace._tracer.runtime.process.launch_ranks import LaunchRanks
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.collector import SnapshotCollector
from ranktrace._tracer.runtime.snapshots.copy_memory import CopyAllowance
from ranktrace._tracer.runtime.snapshots.errors import MemoryShort, SnapshotLost
from ranktrace._tracer.runtime.snapshots.sharing import LargeTensor

# The program's other tensors must not be what keeps two snapshots from fitting.
_SHARE_FOR_VARIABLES = 0.25


class SnapshotRoom:
    """What one trace's snapshots may take, and what has been said about it."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_exhausted = False  # not even one fits on the disk, so none is taken any more
        self.for_variables = 0.0  # bytes
        self._recorder = recorder
        self._size = 0  # of this rank's state
        self._reason: str | None = None  # why the last snapshot was not taken
        self._completed = 0  # snapshots, at the last report
        self._spare_disk = 0.0  # this rank's part of what its state leaves
        self._copied_at_once: list[LargeTensor] = []  # by this rank, at the least

    def size_up(self, collector: SnapshotCollector, tensors: Sequence[LargeTensor]) -> None:
        """Say at once if snapshots of these tensors cannot fit, and not at the first one."""
        self._size = sum(tensor.size for tensor in tensors)
        disk, cause = self._room_on_disk(collector)
        if self._size > disk:
            needs = f"one needs {format_size(self._size)}"
            self._exhaust(collector, f"{needs}, and {cause} leaves room for {format_size(disk)}")
            return

        # Of the replicas a rank has to copy only its share, and frozen tensors go a few at a time.
        trained = [tensor for tensor in tensors if tensor.is_trained]
        least = [tensor for tensor in trained if not tensor.may_be_replica]
        replicas = [tensor for tensor in trained if tensor.may_be_replica]
        replicas.sort(key=lambda tensor: tensor.size, reverse=True)
        world_size = rank_facts()["world_size"]
        least += replicas[world_size - 1 :: world_size]
        self._copied_at_once = least
        try:
            CopyAllowance().require(least)
        except MemoryShort as loss:
            collector.loss = loss
            self.report(collector)
        ranks = LaunchRanks(self._recorder.log.folder.parent).count()
        self._spare_disk = (disk - self._size) / ranks
        self.measure_for_variables()

    def measure_for_variables(self) -> None:
        """Work out what the program's other tensors may take in the next snapshot."""
        allowance = CopyAllowance()
        allowance.spend(self._copied_at_once)
        self.for_variables = _SHARE_FOR_VARIABLES * min(self._spare_disk, allowance.size)

    def is_left(self, collector: SnapshotCollector) -> bool:
        """Return False if `trace record` has found that a snapshot of all ranks does not fit."""
        reasons = []
        if not self.is_exhausted:
            launch_folder = self._recorder.log.folder.parent
            with contextlib.suppress(SnapshotLost):
                collector.claims.in_time(lambda: reasons.append(why_no_snapshots(launch_folder)))
        if reasons and reasons[0]:
            self._exhaust(collector, reasons[0])
        return not self.is_exhausted

    def report(self, collector: SnapshotCollector) -> None:
        """Record what has become of the last snapshots. This must be at a step boundary."""
        loss, collector.loss = collector.loss, None
        if loss:
            self._record(str(loss))
            self._mark(collector, str(loss))
            if self._recorder.is_first_time((SnapshotLost, isinstance(loss, MemoryShort))):
                self._recorder.advise(f"a snapshot is skipped: {loss}")
        elif self._reason and collector.completed > self._completed and not self.is_exhausted:
            self._mark(collector, None)
        self._completed = collector.completed

    def at_end(self, collector: SnapshotCollector) -> None:
        """Bring up to date what `trace record` will say when the command ends."""
        # A snapshot after the last step may have found its tensors freed, which is no loss.
        if collector.loss and not collector.completed:
            self._mark(collector, str(collector.loss))
        elif collector.completed and self._recorder.tensor_files.has_failed:
            self._mark(collector, "their files could not be written")
        elif self._reason and collector.completed > self._completed and not self.is_exhausted:
            self._mark(collector, None)

    def _room_on_disk(self, collector: SnapshotCollector) -> tuple[float, str]:
        settings = self._recorder.settings
        if not settings.max_size_is_default:
            return settings.usable_size, "--max-size"
        free = [math.inf]
        run = self._recorder.run
        assert run is not None

        def measure() -> None:
            """Count as free what earlier attempts' snapshots take, since they make room."""
            names = {*names_in(run / SHARED), *names_in(pool_of(run))}
            free.append(shutil.disk_usage(run).free + sum(map(size_in_name, names)))

        with contextlib.suppress(SnapshotLost):
            collector.claims.in_time(measure)
        return free[-1] / 2, "the free space"

    def _exhaust(self, collector: SnapshotCollector, reason: str) -> None:
        self.is_exhausted = True
        self._record(reason)
        self._mark(collector, reason)
        self._recorder.advise(f"no snapshots are taken: {reason}")

    def _record(self, reason: str) -> None:
        details = SnapshotDetails(bytes=self._size, fits=False, reason=reason)
        self._recorder.event(Kind.SNAPSHOT, details=details)

    def _mark(self, collector: SnapshotCollector, reason: str | None) -> None:
        self._reason = reason
        folder = self._recorder.log.folder
        with contextlib.suppress(SnapshotLost):
            collector.claims.in_time(lambda: mark_no_snapshots(folder, reason))
