"""Runs a tape, entry by entry."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ranktrace._replay.capsule.arguments import decode, returned_tensors
from ranktrace._replay.capsule.index import Index, Load, Mark, Op, Output, Skip
from ranktrace._replay.capsule.result import Call
from ranktrace._replay.capsule.run.devices import (
    CPU,
    Devices,
    dropped_out,
    run_abroad,
    set_generator,
)
from ranktrace._replay.capsule.run.find_fault import Isolation
from ranktrace._replay.capsule.run.float64_shadow import Shadow
from ranktrace._replay.capsule.run.kernel_guards import check_arguments
from ranktrace._replay.capsule.run.memory import Lifetimes, Memory
from ranktrace._replay.capsule.run.verify import Comparison
from ranktrace._replay.capsule.settings import apply_settings, shortens_float32
from ranktrace._replay.capsule.torch_private import aten_operator
from ranktrace._replay.capsule.typed import Malformed
from ranktrace._tracer.format.capsule_file import CapsuleFile
from ranktrace._tracer.format.errors import TraceError


class Departed(Exception):
    """An op did not do what it did on the tape, so that the rest has nothing to go on."""


class Execution:
    def __init__(self, file: CapsuleFile, index: Index, devices: Devices, precision: bool) -> None:
        self.comparison = Comparison(file.fingerprints())
        self.ops = 0
        self.stand_ins: Counter[str] = Counter()
        self.raised: dict[int, str] = {}  # messages, by entry
        self.stopped = ""
        self._index, self._devices = index, devices
        self._memory = Memory(file, index, devices.place)
        self.shadow = Shadow(index, self._memory) if precision else None
        self.isolation = Isolation(index, self._memory)
        self._settings: dict[str, Any] = {}
        self._has_differentiated = False

    def run(self, lifetimes: Lifetimes, announce: Callable[[int], None]) -> None:
        for number, entry in enumerate(self._index.entries):
            announce(number)
            if isinstance(entry, Load):
                self._load(entry)
            elif isinstance(entry, Mark):
                self._mark(entry)
            elif isinstance(entry, Skip):
                self.isolation.skip(number, entry)
            elif not self._try(number, entry):
                return
            for storage in lifetimes.ending_at.get(number, ()):
                self._memory.release(storage)
                if self.shadow:
                    self.shadow.release(storage)

    def _load(self, load: Load) -> None:
        self._memory.load(load.view, load.blob)
        self.isolation.load(load)
        if self.shadow:
            self.shadow.reset(load.view)

    def _mark(self, mark: Mark) -> None:
        self.comparison.add_mark(
            mark, None if mark.view is None else self._memory.tensor(mark.view)
        )
        self.isolation.mark(mark)
        if self.shadow and mark.view is not None and mark.fingerprint is not None:
            self.shadow.mark(mark.role, mark.view)

    def _try(self, number: int, op: Op) -> bool:
        """Return whether the tape can go on."""
        call = Call(op.name, self._index.sites[op.site])
        try:
            self._run(number, op, call)
        except Departed as departure:
            if self.comparison.first is None and not op.raised:  # so its inputs were right
                raise TraceError(
                    f"entry {number} of the capsule cannot be run on {self._devices.target} with "
                    f"torch {torch.__version__}: {op.name} {departure}"
                ) from None
            self.comparison.add_departure(call)
            self.stopped = f"{op.name} {departure}"
        return not self.stopped

    def _run(self, number: int, op: Op, call: Call) -> None:
        if (settings := self._index.settings[op.settings]) is not self._settings:
            apply_settings(settings)
            self._settings = settings
        home = self._devices.home(op)
        is_abroad = self._devices.place(home).type != home
        if is_short := shortens_float32(op.name, home, settings):
            self.comparison.allow_for_halves()
        args, kwargs = self._arguments(op)
        if is_abroad and any(output.stand_in for output in op.outputs):
            return self._stand_in(number, op, args)
        if (operator := aten_operator(op.name)) is None:
            raise Departed("does not exist")
        check_arguments(op.name, args)
        watched = self.isolation.before(number, op, operator, args, kwargs)
        shadowing = self.shadow.before(op, operator) if self.shadow else None
        if op.generator:
            self._seed(op, self._devices.place(home) if home != "cpu" else CPU)
        self.ops += 1
        try:
            run = functools.partial(run_abroad, operator, op, home)
            result = run(args, kwargs) if is_abroad else operator(*args, **kwargs)
            if op.raised and self._devices.target != CPU:  # a device's assertion shows only now
                torch.accelerator.synchronize(self._devices.target)
        except Exception as error:
            self.raised[number] = str(error).partition("\n")[0][:500]
            if op.raised:
                return self.isolation.raised(watched)
            raise Departed(f"raised {type(error).__name__}: {self.raised[number]}") from None
        if op.raised:
            raise Departed("did not raise, as it did when it was taped")
        self._store(op, call, returned_tensors(result))
        self.isolation.after(op, watched)
        if self.shadow:
            self.shadow.after(op, call, shadowing, is_short=is_short)
        return None

    def _arguments(self, op: Op) -> tuple[list[Any], dict[str, Any]]:
        # An op may ask whether two of its arguments are one tensor.
        tensor_of = functools.cache(self._memory.tensor)
        args = decode(op.args, tensor_of, self._devices.place)
        kwargs = {k: decode(v, tensor_of, self._devices.place) for k, v in op.kwargs.items()}
        return args, kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {})

    def _seed(self, op: Op, device: torch.device) -> None:
        assert op.generator is not None
        try:
            set_generator(device, self._memory.read(op.generator, op.generator.size))
        except RuntimeError:
            raise Malformed("it has a generator state that torch refuses") from None

    def _store(self, op: Op, call: Call, returned: list[torch.Tensor | None]) -> None:
        self._has_differentiated |= bool(call.site.node)
        is_update = self._has_differentiated and not self._settings.get("grad")
        phase = "backward" if call.site.node else "update" if is_update else "forward"
        for output in op.outputs:
            if output.position is not None:
                self._take(output, dict(enumerate(returned)).get(output.position))
            if output.fingerprint is not None:
                tensor = self._memory.tensor(output.view)
                self.comparison.add_output(call, phase, output.fingerprint, tensor)

    def _take(self, output: Output, tensor: torch.Tensor | None) -> None:
        """Into the tape's own storage, whatever strides this device's kernel chose."""
        view = self._index.views[output.view]
        if tensor is not None and tensor.layout is torch.strided and tensor.shape == view.shape:
            self._memory.write(output.view, tensor)
        elif output.fingerprint is None:
            if tensor is not None:
                self._memory.keep_scratch(output.view, tensor)
        elif view.size:
            found = "nothing" if tensor is None else f"the shape {list(tensor.shape)}"
            raise Departed(f"returned {found}, where the tape has {list(view.shape)}")

    def _stand_in(self, number: int, op: Op, args: list[Any]) -> None:
        watched = self.isolation.before(number, op, None, args, {})
        self.stand_ins[op.name] += 1
        for output in op.outputs:
            if output.stand_in:
                self._memory.load(output.view, output.stand_in)
        if op.name == "aten.native_dropout.default":
            values, mask = (output.view for output in op.outputs)
            self._memory.write(values, dropped_out(args[0], args[1], self._memory.tensor(mask)))
        self.isolation.after(op, watched)
        if self.shadow:
            self.shadow.after(op, Call(op.name, self._index.sites[op.site]), None, is_short=False)
