"""Implements `ranktrace.record()`, a recording that the program starts and ends itself.

The process then also does what `trace record` does otherwise: it claims the run's folder, keeps it
within its size limit, and compacts it at the end.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.hdf5 import metadata_process
from ranktrace._tracer.format.run_folder import RUNS
from ranktrace._tracer.format.settings import parse_settings
from ranktrace._tracer.launch import variables
from ranktrace._tracer.launch.background import in_background
from ranktrace._tracer.launch.startup.config_files import config_files
from ranktrace._tracer.launch.supervisor.job import guess_job, new_launch
from ranktrace._tracer.launch.supervisor.launch_folder import LaunchFolder
from ranktrace._tracer.launch.supervisor.output_folder import free_bytes, reserve_run
from ranktrace._tracer.runtime.attach import attach_late, the_recorder
from ranktrace._tracer.runtime.last_events import record_exception, record_exit
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.process.signals import handlers_deferred
from ranktrace._tracer.runtime.writing.disk_thread import WAIT_SECONDS


@contextlib.contextmanager
def recording(output: str | os.PathLike[str] | None, force: bool, **options: Any) -> Iterator[Path]:
    """Record the block, and yield the run's folder. Inside another recording, yield that one's."""
    outer_run = the_recorder().run
    if outer_run is not None:
        yield outer_run
        return
    try:
        launch = _claim_folder(output, force, options)
    except TraceError as error:
        raise ValueError(str(error)) from None
    run_folder = launch.run.absolute()  # the program may change its working folder
    config_files.watch(str(launch.folder))
    recorder = attach_late(launch.folder)
    launch.start_housekeeping()
    status = 0
    finishing: Future[None] | None = None

    def await_threads() -> None:
        if work := finishing or launch.stop_housekeeping():
            launch.wait_for(work, WAIT_SECONDS)

    def finish() -> None:
        recorder.claim_thread()
        try:
            launch.finish(status)
            if launch.snapshot_warning and variables.first_integer(("LOCAL_RANK",), 0) == 0:
                recorder.warn(launch.snapshot_warning)
        except TraceError as error:
            recorder.warn(f"{error}. What was recorded stays readable.")
        finally:
            metadata_process.stop_skipping_below(launch.folder)
            metadata_process.stop_skipping_below(run_folder)

    # The block may never be left, and Python crashes if it ends while a thread is in h5py.
    atexit.register(await_threads)
    try:
        yield launch.run
    except BaseException as error:
        if not isinstance(error, SystemExit | GeneratorExit):
            status = 1
            recorder.guarded(record_exception, recorder, error)
        raise
    finally:
        with handlers_deferred():
            recorder.guarded(record_exit, recorder, status)
            recorder.begin(None)
            finishing = in_background(finish)
        # If the folder has stalled, the program goes on, and the thread finishes when it can.
        if launch.wait_for(finishing, WAIT_SECONDS):
            atexit.unregister(await_threads)
            finishing.result()


def _claim_folder(
    output: str | os.PathLike[str] | None, force: bool, options: dict[str, Any]
) -> LaunchFolder:
    if output is not None:
        output = os.path.expanduser(output)
    is_distributed = facts.rank_facts()["world_size"] > 1
    if output is None and is_distributed:
        raise TraceError("name the output folder, so that all ranks record into the same one")
    settings = parse_settings(**options, free_bytes=free_bytes(Path(output or RUNS)))
    # Each rank is a launch of its own, and one may finish before another has begun. The name of
    # the job says that they belong together.
    job = (guess_job(sys.orig_argv) or "unnamed") if is_distributed else None
    launch = new_launch(sys.orig_argv, os.environ, settings, job)
    run = reserve_run("python") if output is None else Path(output)
    metadata_process.skip_below(run)
    try:
        launch = replace(launch, entropy="")
        return LaunchFolder(run, launch, force=force, is_reserved=output is None)
    except BaseException:
        metadata_process.stop_skipping_below(run)
        raise
