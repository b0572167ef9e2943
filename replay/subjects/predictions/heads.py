"""Finds the heads of a loss: the ops at which predictions meet their targets."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ranktrace._replay.subjects.backward.tape import Read, TapeOp, Value, reads_in
from ranktrace._replay.subjects.backward.taped_backward import TapedBackward
from ranktrace._replay.subjects.predictions.lineage import Lineage, descendants
from ranktrace._tracer.runtime.process.stacks import Stack

_REGRESSIONS = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)


@dataclass(eq=False)
class Head:
    """A tensor of predictions. Each vector of scores is a row, or else each element is."""

    read: Read
    stack: Stack
    ops: list[TapeOp]  # that score it
    class_axis: int | None = None
    target: Read | None = None  # classes or real values, if the op is given them
    row_losses: Read | None = None  # one for each row, or their sum or mean
    ignored_class: int | None = None
    is_fused: bool = False  # no tensor has all the scores, so `read` may be hidden states
    row_shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        shape = list(self.read.shape)
        if self.class_axis is not None:
            self.class_axis %= len(shape)
            del shape[self.class_axis]
        self.row_shape = tuple(shape)


def find_heads(backward: TapedBackward, lineage: Lineage) -> list[Head]:
    """Return the heads in the order in which they ran.

    One term of a loss has several ops that could be its head, such as `log_softmax` and `nll_loss`.
    The one that tells most about the targets is taken.
    """
    in_loss = [op for op in backward.ops if lineage.is_in_loss(op)]
    chosen: list[Head] = []
    _add_unrelated(chosen, list(_fused_heads(backward, lineage)), in_loss)
    for describe in _KINDS_OF_HEADS:
        if describe is _probabilities and chosen:  # beside other heads these are a router's
            break
        candidates = []
        for op in in_loss:
            head = describe(op, lineage)
            if head and lineage.is_activation(head.read) and head.read.numel > 1:
                candidates.append(head)
        _add_unrelated(chosen, candidates, in_loss)
    if not chosen:
        return _model_outputs(backward, lineage)
    return sorted(chosen, key=lambda head: head.ops[0].number)


def _add_unrelated(chosen: list[Head], candidates: list[Head], in_loss: list[TapeOp]) -> None:
    """Add the candidates that come neither before nor after a head that was chosen earlier."""
    before: set[Value] = {head.read.value for head in chosen}
    for op in reversed(in_loss):
        if not before.isdisjoint(op.results):
            before.update(read.value for read in op.reads)
    scores = [value for head in chosen + candidates for op in head.ops for value in op.results]
    after = descendants(in_loss, scores)
    for head in candidates:
        operands = {read.value for read in head.ops[0].reads}
        if head.read.value not in before and after.isdisjoint(operands):
            chosen.append(head)


def _fused_heads(backward: TapedBackward, lineage: Lineage) -> Iterator[Head]:
    """Yield the custom Functions that end the model, and take one integer for each row."""
    for call in backward.function_calls:
        output = call.outputs[0] if call.outputs else None
        if call.runs_given_code or not call.ops or output is None:
            continue
        readers = backward.readers.get(output.value, [])
        if not all(map(lineage.is_in_loss, readers)):
            continue
        reads = list(reads_in(call.arguments))
        rows = next((read for read in reads if lineage.is_activation(read)), None)
        if rows is None or len(rows.shape) < 2:
            continue
        count = rows.numel // rows.shape[-1]
        for read in reads:
            is_target = read.value.dtype is torch.long and read.numel == count
            if is_target and output.numel in (1, count):
                losses = output if output.numel == count else None
                yield Head(rows, call.stack, call.ops, -1, read, losses, is_fused=True)
                break


def _selection(op: TapeOp, _lineage: Lineage) -> Head | None:
    given = op.arguments
    if op.name in ("nll_loss_forward", "nll_loss2d_forward"):
        axis = min(len(given["self"].shape) - 1, 1)
        target, ignored = given["target"], given["ignore_index"]
        return Head(given["self"], op.stack, [op], axis, target, op.outputs[0], ignored)
    if op.name == "gather" and isinstance(given["index"], Read) and given["index"].shape:
        head = Head(given["self"], op.stack, [op], given["dim"], given["index"], op.outputs[0])
        if given["index"].numel * head.read.shape[given["dim"]] == head.read.numel:
            return head
    return None


def _sampled_score(op: TapeOp, lineage: Lineage) -> Head | None:
    """A recommender scores each position's state against the embedding of its target."""
    reads = op.reads
    if op.name != "mul" or len(reads) != 2 or reads[0].shape != reads[1].shape:
        return None
    for state, embedded in (reads, reads[::-1]):
        lookup, maker = embedded.value.producer, state.value.producer
        if lookup is None or lookup.name != "embedding" or not lineage.is_in_loss(lookup):
            continue
        ids = lookup.arguments["indices"]
        if maker and maker.name != "embedding" and ids.shape == state.shape[:-1]:
            return (
                Head(state, op.stack, [op], -1, ids, is_fused=True) if len(ids.shape) == 2 else None
            )
    return None


def _regression(op: TapeOp, lineage: Lineage) -> Head | None:
    if op.name not in _REGRESSIONS:
        return None
    return _compared(op, op.arguments["self"], op.arguments["target"], lineage)


def _difference(op: TapeOp, lineage: Lineage) -> Head | None:
    """A regression that is written by hand subtracts a tensor that is not trained."""
    if op.name not in ("sub", "rsub"):
        return None
    first, second = op.arguments["self"], op.arguments["other"]
    if not isinstance(first, Read) or not isinstance(second, Read):
        return None
    if first.numel != second.numel or first.flows == second.flows:
        return None
    return _compared(op, first, second, lineage)


def _compared(op: TapeOp, first: Read, second: Read, lineage: Lineage) -> Head:
    if second.flows and not first.flows:
        first, second = second, first
    is_data = second.value not in lineage.from_weights and second.numel == first.numel
    return Head(first, op.stack, [op], target=second if is_data else None)


def _log_probabilities(op: TapeOp, _lineage: Lineage) -> Head | None:
    if op.name == "_log_softmax" and op.outputs[0] is not None and op.outputs[0].shape:
        return Head(op.outputs[0], op.stack, [op], op.arguments["dim"])
    return None


def _probabilities(op: TapeOp, _lineage: Lineage) -> Head | None:
    if op.name == "logsumexp" and len(op.arguments["dim"]) == 1 and op.reads[0].shape:
        return Head(op.reads[0], op.stack, [op], op.arguments["dim"][0])
    if op.name == "_softmax" and op.outputs[0] is not None and op.outputs[0].shape:
        return Head(op.outputs[0], op.stack, [op], op.arguments["dim"])
    return None


_KINDS_OF_HEADS = (  # those that tell most about the targets first
    _selection,
    _sampled_score,
    _regression,
    _log_probabilities,
    _difference,
    _probabilities,
)


def _model_outputs(backward: TapedBackward, lineage: Lineage) -> list[Head]:
    """Of a loss such as a critic's mean, only the last layers' results are known."""
    heads = []
    for op in lineage.layers:
        output = op.outputs[0]
        if output is not None and all(
            map(lineage.is_in_loss, backward.readers.get(output.value, ()))
        ):
            heads.append(Head(output, op.stack, [op]))
    return heads
