"""`--keep collectives`: stores what each collective delivers, so that a rank can replay alone.

A result is copied after it is complete and before its consumer can change it. A collective that
Python has issued is never waited for, which would cure a wait that the user forgot.
"""

import contextlib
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

_LARGEST_FILE = 256 << 20


class CollectiveOutput(NamedTuple):
    operation: str
    results: list[NamedTensor]  # the tensors that it writes

    @property
    def signature(self) -> str:
        """Within a step, those with the same one are told apart by their order."""
        return " ".join([self.operation, *dict.fromkeys(each.layout for each in self.results)])


class KeptResult:
    def __init__(self, exchange: CollectiveOutput, number: int, step: int) -> None:
        self.step, self.parcel = step, TensorBundle()
        self.entry: dict[str, Any] = {"number": number, "signature": exchange.signature}
        self._results, self._lock = exchange.results, threading.Lock()
        self._future: torch.futures.Future[Any] | None = None

    @property
    def is_taken(self) -> bool:
        return "tensors" in self.entry

    def take(self, *_future: object) -> None:
        """The first call counts. It may come on the backend's own thread."""
        with self._lock:
            if not self.is_taken:
                described = self.parcel.add(self._results, COLLECTIVES, self.entry["number"])
                self.parcel.copy()
                self.entry["tensors"], self._results, self._future = described, [], None

    def follow(self, work: dist.Work) -> bool:
        """Take it on completion. Not every backend has a future for every operation."""
        with contextlib.suppress(RuntimeError):
            future = self._future = self._future or work.get_future()
            future.add_done_callback(self.take)
            return True
        return False

    def poll(self) -> None:
        """DDP goes on as soon as the future is complete, and does not wait for its callbacks."""
        if (future := self._future) is not None and future.done():
            self.take()


class KeptResults:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._numbers = itertools.count()
        self._held: list[KeptResult] = []
        recorder.on_trace_opened.append(self._held.clear)
        recorder.before_commit.append(self._poll)
        recorder.on_step_end.append(lambda: self._store(until=recorder.step - 1))
        recorder.on_exception.append(lambda _error: self._store(until=0))
        recorder.on_exit.append(lambda: self._store(until=recorder.step + 1))

    @property
    def are_wanted(self) -> bool:
        """Also in the set-up and the first steps, which every replay runs."""
        recorder, step = self._recorder, self._recorder.step
        if COLLECTIVES not in recorder.settings.keep or recorder.pauses:
            return False
        return step < FIRST_USABLE_SNAPSHOT or recorder.settings.covers(step)

    def expect(
        self,
        exchange: CollectiveOutput,
        work: dist.Work | None,
        *,
        is_async: bool,
        from_python: bool,
    ) -> KeptResult:
        """The caller has it taken when Python waits for `work`."""
        delivery = KeptResult(exchange, next(self._numbers), self._recorder.step)
        self._held.append(delivery)
        is_on_host = all(each.tensor.is_cpu for each in exchange.results)
        if not exchange.results or (work is None and not is_async):
            delivery.take()
        elif work is not None and (is_async or not from_python):
            is_followed = is_on_host and delivery.follow(work)
            if not is_followed and not from_python and exchange.operation != "recv":
                work.wait()  # C++ will wait unseen. On a device, only the stream waits
                delivery.take()
        return delivery

    def _poll(self) -> None:
        if self._held:
            for delivery in self._held:
                delivery.poll()
            if sum(each.parcel.size for each in self._held) > _LARGEST_FILE:
                self._store(until=0)

    def _store(self, until: int) -> None:
        """Those of steps before `until` that have not come by now are given up."""
        due = [each for each in self._held if each.is_taken or each.step < until]
        self._held[:] = [each for each in self._held if each not in due]
        for step, deliveries in itertools.groupby(due, key=lambda each: each.step):
            parcel, entries = TensorBundle(), list[dict[str, Any]]()
            for delivery in deliveries:
                entries.append({"tensors": []} | delivery.entry)
                if entries[-1]["tensors"]:
                    parcel.absorb(delivery.parcel)
            index = {"tensors": [], COLLECTIVES: entries}
            self._recorder.archive.submit(TensorFilePurpose.KEPT, step, index, parcel)
