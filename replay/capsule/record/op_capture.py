"""Decides what one call of an op becomes: an op on the tape, data, or nothing."""

from typing import Any

import torch

from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.arguments import NotEncodable, encode, returned_tensors, tensors_of
from ranktrace._replay.capsule.index import Cause, Op, Skip
from ranktrace._replay.capsule.record.builder import Draft
from ranktrace._replay.capsule.record.mirror import is_plain
from ranktrace._replay.capsule.torch_private import argument_names
from ranktrace._tracer.fingerprint.host import borrow
from ranktrace._tracer.runtime.levels.op_calls import COLLECTIVE_NAMESPACES, OpCall, computes_values
from ranktrace._tracer.torch_private.tensors import storage_key

# `fsdp` packs and unpacks the buffers of collectives.
_COLLECTIVES = (*COLLECTIVE_NAMESPACES, "_dtensor", "fsdp", "symm_mem")
_MOVING = ("copy", "clone", "_to_copy", "div")
_LARGE_TABLE, _FEW_ROWS = 1 << 20, 1 / 8


class OpCapture:
    """Lives from before the call until after it, while its caller holds the arguments too."""

    def __init__(self, draft: Draft, call: OpCall, settings: dict[str, Any]) -> None:
        self.call, self._draft, self._settings = call, draft, settings
        self._name = str(call.func)
        self._namespace: str = getattr(call.func, "namespace", "")
        self._family = allowed_ops.family(self._name)
        self._arguments = tensors_of([call.args, list(call.kwargs.values())])
        self._tags = getattr(call.func, "tags", ())
        self._computes = computes_values(call.func) and torch.Tag.inplace_view not in self._tags
        self._written = self._written_tensors() if self._computes else []
        self._op: Op | None = None
        self._cause = Cause.NOT_ALLOWED
        self._generator_state: torch.Tensor | None = None
        # Whether a view copies, or a lookup takes few rows, shows only in its result.
        self._waits = not self._computes or self._looks_up_in_table()
        if not self._waits:
            self._begin()

    def finish(self, result: Any) -> None:
        keys = {storage_key(tensor) for tensor in self._arguments if is_plain(tensor)}
        returned = list(enumerate(returned_tensors(result)))
        made = {
            position: tensor
            for position, tensor in returned
            if tensor is not None and not (is_plain(tensor) and storage_key(tensor) in keys)
        }
        if self._family and not self._is_worth_taping(list(made.values()), bool(returned)):
            return
        is_lookup = self._waits and self._computes
        if is_lookup and made[0].nbytes < _FEW_ROWS * self._arguments[0].nbytes:
            self._cause = Cause.LOOKUP
        elif self._waits:
            self._begin()
        if self._op and not all(map(is_plain, [*made.values(), *self._written])):
            self._op, self._cause = None, Cause.NOT_ENCODABLE
        if self._op and self._was_overtaken():
            self._op, self._cause = None, Cause.RACE
        if self._op:
            self._complete(self._op, made)
        else:
            self._skip(tensors_of(result))

    def fail(self) -> int:
        """It raised. Return its entry."""
        if self._waits:
            self._begin()
        if self._op is None:
            return self._skip([])
        self._op.raised, self._op.outputs = True, []
        return self._draft.add(self._op)

    def _begin(self) -> None:
        self._waits = False
        if self._namespace.startswith(_COLLECTIVES):
            self._cause = Cause.COLLECTIVE
        elif allowed_ops.is_allowed(self._name):
            try:
                self._op = self._encoded()
            except NotEncodable:
                self._cause = Cause.NOT_ENCODABLE
                return
            self._follow_delivery()
            for tensor in self._read_tensors():
                self._draft.admit(tensor)
            if torch.Tag.nondeterministic_seeded in self._tags:
                self._generator_state = self._read_generator()

    def _encoded(self) -> Op:
        draft, call = self._draft, self.call
        args = encode(call.args, draft.view)
        kwargs = {name: encode(value, draft.view) for name, value in call.kwargs.items()}
        settings = draft.settings.number(tuple(self._settings.items()))
        return Op(self._name, self._site(), settings, args, kwargs)

    def _complete(self, op: Op, made: dict[int, torch.Tensor]) -> None:
        draft, state = self._draft, self._generator_state
        if self.call.kwargs and self._written:
            op = self._encoded()  # an `out` may have been resized
        if state is not None and not torch.equal(state, self._read_generator()):
            op.generator = draft.blob(borrow(state))
        is_bound = op.generator is not None or self._family in allowed_ops.ACCELERATOR_ONLY
        is_bound = is_bound and self._device().type != "cpu"
        only_moves_data = self._only_moves_data()
        scratch = allowed_ops.SCRATCH.get(self._family, ())
        for position, tensor in [*made.items(), *((None, each) for each in self._written)]:
            stored = is_bound and (self._family, position) != ("native_dropout", 0)
            checked = position not in scratch
            output = draft.output(tensor, position, checked=checked, stored=stored)
            draft.mirrors.of(tensor).is_computed = not only_moves_data
            op.outputs.append(output)
        draft.add(op)

    def _skip(self, returned: list[torch.Tensor]) -> int:
        mirrors = [self._draft.mirrors.of(each) for each in self._arguments if is_plain(each)]
        spoilt = sorted({each.spoilt for each in mirrors if each.spoilt is not None})
        follows = sorted({each.by for each in mirrors if each.by is not None})
        entry = self._draft.add(Skip(self._name, self._site(), self._cause, spoilt, follows))
        for tensor in filter(is_plain, [*returned, *self._written, *self._received()]):
            self._draft.mirrors.of(tensor).blame(self._cause, entry)
        return entry

    def _received(self) -> list[torch.Tensor]:
        """The schemas of c10d do not say what it writes."""
        if self._namespace != "c10d":
            return []
        pairs = zip(argument_names(self.call.func), self.call.args, strict=False)
        return tensors_of([value for name, value in pairs if not name.startswith("input")])

    def _follow_delivery(self) -> None:
        """gloo may receive into a buffer of its own, and copy from there when it is waited for."""
        if self._name == "aten.copy_.default" and len(self._arguments) == 2:
            target, source = map(self._draft.mirrors.of, self._arguments)
            is_unknown = source.cause == Cause.STATE and not source.loaded
            if target.cause == Cause.COLLECTIVE and is_unknown:
                source.blame(target.cause, target.by)

    def _is_worth_taping(self, made: list[torch.Tensor], returns_tensors: bool) -> bool:
        """A view needs no op, since each tensor on the tape has its own shape and strides."""
        if self._computes:
            return bool(made or self._written or (self._op and not returns_tensors))
        if getattr(self.call.func, "is_view", False):
            return bool(made) and all(map(is_plain, [*made, *self._arguments]))  # it copied
        for tensor in filter(is_plain, made):  # uninitialised memory
            self._draft.mirrors.of(tensor).blame(Cause.UNSEEN)
        return False

    def _looks_up_in_table(self) -> bool:
        """As `dataset[indices]`. The dataset should not travel with a bug report."""
        if self._family not in allowed_ops.LOOKUPS or self._written:
            return False
        table = self._arguments[0]
        if table.requires_grad or not is_plain(table) or table.nbytes < _LARGE_TABLE:
            return False
        mirror = self._draft.mirrors.of(table)
        return mirror.cause == Cause.STATE and not mirror.loaded

    def _only_moves_data(self) -> bool:
        """As when DDP copies a gradient out of its bucket."""
        sources = map(self._draft.mirrors.of, self._read_tensors())
        return self._family in _MOVING and not any(mirror.is_computed for mirror in sources)

    def _was_overtaken(self) -> bool:
        mirrors, written = self._draft.mirrors, set(map(storage_key, self._written))
        return any(
            mirrors.of(tensor).cause == Cause.COLLECTIVE
            and storage_key(tensor) not in written
            and not mirrors.matches(tensor)
            for tensor in self._read_tensors()
        )

    def _written_tensors(self) -> list[torch.Tensor]:
        positions = allowed_ops.UNDECLARED_WRITES.get(self._family, ())
        undeclared = [value for at, value in enumerate(self.call.args) if at in positions]
        return tensors_of([*self.call.arguments(written=True).values(), *undeclared])

    def _read_tensors(self) -> list[torch.Tensor]:
        """Not those that it only writes: they may hold whatever was in that memory before."""
        call, written = self.call, self.call.arguments(written=True)
        overwrites = self._family in allowed_ops.OVERWRITING and 0 in written
        args = call.args[1:] if overwrites or self._family in allowed_ops.SHAPE_ONLY else call.args
        kwargs = [value for name, value in call.kwargs.items() if name not in written]
        return tensors_of([args, kwargs])

    def _device(self) -> torch.device:
        devices = [self.call.kwargs.get("device"), *(each.device for each in self._arguments)]
        return next((d for d in devices if d is not None and d.type != "cpu"), torch.device("cpu"))

    def _read_generator(self) -> torch.Tensor:
        for value in [*self.call.args, *self.call.kwargs.values()]:
            if isinstance(value, torch.Generator):
                return value.get_state()
        if (device := self._device()).type == "cpu":
            return torch.get_rng_state()
        state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
        return state

    def _site(self) -> int:
        return self._draft.sites.number((self.call.module, self.call.node, self.call.stack))
