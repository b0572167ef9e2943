"""Records when a device reaches each collective, and when it is done with it.

NCCL's calls return once they are queued, so the host's position says little about a hang. Nothing
here holds a Work or a tensor, adds a stream, or calls the device's runtime to ask. That lets the
watchdog thread ask too.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint import accelerator, ring
from ranktrace._tracer.format.event_details import CollectiveDetails, ProgressDetails
from ranktrace._tracer.format.vocabulary import CollectiveProgress, Kind, Phase
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.writing.trace_log import OTHER_THREAD, TraceLog

_MAX_FOLLOWED = 4096  # bounds the memory while a device is stuck
_SUCCESS = 0  # the value of c10d's `WorkResult.SUCCESS`
# With one of these set, `wait` blocks the host, and NCCL has no thread that would give results.
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

Query = Callable[[], bool]  # answers at once, without calling the device


@dataclass(eq=False)
class _QueuedCollective:
    seq: int
    operation: str
    is_reached: Query | None  # None once that has been recorded
    is_done: Query


class DeviceProgress:
    """Follows the queued collectives of one trace, and records their `progress` events."""

    def __init__(self, log: TraceLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        # By group and peer. Within each queue, collectives finish in order.
        self._queues: dict[Hashable, deque[_QueuedCollective]] = {}
        self._groups_without_results: set[str] = set()
        self._is_blocking = any(os.getenv(name, "0") != "0" for name in _BLOCKING_WAIT_VARIABLES)

    def prepare(
        self, span: Span, device: torch.device, details: CollectiveDetails
    ) -> Callable[[dist.Work | None], bool]:
        """Call this just before a collective, and the returned function just after it.

        That function takes the collective's Work, and says whether its progress will be recorded.
        """
        is_reached = _queue_flag(device)

        def follow(work: dist.Work | None) -> bool:
            if work is not None:
                is_done = self._result_query(work, details["group"])
            elif details["async"]:  # held back, to be sent with others
                is_done = None
            else:  # running on the caller's stream
                is_done = _queue_flag(device)
            if not is_reached or not is_done:
                return False
            with self._lock:
                if sum(map(len, self._queues.values())) > _MAX_FOLLOWED:
                    return False
                queue = self._queues.setdefault((details["group"], details.get("peer")), deque())
                queue.append(_QueuedCollective(span.seq, span.subject, is_reached, is_done))
            return True

        return follow

    def poll(self) -> None:
        """Record the collectives that have finished at the front of each queue."""
        if not self._queues:
            return
        with self._lock:
            for key, queue in list(self._queues.items()):
                while queue and queue[0].is_done():
                    self._record(queue.popleft(), CollectiveProgress.DONE)
                if not queue:
                    del self._queues[key]

    def survey(self) -> None:
        """Record every collective that is done or reached. This is for a process that is idle."""
        if not self._queues:
            return
        with self._lock:
            for queue in self._queues.values():
                for collective in list(queue):
                    if collective.is_done():
                        queue.remove(collective)
                        self._record(collective, CollectiveProgress.DONE)
                    elif collective.is_reached and collective.is_reached():
                        collective.is_reached = None
                        self._record(collective, CollectiveProgress.REACHED)
        self._log.commit_from_watchdog()

    def _result_query(self, work: dist.Work, group: str) -> Query | None:
        """Use the result that NCCL's own thread sets. That looks about ten times a second."""
        if self._is_blocking or group in self._groups_without_results:
            return None
        try:
            result = work.get_future_result()  # type: ignore[attr-defined]
        except RuntimeError:
            self._groups_without_results.add(group)
            return None
        return lambda: bool(result.done() and int(result.value()) == _SUCCESS)

    def _record(self, collective: _QueuedCollective, state: CollectiveProgress) -> None:
        self._log.event(
            Kind.PROGRESS,
            Phase.INSTANT,
            ProgressDetails(state=state),
            stack=(),
            step=self._log.last_step,
            thread=OTHER_THREAD,
            link=collective.seq,
            subject=collective.operation,
        )


def _queue_flag(device: torch.device) -> Query | None:
    """Return what says whether the current stream has got this far, or None if it has failed."""
    flag = ring.the_ring.flag(device)
    return None if flag is None else flag.has_arrived


@functools.lru_cache(maxsize=1)
def device_progress_of(log: TraceLog) -> DeviceProgress:
    """Return the object that the probe of collectives and the watchdog share for a trace."""
    return DeviceProgress(log)


def queueing_device(group: dist.ProcessGroup, payload: list[NamedTensor]) -> torch.device | None:
    """Return the device on which a collective will only be queued. gloo waits for the result."""
    if not payload or payload[0].tensor.is_cpu or group.name() == "gloo":
        return None
    device = payload[0].tensor.device
    is_usable = accelerator.is_supported(device.type) and not accelerator.is_capturing(device)
    return device if is_usable else None
