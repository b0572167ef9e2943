"""Decides what one call of an op becomes in a capsule.

Most become an `OpEntry`, which is run again. One that cannot or must not be run becomes a
`SkipEntry`, and its results are stored as data. Views and allocations leave no entry.
"""

from typing import Any

import torch

from ranktrace._replay.capsule import allowed_ops
from ranktrace._replay.capsule.arguments import (
    NotEncodable,
    encode_argument,
    nested_tensors,
    returned_tensors,
    tensor_slots,
)
from ranktrace._replay.capsule.index import DataCause, OpEntry, SkipEntry
from ranktrace._replay.capsule.record.builder import CapsuleBuilder
from ranktrace._replay.capsule.record.mirror import is_plain_tensor
from ranktrace._replay.capsule.torch_private import argument_names
from ranktrace._tracer.fingerprint.host import raw_view
from ranktrace._tracer.runtime.levels.op_calls import COLLECTIVE_NAMESPACES, OpCall, computes_values
from ranktrace._tracer.torch_private.tensors import storage_key

# Prefixes of operator namespaces. `fsdp` packs and unpacks the buffers of collectives.
_COLLECTIVE_PREFIXES = (*COLLECTIVE_NAMESPACES, "_dtensor", "fsdp", "symm_mem")
# With these, DDP and FSDP move reduced gradients out of their buffers.
_MOVING_FAMILIES = ("copy", "clone", "_to_copy", "div")
# Indexing that takes under this share of a tensor of this size is taken for a lookup in a dataset,
# which should not travel with a bug report.
_DATASET_MIN_BYTES = 1 << 20
_LOOKUP_MAX_SHARE = 1 / 8


class OpCapture:
    """One call on its way to the tape. Make it before the call, and `finish` or `fail` it after."""

    def __init__(self, builder: CapsuleBuilder, call: OpCall, settings: dict[str, Any]) -> None:
        self.call = call
        self._builder = builder
        self._mirrors = builder.mirrors
        self._settings = settings
        self._name = str(call.func)
        self._namespace: str = getattr(call.func, "namespace", "")
        self._tags = getattr(call.func, "tags", ())
        self._family = allowed_ops.family(self._name)
        self._computes = computes_values(call.func) and torch.Tag.inplace_view not in self._tags
        self._arguments = nested_tensors([call.args, list(call.kwargs.values())])
        self._written = self._written_tensors() if self._computes else []
        self._entry: OpEntry | None = None  # None if the op is to be skipped
        self._skip_cause = DataCause.NOT_ALLOWED
        self._generator_state: torch.Tensor | None = None
        # Whether a view copies, or a lookup takes few rows, shows only in the result.
        self._is_deferred = not self._computes or self._indexes_possible_dataset()
        if not self._is_deferred:
            self._capture_inputs()

    def finish(self, result: Any) -> None:
        """The op has returned. Add its entry, if it needs one."""
        new = self._new_tensors(result)
        if self._family and not self._needs_entry(list(new.values()), bool(tensor_slots(result))):
            return
        if self._is_deferred:
            is_lookup = self._computes
            if is_lookup and new[0].nbytes < _LOOKUP_MAX_SHARE * self._arguments[0].nbytes:
                self._skip_cause = DataCause.LOOKUP
            else:
                self._capture_inputs()

        if self._entry is None:
            self._add_skip(self._skip_cause, result)
        elif not all(map(is_plain_tensor, [*new.values(), *self._written])):
            self._add_skip(DataCause.NOT_ENCODABLE, result)
        elif self._raced_with_collective():
            self._add_skip(DataCause.RACE, result)
        else:
            self._add_op(self._entry, new)

    def fail(self) -> int:
        """The op has raised. Add its entry, and return the entry's number."""
        if self._is_deferred:
            self._capture_inputs()
        if self._entry is None:
            return self._add_skip(self._skip_cause, None)
        self._entry.raised = True
        self._entry.outputs = []
        return self._builder.add(self._entry)

    def _capture_inputs(self) -> None:
        """If the op can be run again, encode it and make sure that the tape has its inputs."""
        self._is_deferred = False
        if self._namespace.startswith(_COLLECTIVE_PREFIXES):
            self._skip_cause = DataCause.COLLECTIVE
            return
        if not allowed_ops.is_allowed(self._name):
            return
        try:
            self._entry = self._encode()
        except NotEncodable:
            self._skip_cause = DataCause.NOT_ENCODABLE
            return
        self._attribute_gloo_copy()
        for tensor in self._read_tensors():
            self._builder.ensure_values(tensor)
        if torch.Tag.nondeterministic_seeded in self._tags:
            self._generator_state = self._read_generator()

    def _encode(self) -> OpEntry:
        view_of = self._builder.view_number
        args = encode_argument(self.call.args, view_of)
        kwargs = {name: encode_argument(value, view_of) for name, value in self.call.kwargs.items()}
        settings = self._builder.settings_number(self._settings)
        return OpEntry(self._name, self._site_number(), settings, args, kwargs)

    def _add_op(self, entry: OpEntry, new: dict[int, torch.Tensor]) -> None:
        if self.call.kwargs and self._written:
            entry = self._encode()  # an `out` argument may have been resized
        state = self._generator_state
        if state is not None and not torch.equal(state, self._read_generator()):
            entry.generator = self._builder.add_blob(raw_view(state))
        # No other device could draw the same numbers, or has the kernel, so the results are stored.
        is_special = entry.generator is not None or self._family in allowed_ops.ACCELERATOR_ONLY
        needs_stand_ins = is_special and self._device().type != "cpu"
        is_computed = not self._only_moves_data()
        scratch_positions = allowed_ops.SCRATCH.get(self._family, ())
        outputs = [*new.items(), *((None, tensor) for tensor in self._written)]
        for position, tensor in outputs:
            follows_from_mask = self._family == "native_dropout" and position == 0
            output = self._builder.add_output(
                tensor,
                position,
                is_scratch=position in scratch_positions,
                store_values=needs_stand_ins and not follows_from_mask,
            )
            self._mirrors.of(tensor).is_computed = is_computed
            entry.outputs.append(output)
        self._builder.add(entry)

    def _add_skip(self, cause: DataCause, result: Any) -> int:
        inputs = [self._mirrors.of(each) for each in self._arguments if is_plain_tensor(each)]
        spoilt = {each.non_finite_view for each in inputs if each.non_finite_view is not None}
        follows = {each.skipped_writer for each in inputs if each.skipped_writer is not None}
        skip = SkipEntry(self._name, self._site_number(), cause, sorted(spoilt), sorted(follows))
        number = self._builder.add(skip)
        for tensor in (*nested_tensors(result), *self._written, *self._received_tensors()):
            if is_plain_tensor(tensor):
                self._mirrors.of(tensor).expect_data(cause, number)
        return number

    def _needs_entry(self, new: list[torch.Tensor], returns_tensors: bool) -> bool:
        """Whether an ATen op goes on the tape. A view does not: each tensor has its own strides."""
        if self._computes:
            is_check = self._entry is not None and not returns_tensors  # such as `item`
            return bool(new or self._written or is_check)
        if getattr(self.call.func, "is_view", False):
            has_copied = bool(new)  # as `reshape` may
            return has_copied and all(map(is_plain_tensor, [*new, *self._arguments]))
        for tensor in filter(is_plain_tensor, new):  # uninitialised memory
            self._mirrors.of(tensor).expect_data(DataCause.UNSEEN)
        return False

    def _new_tensors(self, result: Any) -> dict[int, torch.Tensor]:
        """Return the results that share no storage with an argument, by position."""
        argument_keys = {storage_key(each) for each in self._arguments if is_plain_tensor(each)}
        new = {}
        for position, tensor in returned_tensors(result).items():
            if not is_plain_tensor(tensor) or storage_key(tensor) not in argument_keys:
                new[position] = tensor
        return new

    def _attribute_gloo_copy(self) -> None:
        """gloo may receive into a buffer of its own, and copy from there when it is waited for."""
        if self._name != "aten.copy_.default" or len(self._arguments) != 2:
            return
        target, source = map(self._mirrors.of, self._arguments)
        if target.cause == DataCause.COLLECTIVE and source.is_new:
            source.expect_data(target.cause, target.skipped_writer)

    def _indexes_possible_dataset(self) -> bool:
        """Whether the op is like `dataset[indices]`, on a large tensor that is not on the tape."""
        if self._family not in allowed_ops.LOOKUPS or self._written:
            return False
        table = self._arguments[0]
        if table.requires_grad or not is_plain_tensor(table) or table.nbytes < _DATASET_MIN_BYTES:
            return False
        return self._mirrors.of(table).is_new

    def _only_moves_data(self) -> bool:
        """Whether the op only passes data on, as when DDP copies a gradient out of its bucket."""
        if self._family not in _MOVING_FAMILIES:
            return False
        return not any(self._mirrors.of(tensor).is_computed for tensor in self._read_tensors())

    def _raced_with_collective(self) -> bool:
        """Whether an asynchronous collective changed one of the inputs while the op ran."""
        written = {storage_key(tensor) for tensor in self._written}
        for tensor in self._read_tensors():
            is_received = self._mirrors.of(tensor).cause == DataCause.COLLECTIVE
            if not is_received or storage_key(tensor) in written:
                continue
            if not self._mirrors.compare(tensor).is_equal():
                return True
        return False

    def _written_tensors(self) -> list[torch.Tensor]:
        positions = allowed_ops.UNDECLARED_WRITES.get(self._family, ())
        undeclared = [value for at, value in enumerate(self.call.args) if at in positions]
        return nested_tensors([*self.call.arguments(written=True).values(), *undeclared])

    def _read_tensors(self) -> list[torch.Tensor]:
        """Leave out those that the op only writes, which may hold any old memory."""
        call = self.call
        written = call.arguments(written=True)
        overwrites_first = self._family in allowed_ops.OVERWRITING and 0 in written
        ignores_first = overwrites_first or self._family in allowed_ops.SHAPE_ONLY
        args = call.args[1:] if ignores_first else call.args
        kwargs = [value for name, value in call.kwargs.items() if name not in written]
        return nested_tensors([args, kwargs])

    def _received_tensors(self) -> list[torch.Tensor]:
        """Return what a c10d op may write. Its schema does not say, so this goes by the names."""
        if self._namespace != "c10d":
            return []
        named = zip(argument_names(self.call.func), self.call.args, strict=False)
        return nested_tensors([value for name, value in named if not name.startswith("input")])

    def _device(self) -> torch.device:
        """Return the accelerator that the op runs on, or else the CPU."""
        devices = [self.call.kwargs.get("device"), *(each.device for each in self._arguments)]
        accelerators = [each for each in devices if each is not None and each.type != "cpu"]
        return accelerators[0] if accelerators else torch.device("cpu")

    def _read_generator(self) -> torch.Tensor:
        """Return the state of the generator that the op draws from."""
        for value in (*self.call.args, *self.call.kwargs.values()):
            if isinstance(value, torch.Generator):
                return value.get_state()
        device = self._device()
        if device.type == "cpu":
            return torch.get_rng_state()
        state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
        return state

    def _site_number(self) -> int:
        return self._builder.site_number(self.call.module, self.call.node, self.call.stack)
