"""Compares the values of the inputs in each evaluation with those in training."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, merge_across_shards, per_rank, rule
from ranktrace._analyzer.trace.events import between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.input_statistics import (
    Distribution,
    channel_shifts,
    distribution_of,
    magnitude,
    moved_channels,
    scale_ratio,
    shape_distance,
    shift,
)
from ranktrace._analyzer.training.sample_uses import (
    Evaluation,
    SamplesEvent,
    evaluation_sites,
    module_key,
    recorded_evaluations,
)
from ranktrace._tracer.format.vocabulary import Role

_MIN_SAMPLES = 16
_MIN_ELEMENTS = 3  # fewer are coordinates, and a model is plotted beyond its training range
_LATEST_CALLS = 2  # of training, which a curriculum or a running normaliser has moved
_MAX_UNMEASURED_CHANGE = 1.5
_MAX_CALLS_WITHOUT_LOADER = 4  # more are a rollout or a sampler, unless they slice one tensor


class _Limits(NamedTuple):
    """The smallest differences that are reported. Shifts are in standard deviations."""

    scale: float
    shift: float
    channel_shift: float


# Data of another period or source stays below these, and so does noise that training adds.
_FOR_ANY_DATA = _Limits(scale=5, shift=10, channel_shift=20)
# A trend shows as a spread of the samples' levels. Without one, the data is much the same.
_MIN_SHARE_WITHIN_SAMPLES = 0.75
_FOR_DATA_WITHOUT_TREND = _Limits(scale=3, shift=2.5, channel_shift=20)
# If both datasets store like values, then only augmentation has to be ruled out. Mixup narrows the
# values by up to 1.4 times and interpolation by about 2. Masking changes their shape.
_FOR_LIKE_DATA = _Limits(scale=3, shift=0.75, channel_shift=0.75)
_FOR_LIKE_DATA_OF_ANOTHER_SHAPE = _Limits(scale=5, shift=2.5, channel_shift=2.5)
_MAX_SHAPE_DISTANCE = 0.6
# A plain factor is no augmentation. The smallest usual one is that between 255 and 127.5.
_MIN_FACTOR = 1.9
_MAX_CHANGE_OF_OFFSET = 0.2
_MIN_SCALE_OF_ANOTHER_UNIT = 50  # a factor like 255 is no test of robustness
_MAX_SHIFT_OF_STORED_DATA = 0.3
_MAX_SCALE_OF_STORED_DATA = 1.3
# Between values in [0, 1] and centred ones. The smallest step is from [0, 1] to [-1, 1].
_MIN_SCALE_OF_ANOTHER_RANGE = 1.8
_MIN_SHIFT_OF_ANOTHER_RANGE = 0.3
_MAX_SHIFT_FROM_ZERO = 0.5
# The mean and standard deviation of `torch.randn` and `torch.rand`, as dummy inputs have them.
_NOISE = ((0.0, 1.0), (0.5, 0.2887))
_NOISE_TOLERANCE = 0.08


class _Difference(NamedTuple):
    message: str
    is_beyond_doubt: bool = False  # even beside an evaluation that is like training


class _Inputs(NamedTuple):
    """What one line evaluates on, in the first step in which it does."""

    evaluation: Evaluation
    events: list[SamplesEvent]


@rule(
    "evaluation-prepared-differently",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.forward, needs.samples],
    silence_needs=[needs.sample_hashes],
    also_reads=[Probe.EVALUATION],
)
@merge_across_shards
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """An evaluation's inputs have another scale, range or channel order than the training's.

    **Why it matters.** The model is judged on inputs of a kind that it has never seen, so the
    result says little about it. Smaller differences are reported if both datasets store like
    values, since they can then only come from the transforms.

    ```python
    train_transform = Compose([RandomCrop(32), ToTensor(), Normalize(mean, std)])
    val_transform = ToTensor()
    ```

    **Fix.** Share one function for all that is not augmentation, with the training's statistics.

    **Not reported.** What augmentation, a trend or a curriculum explains, rollouts and sampling,
    dummy inputs, and a test on shifted data beside an evaluation that is like training.
    """
    differing = []
    alike: list[Evaluation] = []
    for inputs in _inputs_by_line(rank):
        evaluated = distribution_of(inputs.events)
        if evaluated is None or not _are_data(inputs, evaluated):
            continue
        difference = _difference_from_training(inputs, evaluated)
        if difference:
            differing.append((inputs.evaluation, difference))
        else:
            alike.append(inputs.evaluation)

    for evaluation, difference in differing:
        is_beside_normal = any(_is_beside(evaluation, other) for other in alike)
        if difference.is_beyond_doubt or not is_beside_normal:
            yield Fault(
                step=evaluation.step,
                ranks=[rank.number],
                message=f"{evaluation.first.subject} is evaluated on {difference.message}.",
                sites=evaluation_sites(rank, evaluation),
                remedy="Prepare its inputs as the training's, and with the same statistics.",
            )
            return


def _inputs_by_line(rank: Rank) -> list[_Inputs]:
    """Return each evaluation's first run. Without a loader, a line's calls on slices are one."""
    found: dict[Hashable, _Inputs] = {}
    for evaluation in recorded_evaluations(rank):
        events = evaluation.inputs()
        key: Hashable = evaluation.series
        if not evaluation.loader_pass and events:
            key = (evaluation.first.stack, events[0].details.get("view", [0])[0])
        first = found.setdefault((evaluation.training, key), _Inputs(evaluation, []))
        if first.evaluation.step == evaluation.step:
            first.events.extend(events)
    return list(found.values())


def _are_data(inputs: _Inputs, evaluated: Distribution) -> bool:
    details = inputs.events[0].details
    if evaluated.samples < _MIN_SAMPLES:
        return False
    if _is_given_batch(inputs.evaluation):
        return True
    if _is_noise(evaluated):
        return False
    if inputs.evaluation.loader_pass:
        return True
    is_iterative = len(inputs.events) > _MAX_CALLS_WITHOUT_LOADER and "view" not in details
    return not is_iterative and details["elements"] >= _MIN_ELEMENTS


def _is_noise(evaluated: Distribution) -> bool:
    for mean, deviation in _NOISE:
        distance = max(abs(evaluated.mean - mean), abs(evaluated.deviation - deviation))
        if distance < _NOISE_TOLERANCE * deviation:
            return True
    return False


def _is_given_batch(evaluation: Evaluation) -> bool:
    """Return whether the model gets a tensor of the loader's batch as it is."""
    if evaluation.loader_pass is None:
        return False
    inputs = list(evaluation.first.hashes(Role.INPUT).values())
    batch = evaluation.loader_pass.batches[0].event
    return any(value in inputs[:1] for value in batch.hashes(Role.BATCH).values())


def _is_beside(evaluation: Evaluation, other: Evaluation) -> bool:
    """Return whether `other` runs as well. A last test does not excuse the validations before."""
    last_trained = evaluation.training.forwards[-1].step
    return other.step <= last_trained or evaluation.step > last_trained


def _difference_from_training(inputs: _Inputs, evaluated: Distribution) -> _Difference | None:
    """Return how inputs differ from all that training has had: at each line, and of late."""
    evaluation = inputs.evaluation
    dimensions = len(inputs.events[0].details["shape"])
    trained = []
    by_line: dict[Hashable, list[SamplesEvent]] = {}
    for event in evaluation.training.inputs(module_key(evaluation.first)):
        is_measured = bool(event.readings_of(Role.SAMPLE_STATISTICS))
        if (
            is_measured
            and event.step < evaluation.step
            and len(event.details["shape"]) == dimensions
        ):
            assert event.parent is not None
            trained.append(event)
            by_line.setdefault(event.parent.stack, []).append(event)

    stores_like_values = _stores_like_values(evaluation)
    latest = distribution_of(trained[-_LATEST_CALLS:])
    if latest is None or _has_moved_since(trained[-1], evaluation):
        return None
    # These few samples only have to agree, so they are not held to their own standard error.
    latest = latest._replace(samples=max(latest.samples, evaluated.samples))
    found = None
    for distribution in [latest, *map(distribution_of, by_line.values())]:
        if distribution is None:
            return None
        found = _difference(distribution, evaluated, stores_like_values)
        if found is None:
            return None
    return found


def _has_moved_since(measured: SamplesEvent, evaluation: Evaluation) -> bool:
    """Return whether training's inputs changed in magnitude after their last statistics."""
    assert measured.parent is not None
    last = measured.parent
    for forward in between(evaluation.training.forwards, last.seq, evaluation.first.seq)[::-1]:
        if forward.stack == last.stack:
            smaller, larger = sorted([magnitude(last, Role.INPUT), magnitude(forward, Role.INPUT)])
            return larger > _MAX_UNMEASURED_CHANGE * smaller
    return False


def _stores_like_values(evaluation: Evaluation) -> bool:
    ours = distribution_of(evaluation.stored())
    theirs = distribution_of(evaluation.training.stored())
    if ours is None or theirs is None or scale_ratio(ours, theirs) > _MAX_SCALE_OF_STORED_DATA:
        return False
    return max([shift(ours, theirs), *channel_shifts(theirs, ours)]) <= _MAX_SHIFT_OF_STORED_DATA


def _difference(
    trained: Distribution, evaluated: Distribution, stores_like_values: bool
) -> _Difference | None:
    compared = f"inputs with {evaluated}, but was trained on {trained}"
    scale = scale_ratio(trained, evaluated)
    if scale >= _MIN_SCALE_OF_ANOTHER_UNIT or _is_normalised_on_one_side(trained, evaluated):
        return _Difference(compared, is_beyond_doubt=not _is_noise(evaluated))
    if moved := moved_channels(trained, evaluated):
        ours, theirs = next(iter(moved.items()))
        return _Difference(
            f"inputs whose channels or features are in another order: number {ours} has the mean "
            f"and spread that number {theirs} has in training"
        )

    limits = _limits(trained, evaluated, stores_like_values)
    if scale >= limits.scale or shift(trained, evaluated) >= limits.shift:
        return _Difference(compared)
    for channel, channel_shift in enumerate(channel_shifts(trained, evaluated)):
        if channel_shift >= limits.channel_shift:
            return _Difference(
                f"inputs whose channel or feature {channel} has mean "
                f"{evaluated.channel_means[channel]:.3g}, but was trained on "
                f"{trained.channel_means[channel]:.3g}"
            )
    return None


def _limits(trained: Distribution, evaluated: Distribution, stores_like_values: bool) -> _Limits:
    """Return the smallest differences that neither the data nor an augmentation explains."""
    if shape_distance(trained, evaluated) > _MAX_SHAPE_DISTANCE:
        return _FOR_LIKE_DATA_OF_ANOTHER_SHAPE if stores_like_values else _FOR_ANY_DATA
    if stores_like_values:
        limits = _FOR_LIKE_DATA
    elif trained.deviation_within >= _MIN_SHARE_WITHIN_SAMPLES * trained.deviation:
        limits = _FOR_DATA_WITHOUT_TREND
    else:
        return _FOR_ANY_DATA
    if _is_multiple(trained, evaluated):
        return limits._replace(scale=_MIN_FACTOR)
    if trained.deviation > evaluated.deviation and not stores_like_values:
        return limits._replace(scale=_FOR_ANY_DATA.scale)  # training may add noise
    return limits


def _is_multiple(one: Distribution, other: Distribution) -> bool:
    """Return whether the mean has changed as the spread has. Noise and mixing keep the mean."""
    offset = one.mean / one.deviation
    change = abs(other.mean / other.deviation - offset)
    return abs(offset) >= _MAX_SHIFT_FROM_ZERO and change <= _MAX_CHANGE_OF_OFFSET * abs(offset)


def _is_normalised_on_one_side(one: Distribution, other: Distribution) -> bool:
    """Return whether the values of one lie in [0, 1], and those of the other around 0."""
    narrow, wide = sorted((one, other), key=lambda distribution: distribution.deviation)
    return (
        0 <= narrow.least <= narrow.greatest <= 1
        and wide.low < 0
        and abs(wide.mean) <= _MAX_SHIFT_FROM_ZERO * wide.deviation
        and shift(one, other) >= _MIN_SHIFT_OF_ANOTHER_RANGE
        and scale_ratio(one, other) >= _MIN_SCALE_OF_ANOTHER_RANGE
    )
