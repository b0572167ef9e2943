"""Compares what models are given with a good run: arguments, shapes, scales and values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, ChangeEvidence, baseline_rule
from ranktrace._analyzer.check.baseline.divergence import DivergenceStage
from ranktrace._analyzer.check.baseline.invariants import (
    changed_rank_agreement,
    describe_factor,
    scale_factor,
)
from ranktrace._analyzer.check.baseline.matched_rank import MatchedRank
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.finding import Category, Severity
from ranktrace._analyzer.compare.sketches import root_mean_square
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.training.data_loading import loader_passes, sampler_declaration
from ranktrace._analyzer.words import percent, some_of
from ranktrace._tracer.format.tensor import RecordedTensor
from ranktrace._tracer.format.vocabulary import Kind, Role

# Another dataset may well have another scale, so only a larger factor counts.
_MIN_SCALE_FACTOR = 3
# The root mean square of a smaller tensor varies too much from batch to batch.
_MIN_ELEMENTS_FOR_SCALE = 32
# The size of a batch is taken from the first two, since a later one may be the short last one.
_BATCHES_FOR_SIZE = 2
# With fewer steps, the good run's inputs may all differ by chance. The upper bound limits the cost.
_MIN_STEPS_FOR_REPEATS = 4
_MAX_STEPS_FOR_REPEATS = 64
# Inputs count as repeating if at least a third of the steps get one that they have had before.
_MAX_SHARE_OF_DISTINCT_INPUTS = Fraction(2, 3)

_DIVERGENCE_MESSAGES = {
    DivergenceStage.SAMPLES: "Until here the run equals the good run, but this call gets other "
    "samples.",
    DivergenceStage.INPUT: "From the same samples as in the good run, this call gets inputs that "
    "differ by {distance}.",
    DivergenceStage.TARGET: "The model's input is the same as in the good run, but the rest of "
    "the batch is not, and neither is the loss.",
}


@baseline_rule("inputs-changed", Category.DATA, explained_by=["data", "loading-changed"])
def check(pair: RankPair) -> Iterator[Change]:
    """A model is given other arguments, axes or scales of input than in the good run.

    Inputs that repeat, and ranks that no longer share a batch, count too. With the same seed and
    dataset, so does any other input or target that is made of the same samples.

    **Why it matters.** A lost normalisation or attention mask, swapped axes and misaligned labels
    raise no error.

    **Fix.** Compare the preprocessing, for training and for evaluation, with the good run's.

    **Not reported.** Other data of about the same scale, within a factor of three. Other sizes of
    an axis are `info`.
    """
    yield from _changed_arguments(pair)
    if change := _changed_batch_axis(pair):
        yield change
    if change := _repeated_inputs(pair):
        yield change
    yield from _changed_sharing_among_ranks(pair)
    if change := _changed_values(pair):
        yield change


def _input_sites(pair: RankPair, call: Event) -> list[Site]:
    """Return the lines of a call, of the fetch of its batch, and of that loader's construction."""
    rank = pair.current.rank
    batch = rank.steps[call.step].last_before(call, Kind.BATCH)
    if batch is None:
        return site(call) + pair.call_sites(call.step, Kind.BACKWARD)
    return site(call) + site(batch) + site(sampler_declaration(rank, batch.subject))


@dataclass
class _ModuleInputs:
    """The tensor arguments of the early calls of one module, all with or all without gradients."""

    first_call: Event
    calls: list[dict[str, RecordedTensor]] = field(default_factory=list)

    @property
    def always_passed(self) -> set[str]:
        return set.intersection(*(set(arguments) for arguments in self.calls))

    @property
    def ever_passed(self) -> set[str]:
        return set.union(*(set(arguments) for arguments in self.calls))

    def values_of(self, name: str) -> list[RecordedTensor]:
        return [arguments[name] for arguments in self.calls]


class _ArgumentChange(NamedTuple):
    aspect: str  # `arguments`, `shape` or `scale`
    description: str
    severity: Severity | None = None


def _changed_arguments(pair: RankPair) -> Iterator[Change]:
    """Find arguments that a module no longer gets, or gets in another shape or scale."""
    if not pair.runs.same_layout and pair.current.weights.keys() != pair.good.weights.keys():
        return  # these are different stages of a pipeline
    good_inputs = _module_inputs(pair.good)
    for (callee, has_grad), inputs in _module_inputs(pair.current).items():
        if (callee, has_grad) not in good_inputs:
            continue
        # Later models are given what earlier ones have made, so there a scale is only a symptom.
        is_first_model = callee == pair.current.callee(pair.current.forwards[0])
        for change in _compare_arguments(inputs, good_inputs[callee, has_grad]):
            is_symptom = change.aspect == "scale" and not is_first_model
            yield Change(
                topic=f"{change.aspect} {callee} {has_grad}",
                step=inputs.first_call.step,
                message=f"This call of {callee} {change.description}.",
                sites=_input_sites(pair, inputs.first_call),
                remedy="Prepare and pass the inputs as the good run does.",
                severity=change.severity,
                evidence=ChangeEvidence.SCALE if is_symptom else ChangeEvidence.BEHAVIOUR,
            )


def _module_inputs(matched: MatchedRank) -> dict[tuple[str, bool], _ModuleInputs]:
    """Return the inputs of each module, by its name and by whether gradients were on."""
    inputs: dict[tuple[str, bool], _ModuleInputs] = {}
    for forward in matched.early_forwards:
        arguments = {name: tensor for (_, name), tensor in forward.tensors(Role.INPUT).items()}
        if arguments:
            key = (matched.callee(forward), forward.details["grad"])
            inputs.setdefault(key, _ModuleInputs(forward)).calls.append(arguments)
    return inputs


def _compare_arguments(current: _ModuleInputs, good: _ModuleInputs) -> Iterator[_ArgumentChange]:
    # Only the number counts, since one run may pass by name what the other passes by position.
    if len(current.ever_passed) < len(good.always_passed):
        lost = [_argument_name(name) for name in sorted(good.always_passed - current.ever_passed)]
        yield _ArgumentChange("arguments", f"lacks {some_of(lost)}, which the good run passes")
    for name in sorted(current.always_passed & good.always_passed):
        argument = _argument_name(name)
        tensors = current.values_of(name)
        good_tensors = good.values_of(name)
        if change := _changed_shape(argument, tensors, good_tensors):
            yield change
        if factor := scale_factor(_scales(tensors), _scales(good_tensors), _MIN_SCALE_FACTOR):
            description = f"gets {argument} {describe_factor(factor)} in the good run"
            yield _ArgumentChange("scale", description)


def _argument_name(name: str) -> str:
    """Return an argument's name for a message.

    Positional arguments are recorded under their index.
    """
    return f"argument {name}" if name[:1].isdigit() else name


def _changed_shape(
    argument: str, tensors: list[RecordedTensor], good_tensors: list[RecordedTensor]
) -> _ArgumentChange | None:
    if not _has_fixed_sample_shape(tensors) or not _has_fixed_sample_shape(good_tensors):
        return None
    shape = tensors[0].layout["shape"]
    good_shape = good_tensors[0].layout["shape"]
    has_other_axes = len(shape) != len(good_shape)
    if not has_other_axes and shape[1:] == good_shape[1:]:
        return None
    has_swapped_axes = sorted(shape) == sorted(good_shape)
    return _ArgumentChange(
        "shape",
        f"gets {argument} as {shape}, and in the good run as {good_shape}",
        severity=None if has_other_axes or has_swapped_axes else Severity.INFO,
    )


def _has_fixed_sample_shape(tensors: list[RecordedTensor]) -> bool:
    return len({tuple(tensor.layout["shape"][1:]) for tensor in tensors}) == 1


def _scales(tensors: list[RecordedTensor]) -> list[float]:
    """Return each tensor's root mean square, or nothing if any is small or holds no floats."""
    for tensor in tensors:
        is_small = math.prod(tensor.layout["shape"]) < _MIN_ELEMENTS_FOR_SCALE
        if is_small or "float" not in tensor.layout["dtype"]:
            return []
    return [root_mean_square(tensor) for tensor in tensors]


def _changed_batch_axis(pair: RankPair) -> Change | None:
    """Find a model that got one row for each sample of a batch, and now gets another number."""
    rows = _input_rows(pair.current)
    good_rows = _input_rows(pair.good)
    if rows is None or good_rows is None or rows == good_rows or not pair.has_same_shapes:
        return None
    # Without a batch size to match, the rows may be the whole dataset, or tokens or nodes.
    if _batch_sizes(pair.current) != {good_rows} or _batch_sizes(pair.good) != {good_rows}:
        return None
    steps = [step for step in pair.current.steps[:_BATCHES_FOR_SIZE] if step.training_forwards]
    forward = steps[0].training_forwards[0]
    return Change(
        topic="rows",
        step=forward.step,
        message=f"Of {good_rows} samples, this call gets {rows} rows. In the good run it gets one "
        "for each.",
        sites=_input_sites(pair, forward),
        remedy="See what the collation and the preprocessing do to the batch axis.",
    )


def _input_rows(matched: MatchedRank) -> int | None:
    """Return the length of the first input's first axis, if the first steps agree on it."""
    lengths: set[int | None] = set()
    for step in matched.steps[:_BATCHES_FOR_SIZE]:
        forwards = step.training_forwards
        inputs = list(forwards[0].tensors(Role.INPUT).values()) if forwards else []
        if inputs:
            shape = inputs[0].layout["shape"]
            lengths.add(shape[0] if shape else None)
    return lengths.pop() if len(lengths) == 1 else None


def _batch_sizes(matched: MatchedRank) -> set[int | None]:
    batches = matched.rank.of_kind(Kind.BATCH)[:_BATCHES_FOR_SIZE]
    return {batch.outcome.get("samples") for batch in batches}


def _input_hash(step: Step) -> tuple[int, ...]:
    """Return what identifies the inputs of a step's first training forward pass, if it has any."""
    forwards = step.training_forwards
    return forwards[0].rollups(Role.INPUT) if forwards else ()


def _repeated_inputs(pair: RankPair) -> Change | None:
    """Find steps that get the same inputs again, where each of the good run's has its own."""
    # A smaller dataset, or a smaller share of it, comes round sooner.
    if not pair.runs.same_data_size or not pair.runs.same_layout:
        return None
    count = min(len(pair.current.steps), len(pair.good.steps), _MAX_STEPS_FOR_REPEATS)
    good_inputs = {_input_hash(step) for step in pair.good.steps[:count]}
    if count < _MIN_STEPS_FOR_REPEATS or len(good_inputs) < count:
        return None
    steps = pair.current.steps[:count]
    inputs = [_input_hash(step) for step in steps]
    distinct = len(set(inputs))
    if not all(inputs) or distinct > _MAX_SHARE_OF_DISTINCT_INPUTS * count:
        return None
    # Without a loader the dataset's size is unknown, so the repeats may be further epochs.
    is_size_known = bool(loader_passes(pair.current.rank)) or pair.runs.same_plan
    if not is_size_known and distinct > 1:
        return None

    first_step_with: dict[tuple[int, ...], Step] = {}
    for step, value in zip(steps, inputs, strict=True):
        earlier = first_step_with.setdefault(value, step)
        if earlier is not step:
            return Change(
                topic="repeats",
                step=step.number,
                message=f"This call gets the input of step {earlier.number} again, and {count} "
                f"steps have only {distinct} different ones. In the good run each has its own.",
                sites=_input_sites(pair, step.training_forwards[0]),
                remedy="Fetch, shuffle and augment anew, and do not cache what is random.",
            )
    return None


def _changed_sharing_among_ranks(pair: RankPair) -> Iterator[Change]:
    """Find ranks that shared their inputs and no longer do, or the reverse."""

    def inputs_of(_: MatchedRank, step: Step) -> dict[str, tuple[int, ...]]:
        value = _input_hash(step)
        return {"input": value} if value else {}

    for change in changed_rank_agreement(pair, inputs_of):
        if change.now_differs:
            message = "The ranks are given different inputs. In the good run they share theirs."
        else:
            message = (
                "The ranks are given the same inputs. In the good run they each have their own."
            )
        yield Change(
            topic="ranks",
            step=change.step,
            ranks=pair.all_ranks,
            message=message,
            sites=_input_sites(pair, pair.current.rank.steps[change.step].training_forwards[0]),
            remedy="Divide the data by the data-parallel rank, and by no other.",
        )


def _changed_values(pair: RankPair) -> Change | None:
    """Report runs that are equal value by value until an input or a target differs."""
    divergence = pair.divergence_at(*_DIVERGENCE_MESSAGES)
    if divergence is None:
        return None
    event = divergence.event
    # The user may have asked for other held-out data and for nothing else.
    is_held_out = divergence.stage == DivergenceStage.SAMPLES and not event.details["grad"]
    if is_held_out and not pair.runs.same_request:
        return None
    distance = percent(divergence.joint_distance, estimate=True)
    return Change(
        topic="values",
        step=event.step,
        message=_DIVERGENCE_MESSAGES[divergence.stage].format(distance=distance),
        sites=_input_sites(pair, event) + pair.call_sites(event.step, Kind.FORWARD),
        remedy="Compare the transforms, the collation and the labels with the good run's.",
        evidence=ChangeEvidence.RESULT,
    )
