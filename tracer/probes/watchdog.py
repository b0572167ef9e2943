"""A thread that shows that the process lives and, when it stalls, where every thread stands."""

import _thread
import contextlib
import sys
import threading
import time
import traceback

from ranktrace._tracer.format.run_folder import HEARTBEAT_FILE
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.launch.background import start_thread
from ranktrace._tracer.runtime.collectives.device_progress import DeviceProgress, device_progress_of
from ranktrace._tracer.runtime.process.stacks import stack_from
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.writing.trace_log import TraceLog

_BEAT_SECONDS = 2
_SHORTEST_STALL_SECONDS = 30
_QUIET_NS = 10**9  # until then, the training thread keeps up with its device itself
_MOST_FRAMES = 40


def install(recorder: Recorder) -> None:
    def start() -> None:
        log, completions = recorder.log, device_progress_of(recorder.log)
        start_thread(lambda: _watch(recorder, log, completions))

    recorder.on_trace_opened.append(start)


def _watch(recorder: Recorder, log: TraceLog, completions: DeviceProgress) -> None:
    """Only the last two are touched here, since they have locks and the recorder has none."""
    recorder.claim_thread()
    threshold, reported = float(_SHORTEST_STALL_SECONDS), 0
    with contextlib.suppress(Exception):  # the training thread warns of a full disk
        while not log.is_closed:
            (log.folder / HEARTBEAT_FILE).touch()
            if time.time_ns() - log.last_event_ns > _QUIET_NS and not log.has_exited:
                completions.survey()
            last, silence = log.last_event_ns, (time.time_ns() - log.last_event_ns) / 1e9
            # A report may begin a segment, and Python crashes if it ends while we are in h5py.
            if silence >= threshold and not log.has_exited:
                _report(log, silence)
                # A long evaluation or compilation comes again, and is no news then.
                threshold, reported = 2 * silence, last
            elif last > reported > 0 and threshold > 20 * _SHORTEST_STALL_SECONDS:
                threshold = 20 * _SHORTEST_STALL_SECONDS
            time.sleep(_BEAT_SECONDS)


def _report(log: TraceLog, silence: float) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    threads = [
        {
            "name": names.get(ident, str(ident)),
            "frames": [
                [each.f_code.co_filename, line, each.f_code.co_name]
                for each, line in list(traceback.walk_stack(frame))[:_MOST_FRAMES]
            ],
        }
        for ident, frame in frames.items()
    ]
    stack = stack_from(frames.get(threading.main_thread().ident or 0))
    details = {"seconds": round(silence), "threads": threads}
    log.event(Kind.STALL, Phase.INSTANT, details, stack, step=log.last_step, thread=0xFFFF)
    log.commit(ask_devices=False)  # which would spoil a graph capture on another thread
