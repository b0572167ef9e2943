"""Where a replay that keeps tensors puts its trace, if no folder is named."""

from pathlib import Path

from ranktrace._replay.api import ReplayRequest, _with_output
from ranktrace._replay.planning.plan import ReplayOptions


def test_replays_of_one_second_get_a_folder_each_and_leave_no_empty_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    request = ReplayRequest(options=ReplayOptions(keep=["grads"]))
    with _with_output(request) as first, _with_output(request) as second:
        assert first.output == Path("traces/noon-replay")
        (second.output / "rank0.h5").touch()
    assert list(Path("traces").iterdir()) == [Path("traces/noon-replay-2")]
