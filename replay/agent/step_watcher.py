"""All that watches the replayed step on one rank, and what it has seen by the end."""

from typing import Any

import torch

from ranktrace._replay.agent.debugger import Debugger
from ranktrace._replay.mailbox import CAPSULE, Mailbox, Sighting, Watch
from ranktrace._replay.watchers.nan_origin import Births
from ranktrace._replay.watchers.observe import describe, plain_tensors, sighting
from ranktrace._replay.watchers.tensor_access import Touches
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.models.weights import may_overflow
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.fingerprints import FingerprintRows
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import has_compiled, operators_unobserved

_MUST_BE_FINITE = (
    Role.OUTPUT,
    Role.LOSS,
    Role.GRADIENT,
    Role.APPLIED_GRADIENT,
    Role.UPDATED_WEIGHT,
    Role.UPDATED_BUFFER,
)


class Window:
    """An `OpWatcher` itself, which knows the op that is running."""

    def __init__(self, recorder: Recorder, watch: Watch, mailbox: Mailbox, rank: int) -> None:
        self._recorder, self._mailbox, self._rank = recorder, mailbox, rank
        self._births, self._touches = Births(), Touches(recorder, watch.tensors)
        self._origins: dict[str, Sighting] = {}  # by the role of the tensor that was reached
        self._running: Sighting | None = None
        self._count = 0
        self._tape: Any = None
        if watch.eager:
            torch.compiler.set_stance("force_eager")
        if watch.ops:
            recorder.op_watchers += [self, self._births, *[self._touches] * bool(watch.tensors)]
            recorder.on_read.append(self._check)
            recorder.on_op_failure.append(self.failed)
        if watch.taped_rank == rank:
            from ranktrace._replay.capsule.record.tape import Tape

            self._tape = Tape(recorder)
            recorder.op_watchers.append(self._tape)
        if watch.debugged_rank == rank:
            Debugger(recorder, mailbox, rank, watch.stop_after_op)

    def close(self) -> dict[str, Any]:
        self._recorder.op_watchers.clear()
        return {
            "tape_failure": self._save_tape() if self._tape else None,
            "origins": self._origins,
            "unfinished": self._running,
            "touches": self._touches.seen,
            "compiled": has_compiled(),
        }

    def _save_tape(self) -> str | None:
        facts = self._mailbox.read(CAPSULE, self._rank)
        try:
            self._tape.save(self._mailbox.path(CAPSULE, self._rank).with_suffix(".h5"), facts)
        except (RuntimeError, OSError) as error:
            return str(error)
        return None

    def before(self, call: OpCall) -> None:
        self._count += 1
        self._running = sighting(call, self._count)

    def after(self, _call: OpCall, _result: Any) -> None:
        self._running = None

    def failed(self, call: OpCall) -> None:
        if self._running is not None:
            self._running["raised"] = True  # its device may no longer answer
            with operators_unobserved():
                inputs = plain_tensors([call.args, call.kwargs])[:4]
                self._running["inputs"] = [describe(each) for each in inputs]

    def _check(
        self, _event: int, role: Role, tensors: TensorList, _samples: list[FingerprintRows]
    ) -> None:
        is_new = role in _MUST_BE_FINITE and role not in self._origins
        if is_new and not may_overflow(self._recorder, role):
            for named in tensors:
                if origin := self._births.origin_of([named.tensor]):
                    known = self._origins.get(role)
                    if known is None or origin.get("number", 0) < known.get("number", 0):
                        self._origins[role] = origin | {"reached": named.name}
