"""Follows one step through its forward passes, backward passes and updates.

Only forward passes are taped. Elsewhere, all that matters is which stored values get overwritten.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.subjects.backward.calls import ModuleCall
from ranktrace._replay.subjects.backward.folding import fold
from ranktrace._replay.subjects.backward.real_backward import Checkpoint, CheckpointedOp
from ranktrace._replay.subjects.backward.record import collectives
from ranktrace._replay.subjects.backward.record.backward_watcher import BackwardWatcher
from ranktrace._replay.subjects.backward.record.functions import FunctionTaper
from ranktrace._replay.subjects.backward.record.rerunnable import outputs_of, tensors_among
from ranktrace._replay.subjects.backward.record.storages import is_dense
from ranktrace._replay.subjects.backward.record.taper import ALLOCATING_OPS, FinishOp, Taper
from ranktrace._replay.subjects.backward.tape import TapeOp, Weight
from ranktrace._replay.subjects.backward.torch_private import (
    OperatorSchema,
    checkpoint_frame,
    is_inside_checkpoint,
    transforms_off,
    wraps_other_values,
)
from ranktrace._tracer.format.vocabulary import Kind, Phase
from ranktrace._tracer.runtime.levels.op_calls import BOOKKEEPING_NAMESPACES
from ranktrace._tracer.runtime.process.secrecy import secrets
from ranktrace._tracer.runtime.process.stacks import current_stack, stack_from
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.tensors import MetadataUnobserved

# Weights up to this size in all are copied before their update, so that a later loss of the same
# step can be followed back through them.
_MAX_PRESERVED_BYTES = 1 << 24
# Older ops are kept only if they lead to a living tensor. A step may generate text for minutes.
_MAX_STEP_OPS = 50_000
_MAX_ERROR_LENGTH = 200
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class StepTape:
    """All that is known of the step so far."""

    def __init__(self, recorder: Recorder) -> None:
        self.taper = Taper(recorder.catalog)
        self.watcher = BackwardWatcher(self.guard)
        self.functions = FunctionTaper(self.taper, self.watcher)
        self.ops: deque[TapeOp] = deque(maxlen=_MAX_STEP_OPS)
        self.module_calls: list[ModuleCall] = []
        self.checkpointed: list[CheckpointedOp] = []  # in the forward passes
        self.failure = ""  # why taping has stopped
        self.is_in_backward = False
        # From a backward pass to the next forward pass or batch, the program clips and updates.
        self.is_updating = False
        self._recorder = recorder
        self._awaiting_update: set[Weight] = set()
        self._lengths_after_pass = [0, 0, 0]  # of the lists of calls and of checkpointed ops
        self._op_count_after_pass = 0

    def guard(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run the tape's own code unseen. If that fails, taping stops and training goes on."""
        was_busy = self._recorder.thread.busy
        self._recorder.thread.busy = True
        try:
            with MetadataUnobserved(), transforms_off():
                return None if self.failure else work(*args)
        except Exception as error:
            first_line = secrets().hide(str(error)).partition("\n")[0][:_MAX_ERROR_LENGTH]
            self.failure = f"taping failed with {type(error).__name__}: {first_line}"
            return None
        finally:
            self._recorder.thread.busy = was_busy

    @property
    def is_taping(self) -> bool:
        """Whether ops now go on the tape."""
        return not (self.is_in_backward or self.is_updating or torch.is_inference_mode_enabled())

    def end_pass(self, trained: list[Weight] | None) -> None:
        """Note the end of a backward pass, with the weights that it has trained if it was examined.

        Of any other pass the calls are dropped, so that micro-batches do not pile up.
        """
        self.is_updating = True
        self._awaiting_update.update(trained or ())
        for call in self.functions.calls:
            call.received = call.returned = None
        lists: tuple[list[Any], ...] = (self.module_calls, self.functions.calls, self.checkpointed)
        if trained is None:
            for each, length in zip(lists, self._lengths_after_pass, strict=True):
                del each[length:]
            while self.ops and self.ops[-1].number >= self._op_count_after_pass:
                self.ops.pop()
        self._lengths_after_pass = list(map(len, lists))
        self._op_count_after_pass = self.taper.op_count

    def begin_op(
        self, operator: Any, schema: OperatorSchema, given: dict[str, Any]
    ) -> FinishOp | None:
        """Note an op on plain tensors that is about to run."""
        if schema.namespace in BOOKKEEPING_NAMESPACES:
            return None
        if collectives.only_waits(schema):
            return None
        if schema.is_view or schema.name in _UNDECLARED_VIEWS:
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
            return self._begin_untaped(schema, tensors, written)
        if is_collective:
            op, finish = collectives.begin_collective(self.taper, schema, given)
        elif self._is_copy_by_gloo(schema, tensors):
            return None
        else:
            self.functions.before_op(schema, given, written)
            op, finish = self.taper.begin_op(operator, schema, given)

        collectives_before = self._collectives_issued()

        def finish_op(result: Any) -> None:
            if not is_collective and self._collectives_issued() != collectives_before:
                op.namespace, op.call = "collective", None  # a custom op has issued one
            finish(result)
            outputs = tensors_among(outputs_of(written, result))
            self.ops.append(op)
            self.functions.after_op(op, outputs)
            if run := self._run_in_checkpoint(self.functions.checkpoint, schema, outputs):
                run.taped = op
                self.checkpointed.append(run)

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
            read = self.taper.reader.describe(tensor) if flow.is_recording else None
            if read is not None and read.flows:
                flowing.add(read.value)
        flow.enter(flowing).is_wrapper_op = any(map(wraps_other_values, tensors))

        def finish(result: Any) -> None:
            flow.leave()
            if schema.is_view:
                self._finish_view(schema, given, result)

        return finish

    def _finish_view(self, schema: OperatorSchema, given: dict[str, Any], result: Any) -> None:
        source = given.get("self")
        if not isinstance(source, torch.Tensor) or not self.is_taping:
            return
        views = tensors_among([result])
        self.taper.flow.note_views(schema.name, source, views)
        region = self.taper.storages.find(source) if is_dense(source) else None
        if region is not None and schema.name != "detach":
            stack = current_stack()
            for view in views:
                region.note_view(source, view, schema.name, stack)

    def _begin_untaped(
        self, schema: OperatorSchema, tensors: list[torch.Tensor], written: list[torch.Tensor]
    ) -> FinishOp | None:
        is_autograds = self.is_in_backward and not self.watcher.is_inside_function
        for tensor in filter(is_dense, written):
            self.taper.storages.end_values(tensor, None if is_autograds else current_stack())
        real = self.watcher.current
        if real is None:
            return None
        if collectives.is_collective(schema):
            self.watcher.note_collective()
            return None
        collectives_before = self._collectives_issued()
        is_recomputed = torch.is_grad_enabled()  # a checkpoint turns it on for its second run
        storages = self.taper.storages
        older = [each for each in written if is_dense(each) and not storages.is_from_step(each)]
        finish_watching = self.watcher.begin_op(schema.name, tensors, older)

        def finish(result: Any) -> None:
            outputs = tensors_among(outputs_of(written, result))
            if self._collectives_issued() != collectives_before:
                self.watcher.note_collective()
            if finish_watching is not None and outputs:
                finish_watching(outputs)
            checkpoint = self.watcher.checkpoint if is_recomputed else None
            if run := self._run_in_checkpoint(checkpoint, schema, outputs):
                real.second_runs.append(run)

        return finish

    def _run_in_checkpoint(
        self, reentrant: Checkpoint | None, schema: OperatorSchema, outputs: list[torch.Tensor]
    ) -> CheckpointedOp | None:
        """Describe an op that has computed floats, if it ran inside a checkpoint."""
        if reentrant is None and not is_inside_checkpoint():
            return None
        if not outputs or not outputs[0].is_floating_point() or not is_dense(outputs[0]):
            return None
        if schema.name.startswith(ALLOCATING_OPS) or collectives.is_collective(schema):
            return None
        return CheckpointedOp(
            name=schema.name,
            module=self.taper.modules.path,
            stack=current_stack(),
            checkpoint=reentrant or Checkpoint(stack_from(checkpoint_frame()), is_torchs=True),
            is_random=schema.is_random,
            shape=tuple(outputs[0].shape),
            folded=fold(outputs[0]),
        )

    def _collectives_issued(self) -> int:
        """The mode does not see inside a custom op, but the recorder does."""
        return self._recorder.counts[Kind.COLLECTIVE, Phase.BEGIN]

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
