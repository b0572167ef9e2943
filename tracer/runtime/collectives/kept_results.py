"""`--keep collectives`: stores what each collective delivers, so that a rank can replay alone.

A result is copied after it is complete and before its consumer can change it. A collective that
Python has issued is never waited for, since that would cure a wait that the user forgot.
"""

import itertools
import threading
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ranktrace._tracer.format.settings import COLLECTIVES
from ranktrace._tracer.format.tensor_files import FIRST_USABLE_SNAPSHOT, TensorFilePurpose
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_MAX_FILE_BYTES = 256 << 20  # beyond this, results are written before their step has ended


class CollectiveOutput(NamedTuple):
    """A collective's operation, and the tensors that it writes."""

    operation: str
    results: list[NamedTensor]

    @property
    def signature(self) -> str:
        """The key by which a replay finds it. Within a step, equal keys go by their order."""
        layouts = dict.fromkeys(result.layout for result in self.results)
        return " ".join([self.operation, *layouts])


class KeptResult:
    """The result of one collective, which is copied as soon as it is known to be complete."""

    def __init__(self, output: CollectiveOutput, number: int, step: int) -> None:
        self.step = step
        self.bundle = TensorBundle()
        # Its entry in the file's index. "tensors" is added with the copy.
        self.entry: dict[str, Any] = {"number": number, "signature": output.signature}
        self._results = output.results
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    @property
    def is_copied(self) -> bool:
        """Whether the result has been copied."""
        return "tensors" in self.entry

    def copy(self, *_future: object) -> None:
        """Copy the result, unless that has happened. The backend's own thread may call this."""
        with self._lock:
            if self.is_copied:
                return
            descriptions = self.bundle.add(self._results, COLLECTIVES, self.entry["number"])
            self.bundle.copy()
            self.entry["tensors"] = descriptions
            self._results = []
            self._future = None

    def copy_when_done(self, work: dist.Work) -> bool:
        """Arrange for the copy, or return False if the backend has no future for this operation."""
        try:
            future = self._future = self._future or work.get_future()
            future.add_done_callback(self.copy)
        except RuntimeError:
            return False
        return True

    def poll(self) -> None:
        """Copy the result if it is complete. DDP goes on without waiting for the callbacks."""
        future = self._future
        if future is not None and future.done():
            self.copy()


class KeptResults:
    """Holds the results of the latest collectives, and writes one file for each step."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers = itertools.count()
        self._held: list[KeptResult] = []
        hooks = recorder.hooks
        hooks.on_trace_opened.append(self._held.clear)
        hooks.before_commit.append(self._poll)
        hooks.on_step_end.append(lambda: self._store(give_up_before=recorder.step - 1))
        hooks.on_exception.append(lambda _error: self._store(give_up_before=0))
        hooks.on_exit.append(lambda: self._store(give_up_before=recorder.step + 1))

    @property
    def are_wanted(self) -> bool:
        """Whether results are kept now: in the chosen steps, and the first, which replays run."""
        recorder = self._recorder
        if COLLECTIVES not in recorder.settings.keep or recorder.pauses:
            return False
        return recorder.step < FIRST_USABLE_SNAPSHOT or recorder.settings.covers(recorder.step)

    def expect(
        self, output: CollectiveOutput, work: dist.Work | None, *, is_async: bool, from_python: bool
    ) -> KeptResult:
        """Keep the result of a collective that was just issued.

        The caller must call `copy` on the returned object when Python has waited for `work`.
        """
        kept = KeptResult(output, next(self._numbers), self._recorder.step)
        self._held.append(kept)
        is_on_host = all(result.tensor.is_cpu for result in output.results)
        if not output.results or (work is None and not is_async):
            kept.copy()
        elif work is not None and (is_async or not from_python):
            is_arranged = is_on_host and kept.copy_when_done(work)
            if not is_arranged and not from_python and output.operation != "recv":
                work.wait()  # C++ will wait unseen. On a device, only the stream waits
                kept.copy()
        return kept

    def _poll(self) -> None:
        if not self._held:
            return
        for kept in self._held:
            kept.poll()
        if sum(kept.bundle.size for kept in self._held) > _MAX_FILE_BYTES:
            self._store(give_up_before=0)

    def _store(self, give_up_before: int) -> None:
        """Write the copied results, and entries without tensors for those that are given up."""
        due = [kept for kept in self._held if kept.is_copied or kept.step < give_up_before]
        self._held[:] = [kept for kept in self._held if kept not in due]
        for step, of_step in itertools.groupby(due, key=lambda kept: kept.step):
            bundle = TensorBundle()
            entries = []
            for kept in of_step:
                entry: dict[str, Any] = {"tensors": [], **kept.entry}
                entries.append(entry)
                if entry["tensors"]:
                    bundle.absorb(kept.bundle)
            index = {"tensors": [], COLLECTIVES: entries}
            self._recorder.tensor_files.submit(TensorFilePurpose.KEPT, step, index, bundle)
