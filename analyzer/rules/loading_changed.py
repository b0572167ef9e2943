"""Compares how each DataLoader samples, batches and augments with how a good run's does."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check.baseline.change import Change, baseline_rule
from ranktrace._analyzer.check.baseline.rank_pair import RankPair
from ranktrace._analyzer.check.baseline.source_hints import generates_its_own_data
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    loader_passes,
    sampler_declaration,
    training_passes,
)
from ranktrace._analyzer.training.rng import generators_drawn_in
from ranktrace._tracer.format.vocabulary import Kind

# Fewer sampler indices may be in order, or free of repeats, by chance.
_MIN_INDICES = 8
# Drawing n of N samples with replacement gives about n * n / (2 * N) repeats. Their absence means
# something only if this many are to be expected.
_MIN_EXPECTED_REPEATS = 8
# A sampler's padding repeats a few samples, so the share of distinct ones must be below this.
_MIN_DISTINCT_SHARE = 0.95
# Random transforms show in nearly every batch, so a few batches are enough.
_BATCHES_SEARCHED_FOR_DRAWS = 16

_SHUFFLES = "shuffles"

_Loader = list[LoaderPass]  # all passes over one DataLoader


class _LoaderChange(NamedTuple):
    aspect: str
    step: int
    description: str  # continues "This training loader ..."


def _loaders_in_both(pair: RankPair) -> str | None:
    if loader_passes(pair.current.rank) and loader_passes(pair.good.rank):
        return None
    return "the run or the good run uses no DataLoader"


@baseline_rule(
    "loading-changed",
    Category.DATA,
    needs=[_loaders_in_both],
    explained_by=["data", "calls-changed"],
)
def check(pair: RankPair) -> Iterator[Change]:
    """A loader samples, batches or augments in another way than in the good run.

    This covers shuffling, repeated samples, the batch size, the share of the dataset in an epoch,
    random transforms, and evaluation on the training set.

    **Why it matters.** Sorted batches, skipped samples and lost augmentation cost accuracy. A
    validation that is augmented, cut short or made on the training set reports the wrong one.

    **Fix.** Build the loader and its dataset as the good run does.

    **Not reported.** Another dataset or size of it, unless the program makes its data itself from
    the same seed and numbers. Another batch size on other ranks. Random transforms inside workers.
    """
    for purpose in ("training", "evaluation"):
        for loader, good_loader in _paired_loaders(pair, is_training=purpose == "training"):
            first_pass = loader[0]
            for change in _compare_loaders(pair, loader, good_loader):
                yield Change(
                    topic=f"{purpose} {change.aspect}",
                    step=change.step,
                    message=f"This {purpose} loader {change.description}.",
                    sites=site(sampler_declaration(pair.current.rank, first_pass.loader))
                    + site(first_pass.batches[0].event)
                    + pair.call_sites(change.step, Kind.FORWARD),
                    remedy="Build the loader and its dataset, and use it, as the good run does.",
                )


def _paired_loaders(pair: RankPair, is_training: bool) -> list[tuple[_Loader, _Loader]]:
    loaders = _used_loaders(pair.current.rank, is_training)
    good_loaders = _used_loaders(pair.good.rank, is_training)
    pairs = list(zip(loaders, good_loaders, strict=False))
    # Programs that build a loader for each epoch have more of them in a longer run.
    return pairs if len(loaders) == len(good_loaders) else pairs[:1]


def _used_loaders(rank: Rank, is_training: bool) -> list[_Loader]:
    """Return the loaders that fed the training, or else those that fed only forward passes."""
    by_label: dict[str, _Loader] = defaultdict(list)
    for loader_pass in loader_passes(rank):
        if loader_pass.is_training != is_training:
            continue
        if is_training or any(batch.forwards for batch in loader_pass.batches):
            by_label[loader_pass.loader].append(loader_pass)
    return list(by_label.values())


def _compare_loaders(pair: RankPair, loader: _Loader, good: _Loader) -> Iterator[_LoaderChange]:
    yield from _changed_traits(pair, loader, good)
    if pair.runs.same_layout:
        changes = [
            _changed_batch_size(loader[0], good[0]),
            _changed_share_of_dataset(loader, good[0]),
            _changed_dataset_length(pair, loader[0], good[0]),
        ]
        yield from filter(None, changes)


def _changed_traits(pair: RankPair, loader: _Loader, good: _Loader) -> Iterator[_LoaderChange]:
    good_traits = _traits(pair.good.rank, good)
    for trait, holds in _traits(pair.current.rank, loader).items():
        if trait not in good_traits or holds == good_traits[trait]:
            continue
        if trait == _SHUFFLES and not loader[0].is_training:
            continue  # the order of evaluation is harmless
        if holds:
            description = f"{trait}, and that of the good run does not"
        else:
            description = f"no longer {trait}, as that of the good run does"
        yield _LoaderChange(trait, loader[0].start.step, description)


def _traits(rank: Rank, loader: _Loader) -> dict[str, bool]:
    """Return whether each trait holds for a loader, but for those that the trace cannot tell."""
    traits = {
        _SHUFFLES: _shuffles(loader[0]),
        "repeats samples within an epoch": _repeats_samples(loader[0]),
        "transforms its samples at random": _transforms_at_random(loader),
        "reads the training set": _evaluates_on_training_set(rank, loader[0]),
    }
    return {trait: holds for trait, holds in traits.items() if holds is not None}


def _shuffles(loader_pass: LoaderPass) -> bool | None:
    details = loader_pass.start.details
    if "shuffle" in details or details["sampler"] == "SequentialSampler":
        return bool(details.get("shuffle"))
    indices = loader_pass.known_indices
    if len(indices) < _MIN_INDICES:
        return None
    return indices != sorted(indices)


def _repeats_samples(loader_pass: LoaderPass) -> bool | None:
    indices = loader_pass.known_indices
    count = len(indices)
    dataset_length = loader_pass.start.details["length"] or 0
    if count < _MIN_INDICES or count * count < 2 * _MIN_EXPECTED_REPEATS * dataset_length:
        return None
    return len(set(indices)) < _MIN_DISTINCT_SHARE * count - 1


def _transforms_at_random(loader: _Loader) -> bool | None:
    details = loader[0].start.details
    # Workers draw where the trace cannot see, and a sampler with replacement draws as it goes.
    if details["workers"] or details.get("replacement"):
        return None
    batches = []
    for loader_pass in loader:
        batches += loader_pass.batches[1:]  # the first batch draws for the shuffle
    if not batches:
        return None
    return any(generators_drawn_in(batch.event) for batch in batches[:_BATCHES_SEARCHED_FOR_DRAWS])


def _evaluates_on_training_set(rank: Rank, loader_pass: LoaderPass) -> bool | None:
    dataset = loader_pass.dataset_number
    training_sets = {each.dataset_number for each in training_passes(rank)}
    if loader_pass.is_training or not dataset or None in training_sets:
        return None
    return dataset in training_sets


def _batch_size(loader_pass: LoaderPass) -> int:
    """Return the size of the largest batch, or 0 if it is unknown."""
    return max(batch.samples or 0 for batch in loader_pass.batches)


def _has_fixed_batch_size(loader_pass: LoaderPass) -> bool:
    """Return whether there are several batches, and all but the last have the same size."""
    return len({batch.samples for batch in loader_pass.batches[:-1]}) == 1


def _changed_batch_size(current: LoaderPass, good: LoaderPass) -> _LoaderChange | None:
    if not current.is_training:
        return None
    if not _has_fixed_batch_size(current) or not _has_fixed_batch_size(good):
        return None
    size = _batch_size(current)
    good_size = _batch_size(good)
    if not size or not good_size or size == good_size:
        return None
    description = f"gives batches of {size}, and that of the good run of {good_size}"
    return _LoaderChange("size", current.start.step, description)


def _changed_share_of_dataset(loader: _Loader, good: LoaderPass) -> _LoaderChange | None:
    """Compare the share of the dataset that the first epoch of each run goes through."""
    current = loader[0]
    # The last pass of a run may be cut short by the end of the run.
    has_ended = current.is_exhausted or len(loader) > 1
    is_good_complete = good.is_exhausted or good.samples == good.start.details["sampler_length"]
    if not has_ended or not is_good_complete:
        return None
    length = current.start.details["length"]
    good_length = good.start.details["length"]
    if not (length and good_length and current.samples and good.samples):
        return None
    tolerance = 0.0
    if length != good_length:  # then `drop_last` leaves out another remainder
        tolerance = max(_batch_size(current), _batch_size(good)) / min(length, good_length)
    if abs(current.samples / length - good.samples / good_length) <= tolerance:
        return None
    description = (
        f"gives {current.samples:,} of {length:,} samples in an epoch, and that of the good run "
        f"{good.samples:,} of {good_length:,}"
    )
    return _LoaderChange("share", current.batches[-1].event.step, description)


def _changed_dataset_length(
    pair: RankPair, current: LoaderPass, good: LoaderPass
) -> _LoaderChange | None:
    """Find a dataset of another length that the program makes from the same seed and numbers."""
    length = current.start.details["length"]
    good_length = good.start.details["length"]
    if not length or good_length is None or length == good_length:
        return None
    seed = pair.current.first_seed
    if seed is None or seed != pair.good.first_seed or not pair.runs.same_request:
        return None
    if not generates_its_own_data(pair.runs.current, current.start.details["dataset"]):
        return None
    description = (
        f"has {length:,} samples, and that of the good run {good_length:,}, although the program "
        "makes them from the same numbers"
    )
    return _LoaderChange("length", current.start.step, description)
