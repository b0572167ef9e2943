"""The agent for `trace verify SCRIPT`: it halts each rank after its first steps.

The recorder imports this module by its name, in place of `boot.py`.
"""

import os
import threading
from pathlib import Path

from ranktrace._replay.mailbox import FOLDER_VARIABLE, STEPS_VARIABLE, Mailbox, MailTopic
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder


def attach(recorder: Recorder) -> None:
    """Have the process report once it has made its steps, and then wait to be killed."""
    mailbox = Mailbox(Path(os.environ[FOLDER_VARIABLE]))
    steps = int(os.environ[STEPS_VARIABLE])

    def halt_if_due() -> None:
        if recorder.step < steps:
            return
        recorder.drain()
        identity = facts.rank_facts()
        mailbox.post(MailTopic.HALTED, identity["rank"], identity["world_size"])
        threading.Event().wait()

    recorder.hooks.after_commit.append(halt_if_due)
