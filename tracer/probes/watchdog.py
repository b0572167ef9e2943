"""A thread that shows that the process is alive and, if it stalls, where every thread stands.

It also writes what a device sends while no probe runs, since NCCL may abort the process any moment.
"""

import _thread
import contextlib
import sys
import threading
import time
import traceback
from itertools import islice
from types import FrameType
from typing import Any

from ranktrace._tracer.fingerprint import ring
from ranktrace._tracer.format.event_details import StallDetails, ThreadStack
from ranktrace._tracer.format.run_folder import HEARTBEAT_FILE
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.launch.background import start_thread
from ranktrace._tracer.runtime.collectives.device_progress import DeviceProgress, device_progress_of
from ranktrace._tracer.runtime.process.stacks import stack_from
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.writing.trace_log import OTHER_THREAD, TraceLog

_HEARTBEAT_SECONDS = 2
# The silence that counts as a stall. It doubles with each report, because a long evaluation or
# compilation comes again, and is capped once events have resumed.
_FIRST_STALL_SECONDS = 30
_MAX_STALL_SECONDS = 600
_IDLE_NS = 10**9  # until then, the training thread keeps up with its device by itself
# NCCL's own thread looks for a failed device every 100 ms, and then aborts the process.
_DEVICE_POLL_SECONDS = 0.02
_HOST_POLL_SECONDS = 0.5  # until a device is first used
_MAX_FRAMES = 40


def install(recorder: Recorder) -> None:
    """Start one watchdog thread for each trace."""

    def start() -> None:
        log = recorder.log
        progress = device_progress_of(log)
        start_thread(lambda: _watch(recorder, log, progress))

    recorder.hooks.on_trace_opened.append(start)


def _watch(recorder: Recorder, log: TraceLog, progress: DeviceProgress) -> None:
    """Run until the trace is closed. The recorder has no lock, so only the other two are used."""
    recorder.claim_thread()
    threshold: float = _FIRST_STALL_SECONDS
    reported_event_ns = 0  # the time of the last event before the latest report
    with contextlib.suppress(Exception):  # the training thread warns of a full disk
        while not log.is_closed:
            (log.folder / HEARTBEAT_FILE).touch()
            if time.time_ns() - log.last_event_ns > _IDLE_NS and not log.has_exited:
                progress.survey()
            last_event_ns = log.last_event_ns
            silence = (time.time_ns() - last_event_ns) / 1e9
            # A report may begin a segment, and Python crashes if it ends while we are in h5py.
            if silence >= threshold and not log.has_exited:
                _report_stall(log, silence)
                threshold = 2 * silence
                reported_event_ns = last_event_ns
            elif last_event_ns > reported_event_ns:
                threshold = min(threshold, _MAX_STALL_SECONDS)
            _sleep_until_next_heartbeat(log)


def _sleep_until_next_heartbeat(log: TraceLog) -> None:
    """Meanwhile, write the readings that arrive when the program's threads record nothing."""
    deadline = time.monotonic() + _HEARTBEAT_SECONDS
    while not log.is_closed and time.monotonic() < deadline:
        last_event_ns = log.last_event_ns
        time.sleep(_DEVICE_POLL_SECONDS if ring.the_ring.is_in_use else _HOST_POLL_SECONDS)
        if log.awaited_readings and log.last_event_ns == last_event_ns:
            log.commit_from_watchdog()


def _report_stall(log: TraceLog, silence: float) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    threads = []
    for ident, frame in frames.items():
        threads.append(ThreadStack(name=names.get(ident, str(ident)), frames=_all_frames(frame)))
    stack = stack_from(frames.get(threading.main_thread().ident or 0))
    details = StallDetails(seconds=round(silence), threads=threads)
    log.event(Kind.STALL, Phase.INSTANT, details, stack, step=log.last_step, thread=OTHER_THREAD)
    log.commit_from_watchdog()


def _all_frames(innermost: FrameType) -> list[list[Any]]:
    """Return the file, line and function of a thread's frames, those of libraries too."""
    frames = islice(traceback.walk_stack(innermost), _MAX_FRAMES)
    return [[frame.f_code.co_filename, line, frame.f_code.co_name] for frame, line in frames]
