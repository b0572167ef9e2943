"""Stops in the user's frame with pdb, which talks to the supervisor's terminal through pipes."""

import builtins
import pdb
import sys
import threading
from traceback import walk_stack
from typing import Any

from ranktrace._replay.mailbox import TO_DEBUGGER, TO_USER, Mailbox
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.process.stacks import users_frames
from ranktrace._tracer.runtime.recorder import Recorder


class Debugger:
    """An `OpWatcher`."""

    def __init__(self, recorder: Recorder, mailbox: Mailbox, rank: int, op: int | None) -> None:
        self._mailbox, self._rank, self._op = mailbox, rank, op
        self._count, self._has_stopped = 0, False
        if op is None:
            recorder.before_batch_or_forward.append(lambda: self._stop("At the start of the step."))
        else:
            recorder.op_watchers.append(self)
            recorder.on_op_failure.append(self.failed)

    def before(self, _call: OpCall) -> None:
        self._count += 1

    def after(self, call: OpCall, result: Any) -> None:
        if self._count == self._op:
            vars(builtins).update(op_inputs=call.args, op_output=result)
            self._stop(f"After {call.func}. Its tensors are op_inputs and op_output.")

    def failed(self, call: OpCall) -> None:
        if self._count == self._op:
            vars(builtins).update(op_inputs=call.args)
            self._stop(f"{call.func} has raised. Its arguments are op_inputs.")

    def _stop(self, where: str) -> None:
        if self._has_stopped:
            return
        self._has_stopped = True
        own = users_frames()
        # On a GPU, backward runs on a thread that has no frame of the user's.
        frames = own or users_frames(sys._current_frames()[threading.main_thread().ident or 0])
        output = self._mailbox.path(TO_USER, self._rank).open("w", buffering=1)
        commands = self._mailbox.path(TO_DEBUGGER, self._rank).open()
        print(where, file=output)
        debugger = _Pdb(stdin=commands, stdout=output, skip=["ranktrace._*"], nosigint=True)
        debugger.reset()
        frame = frames[0] if frames else sys._getframe()
        for each, _ in walk_stack(frame):
            each.f_trace, debugger.botframe = debugger.trace_dispatch, each
        debugger.interaction(frame, None)
        if own and (debugger.breaks or debugger.stoplineno != -1):
            sys.settrace(debugger.trace_dispatch)


class _Pdb(pdb.Pdb):
    def set_quit(self) -> None:
        """The step runs to its end, as the other ranks and the verdict wait for it."""
        self.clear_all_breaks()
        self.set_continue()
