"""Chooses the lines of source that a finding on predictions shows."""

from ranktrace._replay.subjects.backward.tape import Read, TapeOp
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.analysis import PredictionAnalysis
from ranktrace._replay.subjects.predictions.crossing import Crossing
from ranktrace._replay.subjects.predictions.lineage import SOFTMAXES
from ranktrace._replay.subjects.predictions.prediction import Prediction
from ranktrace._replay.verify.experiment import SourceLine
from ranktrace._tracer.runtime.process.stacks import Stack, library_files

_MAX_OPS_TO_MASK = 8  # attention that is written by hand has a softmax, casts and dropout between
_COPYING_OPS = ("clone", "_to_copy")


def lines_of_op(
    backward: TapedBackward, prediction: Prediction, crossing: Crossing | None, label: str
) -> list[SourceLine]:
    """Return the lines for a fault of the model: the op's, its mask's, the loss's, the call's."""
    lines, op = [], None
    if crossing is not None:
        op = crossing.op
        lines.append(SourceLine(crossing.view.stack if crossing.view else op.stack, label))
        lines += _mask_line(op, backward.shared(PredictionAnalysis))
    lines.append(SourceLine(prediction.stack, "the predictions are scored here"))
    return _arranged(lines + _call_line(backward, op) + _batch_line(backward))


def lines_of_targets(backward: TapedBackward, prediction: Prediction) -> list[SourceLine]:
    """Return the lines for a fault of the targets: the loss's, theirs, the batch's, the call's."""
    lines = [SourceLine(prediction.stack, "the predictions are scored here")]
    target = prediction.heads[0].target
    maker = _maker_of(target) if target else None
    if maker is not None:
        lines.append(SourceLine(_users(maker.stack), "the targets are made here"))
    return _arranged(lines + _batch_line(backward) + _call_line(backward, None))


def _maker_of(read: Read) -> TapeOp | None:
    """Return the last op that did more to a tensor than to copy it."""
    op = read.value.producer
    while op is not None and op.name in _COPYING_OPS and op.reads[0].value.producer:
        op = op.reads[0].value.producer
    return op


def _mask_line(crossing: TapeOp, analysis: PredictionAnalysis) -> list[SourceLine]:
    """Look for a mask among the op's operands, and among those of a softmax shortly before it."""
    op: TapeOp | None = crossing
    softmax = None
    for _ in range(_MAX_OPS_TO_MASK):
        if op is None or op in analysis.lineage.layers:
            break
        if op.name in SOFTMAXES:
            softmax = op
        earlier = [read for read in op.reads if analysis.lineage.is_activation(read)]
        for read in op.reads if softmax or op is crossing else ():
            is_constant = read.value not in analysis.lineage.from_weights and read.numel > 1
            maker = _maker_of(read) if is_constant and len(read.shape) > 1 else None
            if maker is not None and read.value not in analysis.lineage.from_inputs:
                return [SourceLine(maker.stack, "with the mask that is made here")]
        op = earlier[0].value.producer if earlier else None
    return [SourceLine(softmax.stack, "with the weights from this softmax")] if softmax else []


def _call_line(backward: TapedBackward, op: TapeOp | None) -> list[SourceLine]:
    calls = [call for call in backward.module_calls if op and op.number in call.op_numbers]
    calls = calls or backward.module_calls
    return [SourceLine(_users(call.stack), "the model is called here") for call in calls[:1]]


def _batch_line(backward: TapedBackward) -> list[SourceLine]:
    batches = backward.batches[-1:]
    return [SourceLine(_users(batch.stack), "the batch is fetched here") for batch in batches]


def _users(stack: Stack) -> Stack:
    """Return a stack without a library's frame, if the user has a line in it."""
    return stack[1:] if len(stack) > 1 and stack[0][0] in library_files else stack


def _arranged(lines: list[SourceLine]) -> list[SourceLine]:
    """Drop repeated lines. After the first, the user's own lines go before those of libraries."""
    distinct: dict[tuple[str, int], SourceLine] = {}
    for line in lines:
        if line.stack:
            distinct.setdefault(line.stack[0][:2], line)
    found = list(distinct.values())
    return found[:1] + sorted(found[1:], key=lambda line: line.stack[0][0] in library_files)
