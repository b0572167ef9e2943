"""`--pdb` inside a rank: stops in the user's frame, and talks to the terminal through two pipes.

`attempt/debugger_relay.py` is the other end of the pipes.
"""

import builtins
import datetime
import pdb
import sys
import threading
from traceback import walk_stack
from typing import Any

from ranktrace._replay.mailbox import Mailbox, MailTopic
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.process.stacks import users_frames
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import set_timeout_of_all_groups

# What `bdb` sets `stoplineno` to after `continue`.
_NEVER_STOP = -1
_LONGEST_SESSION = datetime.timedelta(days=7)  # far more overflows a count of milliseconds


def wait_for_debugger() -> None:
    """Let this rank wait for one that has stopped. At its timeout NCCL would abort the job."""
    set_timeout_of_all_groups(_LONGEST_SESSION)


class OpDebugger:
    """An `OpWatcher` that stops once: after the op of this number, or at the start of the step."""

    def __init__(
        self, recorder: Recorder, mailbox: Mailbox, rank: int, op_number: int | None
    ) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._op_number = op_number
        self._op_count = 0
        self._has_stopped = False
        if op_number is None:
            recorder.hooks.before_batch_or_forward.append(
                lambda: self._stop("At the start of the step.")
            )
        else:
            recorder.hooks.op_watchers.append(self)
            recorder.hooks.on_op_failure.append(self._after_failure)

    def before(self, _call: OpCall) -> None:
        self._op_count += 1

    def after(self, call: OpCall, result: Any) -> None:
        if self._op_count == self._op_number:
            vars(builtins).update(op_inputs=call.args, op_output=result)
            self._stop(f"After {call.func}. Its tensors are op_inputs and op_output.")

    def _after_failure(self, call: OpCall) -> None:
        if self._op_count == self._op_number:
            vars(builtins).update(op_inputs=call.args)
            self._stop(f"{call.func} has raised. Its arguments are op_inputs.")

    def _stop(self, message: str) -> None:
        if self._has_stopped:
            return
        self._has_stopped = True
        own_frames = users_frames()
        # On a GPU, backward runs on a thread that has no frame of the user's.
        main_thread = threading.main_thread().ident or 0
        frames = own_frames or users_frames(sys._current_frames()[main_thread])
        frame = frames[0] if frames else sys._getframe()

        output = self._mailbox.path(MailTopic.TO_USER, self._rank).open("w", buffering=1)
        commands = self._mailbox.path(MailTopic.TO_DEBUGGER, self._rank).open()
        print(message, file=output)
        debugger = _ReplayPdb(stdin=commands, stdout=output, skip=["ranktrace._*"], nosigint=True)
        debugger.reset()
        for outer, _ in walk_stack(frame):
            outer.f_trace = debugger.trace_dispatch
            debugger.botframe = outer
        debugger.interaction(frame, None)
        will_stop_again = debugger.breaks or debugger.stoplineno != _NEVER_STOP
        if own_frames and will_stop_again:
            sys.settrace(debugger.trace_dispatch)


class _ReplayPdb(pdb.Pdb):
    def set_quit(self) -> None:
        """Let the step run to its end, since the other ranks and the comparison wait for it."""
        self.clear_all_breaks()
        self.set_continue()
