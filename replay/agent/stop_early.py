"""The agent for `trace verify SCRIPT`: it halts each rank after its first steps.

The recorder imports this module by its name, in place of `boot.py`.
"""

import os
import signal
import time
from pathlib import Path

from ranktrace._replay.mailbox import FOLDER_VARIABLE, STEPS_VARIABLE, Mailbox, MailTopic
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder

# `trace` kills the job within seconds. If it was killed itself, no rank must hold on to its GPU.
_PATIENCE_SECONDS = 60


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
        time.sleep(_PATIENCE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    recorder.hooks.after_commit.append(halt_if_due)
