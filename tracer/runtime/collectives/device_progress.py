"""Records when a device gets to each collective, and when it is done with it.

NCCL's calls return once they are queued. Nothing here holds a Work or a tensor, adds a stream, or
calls the device's runtime to ask, so the watchdog can ask too.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ranktrace._tracer.fingerprint import accelerator
from ranktrace._tracer.fingerprint.flags import Flags
from ranktrace._tracer.format.vocabulary import CollectiveProgress, Kind, Phase
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import NamedTensor
from ranktrace._tracer.runtime.writing.trace_log import TraceLog

_MOST = 4096  # that are awaited
_SUCCESS = 0  # of c10d's WorkResult
# With one of these, `wait` blocks the host, and NCCL has no thread that would give results.
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

Sign = Callable[[], bool]


@dataclass(eq=False)
class _Queued:
    seq: int
    operation: str
    is_reached: Sign | None
    is_done: Sign


class DeviceProgress:
    def __init__(self, log: TraceLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, deque[_Queued]] = {}  # in each, they finish in order
        self._flags: Flags | None = None
        self._without_results: set[str] = set()  # groups
        self._is_blocking = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)

    def prepare(
        self, span: Span, device: torch.device, details: dict[str, Any]
    ) -> Callable[[dist.Work | None], bool]:
        """Call it just before the collective, and its result just after.

        That takes the collective's Work, and says whether its progress will be recorded.
        """
        flags = self._flags = self._flags or Flags()
        is_reached = flags.queue(device)

        def follow(work: dist.Work | None) -> bool:
            if work is not None:
                is_done = self._result_of(work, details["group"])
            else:  # it is on the caller's stream, or held back to be sent with others
                is_done = None if details["async"] else flags.queue(device)
            with self._lock:
                if not (is_reached and is_done) or sum(map(len, self._lanes.values())) > _MOST:
                    return False
                lane = self._lanes.setdefault((details["group"], details.get("peer")), deque())
                lane.append(_Queued(span.seq, span.subject, is_reached, is_done))
            return True

        return follow

    def poll(self) -> None:
        if self._lanes:
            with self._lock:
                for lane, waiting in list(self._lanes.items()):
                    while waiting and waiting[0].is_done():
                        self._record(waiting.popleft(), CollectiveProgress.DONE)
                    if not waiting:
                        del self._lanes[lane]

    def survey(self) -> None:
        """For a process that stands still: also those that the device has only got to."""
        if not self._lanes:
            return
        with self._lock:
            for waiting in self._lanes.values():
                for queued in list(waiting):
                    if queued.is_done():
                        waiting.remove(queued)
                        self._record(queued, CollectiveProgress.DONE)
                    elif queued.is_reached and queued.is_reached():
                        queued.is_reached = None
                        self._record(queued, CollectiveProgress.REACHED)
        self._log.commit(ask_devices=False)

    def _result_of(self, work: dist.Work, group: str) -> Sign | None:
        """NCCL's own thread gives it, about ten times a second."""
        if self._is_blocking or group in self._without_results:
            return None
        try:
            result = work.get_future_result()  # type: ignore[attr-defined]
        except RuntimeError:
            self._without_results.add(group)
            return None
        return lambda: bool(result.done() and int(result.value()) == _SUCCESS)

    def _record(self, queued: _Queued, state: CollectiveProgress) -> None:
        log, details = self._log, {"state": state}
        log.event(
            Kind.PROGRESS,
            Phase.INSTANT,
            details,
            (),
            log.last_step,
            0xFFFF,
            link=queued.seq,
            subject=queued.operation,
        )


@functools.lru_cache(maxsize=1)
def device_progress_of(log: TraceLog) -> DeviceProgress:
    return DeviceProgress(log)


def queueing_device(group: dist.ProcessGroup, payload: list[NamedTensor]) -> torch.device | None:
    """The device on which a collective is only queued. gloo's calls wait for the result."""
    if not payload or payload[0].tensor.is_cpu or group.name() == "gloo":
        return None
    device = payload[0].tensor.device
    is_usable = accelerator.is_supported(device.type) and not accelerator.is_capturing(device)
    return device if is_usable else None
