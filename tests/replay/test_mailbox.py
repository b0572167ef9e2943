"""What `trace replay` and an agent send each other arrives as it was sent."""

import msgspec

from ranktrace._replay.mailbox import (
    AgentConfig,
    AgentReport,
    EventOrdinal,
    LoaderPosition,
    Mailbox,
    MailTopic,
    SnapshotRoute,
    WatchOptions,
)
from ranktrace._replay.result import ReplayMethod
from ranktrace._replay.watchers.records import NanOrigin, NanSource, TensorAccess, TensorStats


def test_an_agent_gets_its_configuration(tmp_path):
    positions = {"loader": LoaderPosition(at=0, first=2, skip=5, epochs=[2, None])}
    config = AgentConfig(
        end=EventOrdinal("optimizer_step", 1, 4),
        last_step=40,
        shortcut=SnapshotRoute(ReplayMethod.SPLICE, "snapshot.h5", 35, 3, passes=positions),
        watch=WatchOptions(tensors=["head.bias"]),
    )
    mailbox = Mailbox(tmp_path)
    mailbox.post(MailTopic.CONFIG, 1, config)
    assert (mailbox.agent_config(1), mailbox.agent_config(0)) == (config, None)


def test_a_report_keeps_a_full_hash_and_a_frame_without_a_line(tmp_path):
    stack = [["train.py", None, "main"]]
    output = TensorStats("float32", [2], min=None, max=None, zeros=0, nan=2, inf=0)
    origin = NanOrigin(stack=stack, inputs=[], output=output, how=NanSource.COMPUTED)
    access = TensorAccess(
        stack=stack, inputs=[], tensor="head.bias", part="value", action="write", hash=2**64 - 1
    )
    report = AgentReport(origins={"loss": origin}, touches=[access])
    mailbox = Mailbox(tmp_path)
    mailbox.post(MailTopic.REPORT, 0, report)
    assert msgspec.convert(mailbox.read(MailTopic.REPORT, 0), AgentReport) == report
