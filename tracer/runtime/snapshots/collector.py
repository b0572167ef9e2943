"""Takes snapshots, and copies no more of their tensors to the host than it must.

On the host, a tensor's hash says at once whether a shared file has it already. A device's hashes
arrive later, and nothing may wait for them. But most state stays as it is until the next update
begins, so its copy is put off until then, when the hashes are usually known. A tensor is put off
only if it was seen to stay the same for that long, and its copy is checked all the same.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ranktrace._tracer.format.event_details import SnapshotDetails
from ranktrace._tracer.format.run_folder import TENSORS
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.graphs.playback import is_inside_a_pass
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.checked_copies import WriteOutcome
from ranktrace._tracer.runtime.snapshots.claims import SharedFileClaims
from ranktrace._tracer.runtime.snapshots.copy_memory import CopyAllowance
from ranktrace._tracer.runtime.snapshots.errors import SnapshotLost
from ranktrace._tracer.runtime.snapshots.pending import PendingSnapshot
from ranktrace._tracer.runtime.snapshots.sharing import (
    FilePlanner,
    LargeTensor,
    TensorHashes,
    describe_tensors,
    worth_sharing,
)
from ranktrace._tracer.runtime.snapshots.steadiness import SteadyTensors
from ranktrace._tracer.runtime.snapshots.training_state import take_snapshot
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

# A smaller state is copied at the boundary, which takes about a millisecond.
_LEAST_POSTPONED_BYTES = 16 << 20
# A frozen model is copied this much at a time, through the same memory.
_CONSTANT_BYTES_AT_A_TIME = 1 << 30
_DEVICE_WAIT_SECONDS = 10  # at the end of the process, since the device may be stuck for good
_POLL_SECONDS = 0.01

# Fills a bundle with the state of training as it is now, and returns the index.
Gather = Callable[[TensorBundle], dict[str, Any]]


class _Unfinished(NamedTuple):
    large: PendingSnapshot
    state: dict[str, Any]  # its index
    small: TensorBundle


class SnapshotCollector:
    """The snapshots of one trace, from their boundaries until their files are queued."""

    def __init__(self, recorder: Recorder, gather: Gather) -> None:
        assert recorder.run is not None
        self.loss: SnapshotLost | None = None  # the latest, until it has been reported
        self.completed = 0  # snapshots whose files are all queued
        self.seconds_spent = 0.0  # by training, since the last snapshot began
        self.changed_bytes = 0  # in that snapshot's shared files
        self.bytes_per_second: float | None = None  # at which shared files are written

        self._recorder = recorder
        self._gather = gather
        folder = recorder.log.folder / TENSORS
        self.claims = SharedFileClaims(recorder.run, folder, recorder.claim_thread)
        self._planner = FilePlanner()
        self._steady = SteadyTensors()
        self._first_hashes: TensorHashes | None = None  # of the rehearsal, until they arrive
        self._unfinished: deque[_Unfinished] = deque()
        self._outcomes: list[WriteOutcome] = []  # of finished snapshots' writes
        self._updates_begun = 0  # at the last boundary or fetch
        self._lock = threading.RLock()  # probes run on any of the program's threads

    @property
    def is_busy(self) -> bool:
        """Whether `poll` and `at_boundary` have anything to do."""
        return bool(self._unfinished or self._first_hashes or self._steady.is_busy)

    @property
    def surprises(self) -> int:
        """How often tensors that could wait have changed. That may cost any rank its snapshot."""
        return self._steady.surprises

    def rehearse(self) -> None:
        """Hash the large tensors and store nothing, so that the first snapshot knows their ways."""
        bundle = TensorBundle()
        self._gather(bundle)
        large = worth_sharing(describe_tensors(bundle))
        if large:
            with self._lock:
                self._first_hashes = self._hash(bundle, large)

    def take(self) -> bool:
        """Begin a snapshot of this step boundary, and return whether there was room for that."""
        recorder = self._recorder
        if not recorder.tensor_files.wait_for_room(recorder.step):
            return False
        self.seconds_spent = 0
        with self._working():
            bundle = TensorBundle()
            state = self._gather(bundle)
            described = describe_tensors(bundle)
            large = worth_sharing(described)
            self._plan_arrived()
            postponed = self._postponed(large)
            try:
                CopyAllowance().require(described[p] for p in described if p not in postponed)
            except SnapshotLost as loss:
                self.loss = loss
                return False
            if large:
                self._begin(bundle, state, large, postponed)
            else:
                take_snapshot(recorder, bundle, state)
                self.completed += 1
        return True

    def poll(self) -> None:
        """Go on with what has arrived. If an update is beginning, copy what cannot wait longer."""
        with self._working():
            self._plan_arrived()
            if self._is_update_beginning():
                self._fetch()
            self._finish_complete()

    def at_boundary(self) -> None:
        """Go on at the end of a step, which may have had no update. Note how writes have ended."""
        if self.is_busy:
            with self._working():
                self._plan_arrived()
                self._fetch()
                self._finish_complete()
        for outcome in [each for each in self._outcomes if each.seconds is not None]:
            self._outcomes.remove(outcome)
            if outcome.changed:
                self.loss = SnapshotLost(f"{outcome.changed[0]} changed before it was copied")
                self._steady.distrust(outcome.changed)
            elif outcome.seconds and outcome.size >= _LEAST_POSTPONED_BYTES:
                self.bytes_per_second = outcome.size / outcome.seconds

    def finish(self) -> None:
        """Complete the snapshots at the end of the process, as far as their tensors still exist."""
        writer = self._recorder.tensor_files
        # More work for a device that is stuck would fill its queue, and block this process.
        device_answers = bool(self._unfinished) and self._recorder.log.drain()
        deadline = time.monotonic() + _DEVICE_WAIT_SECONDS
        with self._working():
            self._plan_arrived()
            self._finish_complete()
            while device_answers and self._unfinished and not writer.has_failed:
                self._plan_arrived()
                if any(each.large.files is None for each in self._unfinished):
                    if time.monotonic() > deadline:
                        break
                    time.sleep(_POLL_SECONDS)
                    continue
                self._fetch()
                self._finish_complete()
                writer.drain()
                if any(each.large.is_writing for each in self._unfinished):  # it has stalled
                    break
            self._give_up_all()

    def _count_updates(self) -> int:
        """A graph's replay counts as one, since the update may be part of the graph."""
        counts = self._recorder.counts
        return counts[Kind.OPTIMIZER_STEP, Phase.BEGIN] + counts[Kind.GRAPH_REPLAY, Phase.BEGIN]

    def _is_update_beginning(self) -> bool:
        recorder = self._recorder
        if self._count_updates() == self._updates_begun:
            return False
        if recorder.enclosing(Kind.GRAPH_REPLAY) and not is_inside_a_pass(recorder):
            return True
        return bool(recorder.enclosing(Kind.OPTIMIZER_STEP))

    def _postponed(self, large: dict[str, LargeTensor]) -> set[str]:
        """Return the paths of the tensors that are copied only once their hashes are known."""
        # The program's other tensors come and go, so they must have been the same last time.
        eligible = set()
        for path, tensor in large.items():
            if tensor.belongs_to_training or self._planner.was_unchanged(path):
                eligible.add(path)
        if all(tensor.is_on_host for tensor in large.values()):
            return {path for path in eligible if self._steady.is_trusted(path)}
        if sum(tensor.size for tensor in large.values()) < _LEAST_POSTPONED_BYTES:
            return set()
        steady = set(filter(self._steady.is_steady, eligible))
        postponed = set()
        for path in steady:
            if large[path].may_be_replica or not self._planner.expects_change(large[path]):
                postponed.add(path)
        # If memory is short, the hope is that more is unchanged than was expected.
        is_enough = CopyAllowance().fits(large[path] for path in large if path not in postponed)
        return postponed if is_enough else steady

    def _hash(self, bundle: TensorBundle, large: dict[str, LargeTensor]) -> TensorHashes:
        hashes = TensorHashes({path: bundle.uncopied[path].tensor for path in large})
        if not all(tensor.is_on_host for tensor in large.values()):
            self._steady.at_boundary(large, hashes)
        self._updates_begun = self._count_updates()
        return hashes

    def _begin(
        self,
        bundle: TensorBundle,
        state: dict[str, Any],
        large: dict[str, LargeTensor],
        postponed: set[str],
    ) -> None:
        recorder = self._recorder
        hashes = self._hash(bundle, large)
        pending = PendingSnapshot(recorder.step, large, hashes, self.claims, recorder.tensor_files)
        tensors = {path: bundle.uncopied[path].tensor for path in large}
        pending.copy_at_boundary({path: tensors[path] for path in large if path not in postponed})
        details = SnapshotDetails(step=recorder.step, bytes=bundle.size)
        for path in large:
            bundle.remove(path)
        bundle.copy()
        index = {"event": recorder.event(Kind.SNAPSHOT, details=details), **state}
        snapshot = _Unfinished(pending, index, bundle)
        self._unfinished.append(snapshot)
        if all(tensor.is_on_host for tensor in large.values()):
            self._plan_arrived()
            if snapshot in self._unfinished:
                self._fetch_for(snapshot, tensors)
            self._finish_complete()

    def _plan_arrived(self) -> None:
        """Plan the shared files of the snapshots whose hashes have arrived, in their order."""
        self._steady.poll()
        if self._first_hashes:
            first_hashes = self._first_hashes.get()
            if first_hashes is None:
                return
            self._planner.observe(first_hashes)
            self._first_hashes = None
        for snapshot in list(self._unfinished):
            pending = snapshot.large
            if pending.files is not None:
                continue
            hashes = pending.final_hashes()
            if hashes is None:
                return
            files = self._planner.plan(pending.tensors, hashes)
            self.changed_bytes = sum(file.size for file in files if not file.is_constant)
            with self._giving_up_if_lost(snapshot):
                pending.set_files(files)

    def _fetch(self) -> None:
        """Find the program's tensors again, and let each snapshot copy what it lacks."""
        if self._recorder.capture is not None:  # nothing runs yet, and a copy would be captured
            return
        self._updates_begun = self._count_updates()
        waiting = [each for each in self._unfinished if each.large.needs_tensors]
        if not waiting and not self._steady.needs_tensors:
            return
        bundle = TensorBundle()
        self._gather(bundle)
        self._steady.before_update(bundle)
        for snapshot in waiting:
            self._fetch_for(snapshot, bundle.tensors_like(snapshot.large.entries))

    def _fetch_for(self, snapshot: _Unfinished, tensors: dict[str, torch.Tensor]) -> None:
        pending = snapshot.large
        with self._giving_up_if_lost(snapshot):
            if pending.files is not None:
                # A job that asks for its snapshots may end before many steps have passed.
                is_asked_for = self._recorder.settings.snapshot_every is not None
                pending.fetch(tensors, math.inf if is_asked_for else _CONSTANT_BYTES_AT_A_TIME)
            else:  # the host is far ahead of the device, and the update is about to be queued
                changing = filter(self._planner.expects_change, pending.tensors.values())
                uncopied = [
                    each for each in pending.uncopied(changing) if each.entry.path in tensors
                ]
                CopyAllowance().require(uncopied)
                pending.copy(tensors, [each.entry.path for each in uncopied])
        pending.is_overtaken = True

    def _finish_complete(self) -> None:
        """Queue the own files of the snapshots that lack nothing, in their order."""
        if self._recorder.tensor_files.has_failed:
            self._give_up_all()
        while self._unfinished and self._unfinished[0].large.has_all_files:
            pending, index, small = self._unfinished.popleft()
            pending.write_own_file(index, small)
            self._outcomes += pending.outcomes
            self.completed += 1

    def _give_up(self, snapshot: _Unfinished) -> None:
        self._unfinished.remove(snapshot)
        snapshot.large.withdraw()

    def _give_up_all(self) -> None:
        for snapshot in list(self._unfinished):
            self._give_up(snapshot)

    @contextlib.contextmanager
    def _giving_up_if_lost(self, snapshot: _Unfinished) -> Iterator[None]:
        try:
            yield
        except SnapshotLost as loss:
            self.loss = loss
            self._give_up(snapshot)
        except Exception:  # becomes a gap in the trace, and must not do so at every event
            self._give_up(snapshot)
            raise

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            began = time.monotonic()
            try:
                yield
            finally:
                self.seconds_spent += time.monotonic() - began
