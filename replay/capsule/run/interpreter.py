"""Runs a tape entry by entry, and gathers the result."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.capsule.arguments import decode_arguments, returned_tensors
from ranktrace._replay.capsule.index import (
    Blob,
    CapsuleIndex,
    LoadEntry,
    MalformedCapsule,
    MarkEntry,
    OpEntry,
    OpOutput,
    SkipEntry,
)
from ranktrace._replay.capsule.run import limits
from ranktrace._replay.capsule.run.details import CapsuleDetails, SkippedOps, StepException
from ranktrace._replay.capsule.run.devices import (
    CPU,
    DeviceMap,
    apply_dropout_mask,
    run_on_other_device,
    set_default_generator,
)
from ranktrace._replay.capsule.run.find_fault import TapeFaultFinder
from ranktrace._replay.capsule.run.float64_shadow import Float64Shadow
from ranktrace._replay.capsule.run.kernel_guards import check_kernel_arguments
from ranktrace._replay.capsule.run.memory import StorageLifetimes, TapeMemory
from ranktrace._replay.capsule.run.verify import TapeVerifier
from ranktrace._replay.capsule.settings import apply_op_settings, describe_machine, shortens_float32
from ranktrace._replay.capsule.torch_private import aten_operator
from ranktrace._replay.result import ReplayMethod, ReplayResult
from ranktrace._replay.watchers.records import ObservedOp
from ranktrace._tracer.format.capsule_file import CapsuleFile
from ranktrace._tracer.format.errors import TraceError

# With `--precision`, each float32 storage has a float64 copy beside it.
_MEMORY_FACTOR_WITH_SHADOW = 3
_MAX_MESSAGE_LENGTH = 500


class _OpDeviated(Exception):
    """An op did not do what it did on the tape, so the entries after it have nothing to go on."""


def run_tape(
    file: CapsuleFile,
    index: CapsuleIndex,
    device: str | None,
    precision: bool,
    before_entry: Callable[[int], None],
) -> ReplayResult[CapsuleDetails]:
    """Run a validated tape within a memory limit. `before_entry` is told each entry's number."""
    devices = DeviceMap(index, device)
    lifetimes = StorageLifetimes(index)
    started = time.monotonic()
    if precision and devices.target.type == "mps":
        raise TraceError("--precision needs float64, which mps lacks; add --device cpu")
    torch.zeros(1, device=devices.target)  # starts the device, before memory is limited
    peak = lifetimes.peak_bytes * (_MEMORY_FACTOR_WITH_SHADOW if precision else 1)
    limits.limit_memory_for_running(peak, on_cpu=devices.target.type == "cpu")

    interpreter = _TapeInterpreter(file, index, devices, precision)
    interpreter.run(lifetimes, before_entry)
    verifier = interpreter.verifier
    if not (verifier.compared or interpreter.error_messages or interpreter.stopped):
        raise TraceError(f"{file.path} holds no result that could be compared")
    match, distance = verifier.verdict()
    return ReplayResult(
        step=index.step,
        ranks=[index.rank],
        match=match,
        method=ReplayMethod.CAPSULE,
        distance=distance,
        seconds=time.monotonic() - started,
        fault=interpreter.fault_finder.fault(),
        details=interpreter.details(),
    )


class _TapeInterpreter:
    def __init__(
        self, file: CapsuleFile, index: CapsuleIndex, devices: DeviceMap, precision: bool
    ) -> None:
        self._index = index
        self._devices = devices
        self._memory = TapeMemory(file, index, devices.device_for)
        self._shadow = Float64Shadow(index, self._memory) if precision else None
        self.verifier = TapeVerifier(file.fingerprints())
        self.fault_finder = TapeFaultFinder(index, self._memory)
        self.error_messages: dict[int, str] = {}  # of the ops that raised, by entry
        self.stopped = ""  # why the tape was not run to its end
        self._ops_run = 0
        self._stand_ins: Counter[str] = Counter()
        self._settings: dict[str, Any] = {}
        self._has_run_backward = False

    def run(self, lifetimes: StorageLifetimes, before_entry: Callable[[int], None]) -> None:
        for number, entry in enumerate(self._index.entries):
            before_entry(number)
            match entry:
                case LoadEntry():
                    self._load(entry)
                case MarkEntry():
                    self._mark(entry)
                case SkipEntry():
                    self.fault_finder.note_skip(number, entry)
                case OpEntry():
                    self._run_op_or_stop(number, entry)
            if self.stopped:
                return
            for storage in lifetimes.freed_after.get(number, ()):
                self._memory.free(storage)
                if self._shadow:
                    self._shadow.free(storage)

    def details(self) -> CapsuleDetails:
        index = self._index
        skips = Counter((e.name, e.cause) for e in index.entries if isinstance(e, SkipEntry))
        loaded_bytes: Counter[str] = Counter()
        for entry in index.entries:
            if isinstance(entry, LoadEntry):
                loaded_bytes[str(entry.cause)] += entry.blob.size
        return CapsuleDetails(
            run=index.run,
            tolerance=self.verifier.tolerance,
            device=str(self._devices.target),
            taped_on=index.machine,
            run_on=describe_machine(self._devices.target),
            ops=self._ops_run,
            compared=self.verifier.compared,
            differing=self.verifier.differing,
            results=self.verifier.step_results(),
            skipped=[SkippedOps(name, cause, n) for (name, cause), n in skips.most_common()],
            stand_ins=dict(self._stand_ins),
            data=dict(loaded_bytes),
            compiled_calls=index.compiled_calls,
            sources=index.sources,
            first=self.verifier.first,
            stopped=self.stopped,
            exception=self._step_exception(),
            precision=self._shadow.report() if self._shadow else None,
        )

    def _step_exception(self) -> StepException | None:
        taped = self._index.exception
        if taped is None:
            return None
        if taped.by is None:
            return StepException(taped.type, taped.message, self._observed("", taped.site))
        entry = self._index.entries[taped.by]
        assert isinstance(entry, OpEntry | SkipEntry)
        op = self._observed(entry.name, entry.site)
        return StepException(taped.type, taped.message, op, self.error_messages.get(taped.by))

    def _observed(self, name: str, site_number: int) -> ObservedOp:
        site = self._index.sites[site_number]
        return ObservedOp(op=name, module=site.module, node=site.node, stack=site.stack)

    def _load(self, load: LoadEntry) -> None:
        self._memory.load(load.view, load.blob)
        self.fault_finder.note_load(load)
        if self._shadow:
            self._shadow.reset(load.view)

    def _mark(self, mark: MarkEntry) -> None:
        tensor = None if mark.view is None else self._memory.tensor(mark.view)
        self.verifier.add_mark(mark, tensor)
        self.fault_finder.note_mark(mark)
        if self._shadow and mark.view is not None and mark.fingerprint is not None:
            self._shadow.note_result(mark.role, mark.view)

    def _run_op_or_stop(self, number: int, op: OpEntry) -> None:
        observed = self._observed(op.name, op.site)
        try:
            self._run_op(number, op, observed)
        except _OpDeviated as deviation:
            had_exact_inputs = self.verifier.first is None
            if had_exact_inputs and not op.raised:
                raise TraceError(
                    f"entry {number} of the capsule cannot be run on {self._devices.target} with "
                    f"torch {torch.__version__}: {op.name} {deviation}"
                ) from None
            self.verifier.add_deviation(observed)
            self.stopped = f"{op.name} {deviation}"

    def _run_op(self, number: int, op: OpEntry, observed: ObservedOp) -> None:
        settings = self._index.settings[op.settings]
        if settings is not self._settings:
            apply_op_settings(settings)
            self._settings = settings
        taped_type = self._devices.taped_type_of(op)
        has_moved = self._devices.device_for(taped_type).type != taped_type
        is_shortened = shortens_float32(op.name, taped_type, settings)
        if is_shortened:
            self.verifier.allow_for_16_bits()
        args, kwargs = self._arguments(op)
        if has_moved and any(output.stand_in for output in op.outputs):
            self._load_stand_ins(number, op, observed, args)
            return
        operator = aten_operator(op.name)
        if operator is None:
            raise _OpDeviated("does not exist")
        check_kernel_arguments(op.name, args)

        call = self.fault_finder.before_op(number, op, operator, args, kwargs)
        shadow_run = self._shadow.before_op(op, operator) if self._shadow else None
        if op.generator:
            self._set_generator(op.generator, taped_type)
        self._ops_run += 1
        try:
            if has_moved:
                result = run_on_other_device(operator, op, taped_type, args, kwargs)
            else:
                result = operator(*args, **kwargs)
            if op.raised and self._devices.target != CPU:  # a device's assertion shows only now
                torch.accelerator.synchronize(self._devices.target)
        except Exception as error:
            message = str(error).partition("\n")[0][:_MAX_MESSAGE_LENGTH]
            self.error_messages[number] = message
            if not op.raised:
                raise _OpDeviated(f"raised {type(error).__name__}: {message}") from None
            self.fault_finder.note_raised(call)
            return
        if op.raised:
            raise _OpDeviated("did not raise, as it did when it was taped")

        self._store_and_verify(op, observed, returned_tensors(result))
        self.fault_finder.after_op(op, call)
        if self._shadow:
            self._shadow.after_op(op, observed, shadow_run, is_shortened=is_shortened)

    def _arguments(self, op: OpEntry) -> tuple[list[Any], dict[str, Any]]:
        # Cached, since an op may ask whether two of its arguments are the same object.
        tensor_of = functools.cache(self._memory.tensor)
        args, kwargs = decode_arguments(op, tensor_of, self._devices.device_for)
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return args, kwargs

    def _set_generator(self, state: Blob, taped_type: str) -> None:
        device = CPU if taped_type == "cpu" else self._devices.device_for(taped_type)
        try:
            set_default_generator(device, self._memory.read_blob(state, state.size))
        except RuntimeError:
            raise MalformedCapsule("it has a generator state that torch refuses") from None

    def _store_and_verify(
        self, op: OpEntry, observed: ObservedOp, returned: dict[int, torch.Tensor]
    ) -> None:
        if observed.node:
            self._has_run_backward = True
            phase = "backward"
        elif self._has_run_backward and not self._settings.get("grad"):
            phase = "update"
        else:
            phase = "forward"
        for output in op.outputs:
            if output.position is not None:
                self._store(output, returned.get(output.position))
            if output.fingerprint is not None:
                tensor = self._memory.tensor(output.view)
                self.verifier.add_output(observed, phase, output.fingerprint, tensor)

    def _store(self, output: OpOutput, tensor: torch.Tensor | None) -> None:
        """Copy a result into the tape's storage, whatever strides this device's kernel chose."""
        view = self._index.views[output.view]
        if tensor is not None and tensor.layout is torch.strided and tensor.shape == view.shape:
            self._memory.write(output.view, tensor)
        elif output.fingerprint is None:
            if tensor is not None:
                self._memory.keep_scratch(output.view, tensor)
        elif view.size:
            found = "nothing" if tensor is None else f"the shape {list(tensor.shape)}"
            raise _OpDeviated(f"returned {found}, where the tape has {list(view.shape)}")

    def _load_stand_ins(
        self, number: int, op: OpEntry, observed: ObservedOp, args: list[Any]
    ) -> None:
        """Take an op's results from the capsule, since only the taped device could compute them."""
        call = self.fault_finder.before_op(number, op, None, args, {})
        self._stand_ins[op.name] += 1
        for output in op.outputs:
            if output.stand_in:
                self._memory.load(output.view, output.stand_in)
        if op.name == "aten.native_dropout.default":  # only its mask is stored
            values, mask = op.outputs
            dropped = apply_dropout_mask(args[0], args[1], self._memory.tensor(mask.view))
            self._memory.write(values.view, dropped)
        self.fault_finder.after_op(op, call)
        if self._shadow:
            self._shadow.after_op(op, observed, None, is_shortened=False)
