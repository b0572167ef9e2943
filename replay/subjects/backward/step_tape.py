"""Follows one step through its forward passes, backward passes and updates.

Only forward passes are taped. Elsewhere, all that matters is which stored values get overwritten.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.subjects.backward import collectives
from ranktrace._replay.subjects.backward.calls import ModuleCall
from ranktrace._replay.subjects.backward.functions import FunctionTaper
from ranktrace._replay.subjects.backward.real_backward import BackwardWatcher
from ranktrace._replay.subjects.backward.rerunnable import outputs_of, tensors_among
from ranktrace._replay.subjects.backward.storages import is_dense
from ranktrace._replay.subjects.backward.tape import Weight
from ranktrace._replay.subjects.backward.taper import FinishOp, Taper
from ranktrace._replay.subjects.backward.torch_private import OperatorSchema
from ranktrace._tracer.runtime.levels.op_calls import BOOKKEEPING_NAMESPACES
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# Weights up to this size in all are copied before their update, so that a later loss of the same
# step can be followed back through them.
_MAX_PRESERVED_BYTES = 1 << 24
_MAX_ERROR_LENGTH = 200


class StepTape:
    """All that is known of the step so far."""

    def __init__(self, recorder: Recorder) -> None:
        self.taper = Taper(recorder.catalog)
        self.watcher = BackwardWatcher(self.guard)
        self.functions = FunctionTaper(self.taper, self.watcher)
        self.module_calls: list[ModuleCall] = []
        self.failure = ""  # why taping has stopped
        self.is_in_backward = False
        # From a backward pass to the next forward pass or batch, the program clips and updates.
        self.is_updating = False
        self._thread = recorder.thread
        self._awaiting_update: set[Weight] = set()

    def guard(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run the tape's own code unseen. If that fails, taping stops and training goes on."""
        was_busy = self._thread.busy
        self._thread.busy = True
        try:
            with MetadataUnobserved():
                return None if self.failure else work(*args)
        except Exception as error:
            first_line = secrets().hide(str(error)).partition("\n")[0][:_MAX_ERROR_LENGTH]
            self.failure = f"taping failed with {type(error).__name__}: {first_line}"
            return None
        finally:
            self._thread.busy = was_busy

    @property
    def is_taping(self) -> bool:
        """Whether ops now go on the tape."""
        return not (self.is_in_backward or self.is_updating or torch.is_inference_mode_enabled())

    def expect_update(self, weights: list[Weight]) -> None:
        """Note that a backward pass has given these weights gradients."""
        self.is_updating = True
        self._awaiting_update.update(weights)

    def begin_op(
        self, operator: Any, schema: OperatorSchema, given: dict[str, Any]
    ) -> FinishOp | None:
        """Note an op on plain tensors that is about to run."""
        if schema.namespace in BOOKKEEPING_NAMESPACES:
            return None
        if schema.is_view or collectives.only_waits(schema):
            return functools.partial(self._finish_view, schema, given)
        tensors = tensors_among(given.values())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self.is_updating &= self.is_in_backward
        is_collective = collectives.is_collective(schema)
        if is_collective:
            written = collectives.received_tensors(schema, given)
        else:
            written = tensors_among(given.get(name) for name in schema.written)
        if self._awaiting_update and not self.is_in_backward:
            self._forget_if_updated(written)
        if not self.is_taping:
            return self._begin_untaped(schema, written)
        if is_collective:
            op, finish = collectives.begin_collective(self.taper, schema, given)
        elif self._is_copy_by_gloo(schema, tensors):
            return None
        else:
            self.functions.before_op(schema, tensors, written)
            op, finish = self.taper.begin_op(operator, schema, given)

        def finish_op(result: Any) -> None:
            finish(result)
            self.functions.after_op(op, tensors_among(outputs_of(written, result)))

        return finish_op

    def begin_wrapper_op(self, schema: OperatorSchema, given: dict[str, Any]) -> FinishOp | None:
        """Note an op on wrappers such as DTensors, whose ops on local tensors will follow."""
        tensors = tensors_among(given.values())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            self.is_updating &= self.is_in_backward
        if not self.is_taping:
            return None
        flow, flowing = self.taper.flow, set()
        for tensor in tensors:
            read = self.taper.describe(tensor) if flow.is_recording else None
            if read is not None and read.flows:
                flowing.add(read.value)
        flow.enter(flowing)

        def finish(result: Any) -> None:
            flow.leave()
            if schema.is_view:
                self._finish_view(schema, given, result)

        return finish

    def _finish_view(self, schema: OperatorSchema, given: dict[str, Any], result: Any) -> None:
        source = given.get("self")
        if isinstance(source, torch.Tensor) and not self.is_in_backward:
            self.taper.flow.note_views(schema.name, source, tensors_among([result]))

    def _begin_untaped(
        self, schema: OperatorSchema, written: list[torch.Tensor]
    ) -> FinishOp | None:
        for tensor in filter(is_dense, written):
            self.taper.storages.end_values(tensor, None if self.is_in_backward else current_stack())
        if not self.is_in_backward:
            return None
        if collectives.is_collective(schema):
            self.watcher.note_collective()
            return None

        def finish(result: Any) -> None:
            self.watcher.note_op(schema.name, tensors_among(outputs_of(written, result)), written)

        return finish

    def _forget_if_updated(self, written: list[torch.Tensor]) -> None:
        """At the first write of an update, forget large weights in place of copying them."""
        storages = self.taper.storages
        regions = [storages.find(tensor) for tensor in written if is_dense(tensor)]
        if not any(each and each.value.weight in self._awaiting_update for each in regions):
            return
        values = [read.value for weight in self._awaiting_update for read in weight.versions]
        self._awaiting_update.clear()
        if sum(value.length * value.dtype.itemsize for value in values) > _MAX_PRESERVED_BYTES:
            storages.forget_dependents(values)

    def _is_copy_by_gloo(self, schema: OperatorSchema, tensors: list[torch.Tensor]) -> bool:
        """gloo may receive into a buffer of its own, and copy from there when it is waited for."""
        if schema.name != "copy" or len(tensors) != 2 or not all(map(is_dense, tensors)):
            return False
        target, source = map(self.taper.storages.find, tensors)
        return target is not None and target.arriving is not None and source is None
