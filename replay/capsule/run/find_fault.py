"""Finds the op that made a NaN or raised in a tape's run, with the watcher that a replay uses."""

from dataclasses import replace
from typing import Any

from ranktrace._replay.capsule.index import (
    MARK_ROLES,
    CapsuleIndex,
    LoadEntry,
    MarkEntry,
    OpEntry,
    SkipEntry,
)
from ranktrace._replay.capsule.run.memory import TapeMemory
from ranktrace._replay.fault import (
    MUST_STAY_FINITE,
    ReplayFault,
    exception_fault,
    is_intended,
    non_finite_fault,
)
from ranktrace._replay.watchers.nan_origin import NanOriginWatcher
from ranktrace._replay.watchers.observe import dense_tensors, input_stats, observe_op
from ranktrace._replay.watchers.records import NanOrigin, NanSource, ObservedOp
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.levels.op_calls import OpCall

_ROLE_OF_MARK = {MARK_ROLES[role]: role for role in MUST_STAY_FINITE}


class _OperatorNotRun:
    """Has as much of an operator as the watcher looks at, for an op whose results are data."""

    def __init__(self, name: str, namespace: str) -> None:
        self._name = name
        self.namespace = namespace
        self.__name__ = name.partition(".")[2]

    def __str__(self) -> str:
        return self._name


class TapeFaultFinder:
    """The interpreter tells it of every entry, and asks for the `fault` at the end."""

    def __init__(self, index: CapsuleIndex, memory: TapeMemory) -> None:
        self._index = index
        self._memory = memory
        # Watching doubles the time, and the tape knows whether there is anything to find.
        has_non_finite = any(isinstance(each, MarkEntry) and each.spoilt for each in index.entries)
        self._watcher = NanOriginWatcher() if has_non_finite else None
        self._origins: dict[Role, NanOrigin] = {}  # by the role of the result that was reached
        self._passed_through: dict[int, NanOrigin] = {}  # by the entry of a skipped op that read it
        self._raising_op: ObservedOp | None = None

    def fault(self) -> ReplayFault | None:
        """Return the origin of the most telling NaN or Inf, or else the op that raised."""
        for role, phrase in MUST_STAY_FINITE.items():
            if role in self._origins:
                return non_finite_fault(self._origins[role], self._index.rank, phrase)
        exception = self._index.exception
        if exception is None or self._raising_op is None:
            return None
        rank = self._index.rank
        return exception_fault(self._raising_op, rank, exception.type, exception.message)

    def before_op(
        self, number: int, op: OpEntry, operator: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> OpCall:
        """Return the call to pass to `after_op`. `operator` is None if the op is not run."""
        call = self._call(number, op, operator or _OperatorNotRun(op.name, "aten"), args, kwargs)
        if self._watcher:
            self._watcher.before(call)
        return call

    def after_op(self, op: OpEntry, call: OpCall) -> None:
        """Trace an op's outputs, once they are in the tape's memory."""
        if self._watcher:
            self._watcher.after(call, [self._memory.tensor(output.view) for output in op.outputs])

    def note_raised(self, call: OpCall) -> None:
        """Remember an op that raised, if its exception is the one that ended the step."""
        if self._index.exception and self._index.exception.by == call.event:
            # An assertion leaves a device unreadable.
            inputs = [each for each in dense_tensors([call.args, call.kwargs]) if each.is_cpu]
            self._raising_op = replace(observe_op(call, 0), inputs=input_stats(inputs))

    def note_skip(self, number: int, skip: SkipEntry) -> None:
        """Remember a NaN that goes into a skipped op, such as an all-reduce, to come out again."""
        if self._watcher is None:
            return
        origins = [self._origin_of(view) for view in skip.spoilt]
        origins += [self._passed_through.get(earlier) for earlier in skip.follows]
        for origin in origins:
            if origin and origin.how in (NanSource.COMPUTED, NanSource.NATIVE, NanSource.EARLIER):
                self._passed_through[number] = origin
                return

    def note_load(self, load: LoadEntry) -> None:
        """Show the watcher a skipped op's results as a collective's: they come from outside."""
        if self._watcher is None or load.by is None:
            return
        writer = self._index.entries[load.by]
        assert isinstance(writer, OpEntry | SkipEntry)
        call = self._call(load.by, writer, _OperatorNotRun(writer.name, "c10d"), [], {})
        self._watcher.before(call)
        self._watcher.after(call, self._memory.tensor(load.view))

    def note_mark(self, mark: MarkEntry) -> None:
        """Trace a result that is not finite, and keep the earliest origin for its role."""
        role = _ROLE_OF_MARK.get(mark.role)
        if role is None or mark.view is None or not mark.spoilt:
            return
        origin = self._origin_of(mark.view)
        if origin is None or is_intended(origin, role):
            return
        if role not in self._origins or origin.order < self._origins[role].order:
            self._origins[role] = replace(origin, reached=mark.name)

    def _origin_of(self, view: int) -> NanOrigin | None:
        tensor = self._memory.tensor(view)
        origin = self._watcher.origin_of([tensor]) if self._watcher else None
        if origin and origin.how == NanSource.RECEIVED and origin.event in self._passed_through:
            return self._passed_through[origin.event]
        return origin

    def _call(
        self,
        number: int,
        entry: OpEntry | SkipEntry,
        operator: Any,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> OpCall:
        site = self._index.sites[entry.site]
        return OpCall(operator, tuple(args), kwargs, site.module, site.stack, site.node, number)
