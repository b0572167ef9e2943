"""Finds the fault in a tape's run, with the watcher that finds it in a replay."""

from typing import Any

from ranktrace._replay.capsule.index import MARK_ROLES, Index, Load, Mark, Op, Skip
from ranktrace._replay.capsule.run.memory import Memory
from ranktrace._replay.fault import REACHED, Fault, birth, is_on_purpose, raising
from ranktrace._replay.mailbox import Sighting
from ranktrace._replay.watchers.nan_origin import Births
from ranktrace._replay.watchers.observe import describe, plain_tensors, sighting
from ranktrace._tracer.format.vocabulary import Role
from ranktrace._tracer.runtime.levels.op_calls import OpCall

_ROLES = {MARK_ROLES[role]: role for role in REACHED}


class _NotRun:
    """Stands for an operator."""

    def __init__(self, name: str, namespace: str) -> None:
        self._name, self.namespace, self.__name__ = name, namespace, name.partition(".")[2]

    def __str__(self) -> str:
        return self._name


class Isolation:
    def __init__(self, index: Index, memory: Memory) -> None:
        self._index, self._memory = index, memory
        marks = (entry for entry in index.entries if isinstance(entry, Mark))
        # Watching doubles the time, and the tape knows whether there is anything to find.
        self._births = Births() if any(mark.spoilt for mark in marks) else None
        self._origins: dict[Role, Sighting] = {}
        self._inherited: dict[int, Sighting] = {}  # of what went into an op that is not run
        self._raising: Sighting | None = None

    def before(
        self, number: int, op: Op, operator: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> OpCall:
        call = self._call(number, op, operator or _NotRun(op.name, "aten"), args, kwargs)
        if self._births:
            self._births.before(call)
        return call

    def after(self, op: Op, call: OpCall) -> None:
        if self._births:
            self._births.after(call, [self._memory.tensor(output.view) for output in op.outputs])

    def raised(self, call: OpCall) -> None:
        if self._index.exception and self._index.exception.by == call.event:
            # An assertion leaves a device unreadable.
            inputs = [each for each in plain_tensors([call.args, call.kwargs]) if each.is_cpu]
            self._raising = sighting(call, 0) | {"inputs": list(map(describe, inputs[:4]))}

    def skip(self, number: int, skip: Skip) -> None:
        if self._births:
            origins = [self._origin_of(view) for view in skip.spoilt]
            origins += [self._inherited.get(earlier) for earlier in skip.follows]
            if real := [
                each for each in origins if each and each["how"] in ("computed", "earlier")
            ]:
                self._inherited[number] = real[0]

    def load(self, load: Load) -> None:
        if self._births and load.by is not None:
            skip = self._index.entries[load.by]
            assert isinstance(skip, Op | Skip)
            # Like a collective's, its results come from outside.
            call = self._call(load.by, skip, _NotRun(skip.name, "c10d"), [], {})
            self._births.before(call)
            self._births.after(call, self._memory.tensor(load.view))

    def mark(self, mark: Mark) -> None:
        if mark.view is None or not mark.spoilt or not (role := _ROLES.get(mark.role)):
            return
        if (origin := self._origin_of(mark.view)) and not is_on_purpose(origin, role):
            pair = (self._origins.get(role), origin | {"reached": mark.name})
            self._origins[role] = min(filter(None, pair), key=lambda o: o.get("number", 0))

    def fault(self) -> Fault | None:
        for role, phrase in REACHED.items():
            if origin := self._origins.get(role):
                return birth(origin, self._index.rank, phrase)
        if (seen := self._raising) and (exception := self._index.exception):
            return raising(seen, self._index.rank, exception.type, exception.message)
        return None

    def _origin_of(self, view: int) -> Sighting | None:
        tensor = self._memory.tensor(view)
        origin = self._births.origin_of([tensor]) if self._births else None
        if origin and origin["how"] == "received":
            return self._inherited.get(origin["event"], origin)
        return origin

    def _call(
        self, number: int, entry: Op | Skip, operator: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> OpCall:
        module, node, stack = self._index.sites[entry.site]
        return OpCall(operator, tuple(args), kwargs, module, stack, node, event=number)
