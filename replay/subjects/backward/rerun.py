"""Runs the ops of a tape again, and differentiates them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, map_reads, ops_leading_to

# Stands in for `op.call(arguments)`, and returns the op's outputs. It may change the arguments
# before it calls that, or compute the outputs in another way. They may have another dtype.
CallOp = Callable[[TapeOp, dict[str, Any]], Sequence[Any]]


def call_unchanged(op: TapeOp, arguments: dict[str, Any]) -> Sequence[Any]:
    """Call an op as the step did."""
    assert op.call is not None
    return op.call(arguments)


class TapeRun:
    """The values that one run of a tape has kept, with their autograd graph."""

    def __init__(self, flats: dict[Value, torch.Tensor]) -> None:
        self._flats = flats

    def __getitem__(self, wanted: Read | Value) -> torch.Tensor:
        """Return a read's tensor, or a value's flat tensor. It must be kept, or stored."""
        if isinstance(wanted, Read):
            return wanted.of(self[wanted.value])
        if wanted in self._flats:
            return self._flats[wanted]
        return wanted.contents()

    def gradients(
        self,
        seeds: Mapping[Read, torch.Tensor],
        inputs: Sequence[Read | Value],
        *,
        retain_graph: bool = True,
    ) -> list[torch.Tensor]:
        """Send gradients back from some outputs, and return what arrives at tracked inputs.

        What arrives at a read is the gradient of those elements of its value, through all reads
        of them. It is zero where nothing arrives.
        """
        flats = [self[_value_of(each)] for each in inputs]
        outputs, output_gradients = [], []
        for read, seed in seeds.items():
            output = self[read]
            if output.requires_grad:
                outputs.append(output)
                output_gradients.append(seed.to(output.dtype))
        arrived: Sequence[torch.Tensor | None] = [None] * len(flats)
        if outputs and flats:
            arrived = torch.autograd.grad(
                outputs, flats, output_gradients, retain_graph=retain_graph, allow_unused=True
            )
        found = []
        for wanted, flat, gradient in zip(inputs, flats, arrived, strict=True):
            dense = torch.zeros_like(flat) if gradient is None else gradient.contiguous()
            found.append(wanted.of(dense) if isinstance(wanted, Read) else dense)
        return found


def run_tape(
    wanted: Iterable[Read | Value],
    *,
    track: Iterable[Read | Value] = (),
    replace: Mapping[Value, torch.Tensor] | None = None,
    cut_stopped: bool = False,
    call: CallOp = call_unchanged,
) -> TapeRun:
    """Compute some values again. `TapedBackward.run` explains the arguments."""
    tracked = set(map(_value_of, track))
    kept = set(map(_value_of, wanted)) | tracked
    flats = dict(replace or {})
    ops = ops_leading_to(kept, given=flats)
    last_reader = {read.value: op for op in ops for read in op.reads}
    for value in tracked:
        if value in flats:
            flats[value] = flats[value].detach().requires_grad_()
        elif not value.is_computed:
            flats[value] = value.contents().detach().requires_grad_()
    run = TapeRun(flats)

    def tensor_of(read: Read) -> torch.Tensor:
        if cut_stopped and not read.flows:
            return run[read].detach()
        return run[read]

    # Some kernels, such as oneDNN's LSTM, compute other bits if grad mode is off.
    with torch.enable_grad():
        for op in ops:
            arguments = {name: map_reads(each, tensor_of) for name, each in op.arguments.items()}
            made = _as_flats(op, call(op, arguments), run, cut_stopped)
            del arguments
            for value, flat in made.items():
                if value in tracked and not flat.requires_grad:
                    flats.setdefault(value, flat.detach().requires_grad_())
                elif value in kept or value in last_reader:
                    flats.setdefault(value, flat)
            for read in op.reads:
                if last_reader[read.value] is op and read.value not in kept:
                    flats.pop(read.value, None)
    return run


def _value_of(wanted: Read | Value) -> Value:
    return wanted.value if isinstance(wanted, Read) else wanted


def _as_flats(
    op: TapeOp, results: Sequence[Any], run: TapeRun, cut_stopped: bool
) -> dict[Value, torch.Tensor]:
    """Lay out an op's results as they lay in their storages."""
    made: dict[Value, torch.Tensor] = {}
    for position, (output, result) in enumerate(zip(op.outputs, results, strict=False)):
        if output is None or not output.value.is_computed or result is None:
            continue
        before = op.overwritten.get(position)
        # Autograd takes a write that it did not see, as to `.data`, for the identity.
        is_unseen = before is not None and cut_stopped and not op.flows
        if output.covers_value and not is_unseen:
            made[output.value] = output.flatten(result)
            continue
        dtype = result.dtype.to_real()
        if output.value in made:
            flat = made[output.value]
        elif before is None:
            flat = result.new_zeros(output.value.length, dtype=dtype)
        elif cut_stopped and op.flows and not before.flows:
            flat = run[before.value].detach().to(dtype, copy=True)
        else:
            flat = run[before.value].to(dtype, copy=True)
        output.of(flat.detach() if is_unseen else flat).copy_(result)
        made[output.value] = flat
    return made
