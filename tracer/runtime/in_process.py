"""A recording that the program starts itself, with `ranktrace.record()`."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..format.errors import TraceError
from ..format.folder import RUNS
from ..format.launch import HEARTBEAT_SECONDS
from ..format.settings import parse_settings
from ..launch.job import guess_job, new_launch
from ..launch.recording import Recording, free_bytes, reserve_run
from . import facts
from .attach import attach_late, the_recorder
from .ending import record_exception, record_exit


@contextlib.contextmanager
def recording(output: str | os.PathLike[str] | None, force: bool, **options: Any) -> Iterator[Path]:
    if (outer := the_recorder().run) is not None:
        yield outer
        return
    try:
        launch = _claim(output, force, options)
    except TraceError as error:
        raise ValueError(str(error)) from None
    recorder, done, status = attach_late(launch.folder), threading.Event(), 0
    housekeeper = threading.Thread(target=_keep_house, args=(launch, done), daemon=True)
    housekeeper.start()

    def stop_housekeeper() -> None:
        done.set()
        housekeeper.join()

    # The block may never be left, and Python crashes if it ends while a thread is in h5py.
    atexit.register(stop_housekeeper)
    try:
        yield launch.run
    except BaseException as error:
        if not isinstance(error, SystemExit | GeneratorExit):
            status = 1
            recorder.guarded(record_exception, recorder, error)
        raise
    finally:
        recorder.guarded(record_exit, recorder, status)
        recorder.begin(None)
        stop_housekeeper()
        atexit.unregister(stop_housekeeper)
        try:
            launch.finish(status)
        except TraceError as error:
            recorder.warn(f"{error}. What was recorded stays readable.")


def _claim(
    output: str | os.PathLike[str] | None, force: bool, options: dict[str, Any]
) -> Recording:
    is_one_of_many = facts.rank_facts()["world_size"] > 1
    if output is None and is_one_of_many:
        raise TraceError("name the output folder, so that all ranks record into the same one")
    settings = parse_settings(**options, free_bytes=free_bytes(Path(output or RUNS)))
    # Each rank is a launch of its own, and one may finish before another has begun.
    job = (guess_job(sys.orig_argv) or "unnamed") if is_one_of_many else None
    launch = new_launch(sys.orig_argv, os.environ, settings, job)
    run = reserve_run("python") if output is None else Path(output)
    return Recording(run, replace(launch, entropy=""), force=force, is_reserved=output is None)


def _keep_house(launch: Recording, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        launch.heartbeat()
