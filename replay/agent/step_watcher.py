"""Installs the op watchers for the replayed step on one rank, and gathers their report."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ranktrace._replay.agent.debugger import OpDebugger, wait_for_debugger
from ranktrace._replay.agent.native_calls import NativeCallObserver
from ranktrace._replay.agent.weights_before_nan import WeightsRestorer
from ranktrace._replay.capsule.index import CapsuleOrigin
from ranktrace._replay.mailbox import (
    AgentReport,
    Mailbox,
    MailTopic,
    WatchOptions,
    WeightsBeforeNan,
)
from ranktrace._replay.watchers.nan_origin import NanOriginWatcher
from ranktrace._replay.watchers.observe import dense_tensors, input_stats, observe_op
from ranktrace._replay.watchers.records import NanOrigin, ObservedOp
from ranktrace._replay.watchers.tensor_access import TensorAccessWatcher
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.levels.op_calls import OpCall
from ranktrace._tracer.runtime.models.weights import may_overflow
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.dynamo import has_compiled
from ranktrace._tracer.torch_private.tensors import operators_unobserved

if TYPE_CHECKING:
    from ranktrace._replay.capsule.record.tape import Tape

# If the recorder reads a tensor in one of these roles, any NaN or Inf in it is traced.
_TRACED_ROLES = (
    Role.OUTPUT,
    Role.LOSS,
    Role.GRADIENT,
    Role.APPLIED_GRADIENT,
    Role.UPDATED_WEIGHT,
    Role.UPDATED_BUFFER,
)


class StepWatcher:
    """Watches from when it is made until `close`.

    It is an `OpWatcher` itself, so that it knows which op was running if the step crashes.
    """

    def __init__(
        self, recorder: Recorder, watch: WatchOptions, mailbox: Mailbox, rank: int
    ) -> None:
        self._recorder = recorder
        self._mailbox = mailbox
        self._rank = rank
        self._nan_watcher = NanOriginWatcher(fills_new_memory=watch.fills_new_memory)
        self._access_watcher = TensorAccessWatcher(recorder, watch.tensors)
        self._nan_origins: dict[str, NanOrigin] = {}  # by the role of the tensor that was reached
        self._running_op: ObservedOp | None = None
        self._op_count = 0
        self._tape: Tape | None = None
        self._weights: WeightsRestorer | None = None

        if message := mailbox.read(MailTopic.WEIGHTS, rank):
            self._weights = WeightsRestorer(recorder, WeightsBeforeNan(**message))
        if watch.eager:
            torch.compiler.set_stance("force_eager")
        if watch.ops:
            recorder.hooks.op_watchers += [self, self._nan_watcher]
            NativeCallObserver(recorder, self._nan_watcher)
            if watch.tensors:
                recorder.hooks.op_watchers.append(self._access_watcher)
            recorder.hooks.on_read.append(self._trace_non_finite)
            recorder.hooks.on_op_failure.append(self._note_failure)
        if watch.taped_rank == rank:
            from ranktrace._replay.capsule.record import tape  # few replays need it

            self._tape = tape.Tape(recorder)
            recorder.hooks.op_watchers.append(self._tape)
        if watch.debugged_rank is not None:
            wait_for_debugger()
        if watch.debugged_rank == rank:
            OpDebugger(recorder, mailbox, rank, watch.stop_after_op)

    def close(self) -> AgentReport:
        """Stop watching, save the capsule if one was asked for, and return what was seen."""
        self._recorder.hooks.op_watchers.clear()
        return AgentReport(
            tape_failure=self._save_capsule(),
            origins=self._nan_origins,
            unfinished=self._running_op,
            touches=self._access_watcher.accesses,
            compiled=has_compiled(),
            has_restored_weights=self._weights is not None and self._weights.has_restored,
        )

    def before(self, call: OpCall) -> None:
        self._op_count += 1
        self._running_op = observe_op(call, self._op_count)

    def after(self, _call: OpCall, _result: Any) -> None:
        self._running_op = None

    def _note_failure(self, call: OpCall) -> None:
        if self._running_op is None:
            return
        # This comes first, since the op's device may no longer answer.
        self._running_op = replace(self._running_op, raised=True)
        with operators_unobserved():
            inputs = input_stats(dense_tensors([call.args, call.kwargs]))
        self._running_op = replace(self._running_op, inputs=inputs)

    def _trace_non_finite(self, _event: int, role: Role, tensors: TensorList, _rows: Any) -> None:
        """For each role, keep the earliest origin in the first reading that is not finite."""
        if role not in _TRACED_ROLES or role in self._nan_origins:
            return
        if may_overflow(self._recorder, role):
            return
        for named in tensors:
            origin = self._nan_watcher.origin_of([named.tensor])
            known = self._nan_origins.get(role)
            if origin and (known is None or origin.order < known.order):
                self._nan_origins[role] = replace(origin, reached=named.name)

    def _save_capsule(self) -> str | None:
        """Return the reason if it fails."""
        if self._tape is None:
            return None
        origin = CapsuleOrigin(**self._mailbox.read(MailTopic.CAPSULE, self._rank))
        try:
            self._tape.save(self._mailbox.capsule_path(self._rank), origin)
        except (RuntimeError, OSError) as error:
            return str(error)
        return None
