"""The agent for `trace verify SCRIPT`: it halts each rank after its first steps.

The recorder imports this module by its name, in place of `boot.py`.
"""

import os
import signal
import time
from pathlib import Path

from ranktrace._replay.mailbox import (
    FOLDER_VARIABLE,
    MAX_BACKWARDS_IN_A_STEP,
    STEPS_VARIABLE,
    HaltReport,
    Mailbox,
    MailTopic,
)
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.process import facts
from ranktrace._tracer.runtime.recorder import Recorder

# `trace` kills the job within seconds. If it was killed itself, no rank must hold on to its GPU.
_PATIENCE_SECONDS = 60


def attach(recorder: Recorder) -> None:
    """Have the process report once it has made its steps, and then wait to be killed."""
    mailbox = Mailbox(Path(os.environ[FOLDER_VARIABLE]))
    steps = int(os.environ[STEPS_VARIABLE])
    step = backwards_before_step = 0

    def halt_if_due() -> None:
        nonlocal step, backwards_before_step
        backwards = recorder.counts[Kind.BACKWARD, Phase.END]
        if recorder.step != step:
            step, backwards_before_step = recorder.step, backwards
        if step < steps and backwards - backwards_before_step < MAX_BACKWARDS_IN_A_STEP:
            return
        recorder.drain()
        identity = facts.rank_facts()
        report = HaltReport(identity["world_size"], has_made_its_steps=step >= steps)
        mailbox.post(MailTopic.HALTED, identity["rank"], report)
        time.sleep(_PATIENCE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    recorder.hooks.after_commit.append(halt_if_due)
