"""Finds inputs that a model encodes, and whose encoding it then drops."""

from ranktrace._replay.subjects.backward.calls import ModuleCall
from ranktrace._replay.subjects.backward.tape import Read, TapeOp
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.lineage import descendants


def dropped_encoding(backward: TapedBackward, call: ModuleCall, argument: Read) -> TapeOp | None:
    """Return the first op that applies weights to an argument, if nothing comes of any such op."""
    if argument.value.is_computed and argument.flows:
        return None
    ops = [op for op in backward.step_ops if op.number >= call.op_numbers.start]
    inside = [op for op in ops if op.number in call.op_numbers]
    weights = [read.value for op in inside for read in op.reads if read.value.weight]
    from_weights, derived = descendants(inside, weights), descendants(inside, [argument.value])
    encodings = []
    for op in inside:
        values = {read.value for read in op.reads}
        if (values & derived) - from_weights and (values & from_weights) - derived:
            encodings.append(op)
    encoded = descendants(ops, [value for op in encodings for value in op.results])
    used = {*backward.readers, *(read.value for read in call.outputs.values())}
    if not encodings or not encoded.isdisjoint(used):
        return None
    readers = [op for op in ops if any(read.value in encoded for read in op.reads)]
    if any(map(_has_other_effect, readers)):
        return None
    # A trained weight that nothing else uses may be used in other steps, as with guidance.
    for op in encodings + readers:
        for weight in filter(None, (read.value.weight for read in op.reads)):
            if weight.is_trained and weight not in backward.weights:
                return None
    return encodings[0]


def _has_other_effect(op: TapeOp) -> bool:
    """Return whether an op gives a number to Python, or writes to a tensor that lasts."""
    return not op.results or any(read.value.producer is None for read in op.overwritten.values())
