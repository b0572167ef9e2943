"""Fingerprints of dense tensors on an accelerator: queued on its stream now, and collected later.

They arrive in one slot of the ring. It holds a FINGERPRINT row for each tensor, then the padded
values of the tiny ones, and then the small tensors that the host is to fingerprint.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ranktrace._tracer.fingerprint import accelerator, host, operators, ring
from ranktrace._tracer.fingerprint.fused import table
from ranktrace._tracer.fingerprint.fused.choice import choice_for
from ranktrace._tracer.fingerprint.fused.launcher import KernelFailure, KernelLauncher
from ranktrace._tracer.fingerprint.fused.table import Form
from ranktrace._tracer.fingerprint.placement import Placement, whole_indices
from ranktrace._tracer.fingerprint.ring import Slot
from ranktrace._tracer.format.fingerprint import FINGERPRINT
from ranktrace._tracer.format.schema import TINY_BYTES
from ranktrace._tracer.torch_private.tensors import operators_unobserved

# Without the kernel, a tensor up to this size is copied and fingerprinted on the host. That is one
# launch where torch's operators take about 90.
MOST_COPIED_BYTES = 64 << 10
_COPY_ALIGNMENT = 16  # suits every dtype
_ROW_BYTES = FINGERPRINT.itemsize


class _CopiedTensor(NamedTuple):
    position: int
    offset: int  # in the slot
    size: int


class _SlotLayout:
    """How each tensor of a batch is read, and where in the slot its result goes."""

    def __init__(self, forms: Sequence[Form], tiny: Sequence[int], has_kernel: bool) -> None:
        self.forms = forms
        self.rows_size = len(forms) * _ROW_BYTES
        self.value_offsets: dict[int, int] = {}  # by position
        for number, position in enumerate(tiny):
            self.value_offsets[position] = self.rows_size + number * TINY_BYTES
        self.results_size = self.size = self.rows_size + len(tiny) * TINY_BYTES
        self.launches: list[table.KernelLaunch] = []
        self.copied: list[_CopiedTensor] = []
        self.computed: list[int] = []  # the positions of those that torch's operators read

        left_out: Sequence[int] = range(len(forms))
        if has_kernel:
            self.launches, left_out = table.plan(forms, self.value_offsets)
        for position in left_out:
            dtype, shape, _, placement = forms[position]
            whole_indices(placement, shape)  # a misfit is refused now, not later
            size = shape.numel() * dtype.itemsize
            if size > MOST_COPIED_BYTES:
                self.computed.append(position)
            else:
                self.copied.append(_CopiedTensor(position, self.size, size))
                self.size += size + -size % _COPY_ALIGNMENT


class DeviceBatch:
    """Fingerprints that a device is computing. It keeps none of the tensors alive."""

    __slots__ = ("_layout", "_slot", "_stream")

    def __init__(self, layout: _SlotLayout, slot: Slot | None, stream: torch.Stream) -> None:
        self._layout = layout
        self._slot = slot  # None if the device had failed already
        self._stream = stream

    def ready(self) -> bool:
        """Return whether the results have arrived. Any thread may ask, at any time."""
        return self._slot is not None and self._slot.has_arrived()

    def slot_of_rows(self) -> Slot | None:
        """Return the slot that will begin with all the rows, for a kernel that is to read them."""
        return None if self._layout.copied else self._slot

    def packed(self) -> tuple[bytes, bytes]:
        """Return the FINGERPRINT rows and the tiny values. Wait for the device if necessary."""
        if not self.ready():
            self._stream.synchronize()  # raises if the device has failed
        if self._slot is None or not self._slot.has_arrived():
            raise RuntimeError("the device did not send the fingerprints")
        layout, contents = self._layout, self._slot.contents
        assert contents is not None
        if layout.copied:
            contents = _finish_on_host(layout, contents)
        return contents[: layout.rows_size], contents[layout.rows_size : layout.results_size]


class DeviceReader:
    """Starts batches for lists of tensors that have the same forms, on one device.

    `tiny` holds the positions of those whose values are wanted too.
    """

    def __init__(self, device: torch.device, forms: Sequence[Form], tiny: Sequence[int]) -> None:
        self._device = device
        self._forms = forms
        self._tiny = tiny

    @functools.cached_property
    def _with_kernel(self) -> _SlotLayout:
        return _SlotLayout(self._forms, self._tiny, has_kernel=True)

    @functools.cached_property
    def _without_kernel(self) -> _SlotLayout:
        return _SlotLayout(self._forms, self._tiny, has_kernel=False)

    def start(self, tensors: Sequence[torch.Tensor]) -> DeviceBatch:
        """Queue the reading on the current stream, which must not be capturing a graph."""
        device = self._device
        stream = accelerator.current_stream(device)
        choice = choice_for(device)
        launcher = choice.trusted_launcher()
        layout = self._with_kernel if launcher else self._without_kernel
        try:
            return DeviceBatch(layout, self._queue(layout, launcher, stream, tensors), stream)
        except RuntimeError as error:
            if accelerator.has_failed(device):  # the program's next call raises that again
                return DeviceBatch(layout, None, stream)
            if not isinstance(error, KernelFailure):
                raise
            choice.fail(error)
        return self.start(tensors)

    def _queue(
        self,
        layout: _SlotLayout,
        launcher: KernelLauncher | None,
        stream: torch.Stream,
        tensors: Sequence[torch.Tensor],
    ) -> Slot:
        slot = ring.the_ring.reserve(self._device, layout.size)
        is_sealed = False
        try:
            if layout.copied or layout.computed:
                self._read_without_kernel(layout, slot, tensors)
            if launcher and layout.launches:
                launcher.fill(slot, stream, layout.launches, tensors)
                is_sealed = True
        finally:
            if not is_sealed:  # after an exception too, or the slot would never leave the ring
                with accelerator.working_on(self._device):
                    slot.seal()
        return slot

    def _read_without_kernel(
        self, layout: _SlotLayout, slot: Slot, tensors: Sequence[torch.Tensor]
    ) -> None:
        with accelerator.working_on(self._device):
            for position, offset, size in layout.copied:
                if size:
                    bits = operators.as_integers(tensors[position])
                    accelerator.download_into(slot.view(offset, bits), bits)
            for position in layout.computed:
                row = operators.fingerprint(tensors[position], layout.forms[position][-1])
                accelerator.download_into(slot.view(position * _ROW_BYTES, row), row)


def forms_of(
    tensors: Sequence[torch.Tensor], placements: Sequence[Placement | None]
) -> tuple[Form, ...]:
    """Return all that a `DeviceReader` depends on, of tensors that are `materialised`."""
    pairs = zip(tensors, placements, strict=True)
    return tuple([(each.dtype, each.shape, each.stride(), placement) for each, placement in pairs])


reader_for = functools.lru_cache(maxsize=1024)(DeviceReader)


def _finish_on_host(layout: _SlotLayout, contents: bytes) -> bytes:
    """Return a slot's results, with the rows and the values of its copied tensors filled in."""
    memory = bytearray(contents)
    tensors = []
    placements = []
    with operators_unobserved():
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        for position, offset, size in layout.copied:
            dtype, shape, _, placement = layout.forms[position]
            tensors.append(whole[offset : offset + size].view(dtype).view(shape))
            placements.append(placement)
        rows = host.fingerprint(tensors, placements)
    for (position, offset, size), row in zip(layout.copied, rows, strict=True):
        memory[position * _ROW_BYTES : (position + 1) * _ROW_BYTES] = row.tobytes()
        if position in layout.value_offsets:
            first = layout.value_offsets[position]
            value = contents[offset : offset + size]
            memory[first : first + TINY_BYTES] = value.ljust(TINY_BYTES, b"\0")
    return bytes(memory[: layout.results_size])
