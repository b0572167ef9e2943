"""A device's progress with its collectives, which comes later than their calls."""

import shutil
from types import SimpleNamespace

import torch

from ranktrace._analyzer.distributed.hangs.device_queue import is_queued, progress_of, stuck_call
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._tracer.runtime.collectives.device_progress import DeviceProgress
from tests.commands import PROGRAMS, ROOT, trace
from tests.devices import StandIn


def test_the_trace_shows_where_the_device_stands_and_not_the_host(tmp_path):
    shutil.copy(PROGRAMS / "queued.py", tmp_path / "train.py")
    done = trace("record", "-o", "run", "train.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    rank = open_run(tmp_path / "run").rank(0)
    calls = rank.of_kind("collective")
    assert all(is_queued(call) and call.succeeded for call in calls)
    progress = [progress_of(rank).get(call.seq) for call in calls]
    assert [each and each[0] for each in progress] == ["done", "done", "reached", None]
    assert progress[0][1] < calls[3].start_ns / 1e9 < progress[1][1]
    assert {event.kind for event in rank.events} == {"collective", "exit"}
    assert stuck_call(rank) is None  # it has ended well


def test_a_call_on_the_callers_stream_is_done_when_that_has_passed_it(monkeypatch):
    device, records = StandIn(monkeypatch.setattr), []
    device.keep_busy()

    def event(_kind, _phase, details, *_, link, **_columns):
        records.append((link, details["state"]))

    log = SimpleNamespace(event=event, commit_from_watchdog=lambda: None, last_step=0)
    completions = DeviceProgress(log)
    promises = []
    for seq, is_async in enumerate([False, False, True]):
        span, details = SimpleNamespace(seq=seq, subject="send"), {"group": "0", "async": is_async}
        promises.append(completions.prepare(span, torch.device("cpu"), details)(None))
    assert promises == [True, True, False]  # the last is held back for a batch
    for downloads, expected in [(1, [(0, "reached")]), (0, []), (2, [(0, "done"), (1, "reached")])]:
        device.finish(downloads)
        completions.survey()
        assert records == expected
        records.clear()
    device.finish()
    completions.poll()
    assert records == [(1, "done")]
