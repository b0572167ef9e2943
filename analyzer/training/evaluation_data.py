"""Summarises a rank's trainings and evaluations for a comparison of their samples.

The summary holds no events, since a sample that one rank evaluates may be trained on by another.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cross_rank_summary, rank_summary
from ranktrace._analyzer.trace.events import Event, ForwardEvent
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site
from ranktrace._analyzer.training.data_loading import LoaderPass, loader_passes
from ranktrace._analyzer.training.sample_overlap import (
    ReadSamples,
    all_hashes,
    are_measurements,
    read_samples,
)
from ranktrace._analyzer.training.sample_uses import (
    Evaluation,
    ModelTraining,
    ModuleKey,
    SamplesEvent,
    all_trainings,
    evaluation_sites,
    module_key,
    recorded_evaluations,
    samples_of,
)
from ranktrace._tracer.format.locations import LibraryLocation
from ranktrace._tracer.format.vocabulary import Kind, Role, loader_key

# These go through a whole dataset, and do not depend on what the model has learned.
_PLAIN_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")
_SUBSET_SAMPLER = "SubsetRandomSampler"
# A sample of fewer real numbers is a point on a grid, and one of fewer whole numbers is an id.
_MIN_REAL_ELEMENTS = 4
_MIN_WHOLE_ELEMENTS = 2


class LoaderFacts(NamedTuple):
    """The loader of an evaluation."""

    is_exhausted: bool
    shards: int  # among how many ranks its sampler divides the dataset
    is_run_by_framework: bool
    has_training_dataset: bool  # the same object, all of which both loaders go through
    has_training_class: bool  # its dataset is of the class of the training's


class EvaluationData(NamedTuple):
    """One evaluation."""

    step: int
    series: Hashable
    model: str
    sites: list[Site]
    size: int  # in samples; without a loader, those of all calls from its line in its step
    inputs: list[ReadSamples]
    stored: list[ReadSamples]
    loader: LoaderFacts | None
    is_start_of_tensor: bool  # without a loader: it takes the first rows of a larger tensor
    runs_whole_model: bool  # as far as training's last call, and with an output like that one's


class TrainingData(NamedTuple):
    """One training, as seen from one of its modules, with the evaluations of that module."""

    module: ModuleKey
    first_step: int
    last_step: int
    inputs: list[ReadSamples]
    stored: list[ReadSamples]
    inputs_are_measurements: bool
    stored_are_measurements: bool
    stored_are_data: bool  # and not only labels, ids or file names
    input_widths_vary: bool  # as with padding, which may hide that two samples are equal
    inputs_are_whole_numbers: bool
    size: int | None  # of the training set, if loaders tell it
    recorded_of_one_epoch: int  # the most stored samples, with any duplicates
    is_shuffled: bool
    is_sharded: bool  # each rank's sampler takes a share of the same dataset
    # It may take up what an evaluation says of each sample: to weigh, choose or label samples.
    may_use_evaluations: bool
    evaluations: list[EvaluationData]


class TrainedReads(NamedTuple):
    """The samples of one training, as seen from one of its modules."""

    module: ModuleKey
    first_step: int
    inputs: list[ReadSamples]
    stored: list[ReadSamples]


@cross_rank_summary
def trained_samples(rank: Rank) -> list[TrainedReads]:
    """Return the samples of all of a rank's trainings, which other ranks may evaluate."""
    found = []
    for training in all_trainings(rank):
        stored = read_samples(training.stored())
        for module in dict.fromkeys(map(module_key, training.forwards)):
            inputs = read_samples(_identifying(training.inputs(module)))
            found.append(TrainedReads(module, training.forwards[0].step, inputs, stored))
    return found


@rank_summary
def evaluated_trainings(rank: Rank) -> list[TrainingData]:
    """Return the trainings of a rank that have a recorded evaluation."""
    grouped: dict[tuple[ModelTraining, ModuleKey], list[Evaluation]] = {}
    for evaluation in recorded_evaluations(rank):
        key = (evaluation.training, module_key(evaluation.first))
        grouped.setdefault(key, []).append(evaluation)
    return [_summarise(rank, *key, evaluations) for key, evaluations in grouped.items()]


@rank_summary
def unread_datasets(rank: Rank) -> list[int]:
    """Return the lengths of the datasets that were made and never loaded, nor any part of them."""
    loaded = {loader_pass.dataset_number for loader_pass in loader_passes(rank)}
    lengths = {loader_pass.start.details["length"] or 0 for loader_pass in loader_passes(rank)}
    datasets = [event.details for event in rank.of_kind(Kind.DATASET)]
    used = set(loaded)
    for dataset in datasets:
        if dataset["number"] in loaded:
            used.update(dataset["parts"])
    unread = []
    for dataset in datasets:
        length = dataset["length"]
        # One from which the others were copied has the length of one of them, or of all.
        if dataset["number"] not in used and length and length not in {*lengths, sum(lengths)}:
            unread.append(length)
    return unread


def _summarise(
    rank: Rank, training: ModelTraining, module: ModuleKey, evaluations: list[Evaluation]
) -> TrainingData:
    inputs = _identifying(training.inputs(module))
    stored = training.stored()
    loaders = [loader_pass.start.details for loader_pass in training.passes]
    shapes = {tuple(event.details["shape"]) for event in inputs}
    sizes: Counter[Hashable] = Counter()
    for evaluation in evaluations:
        shapes.update(tuple(event.details["shape"]) for event in evaluation.inputs())
    for step in {evaluation.step for evaluation in evaluations}:
        for forward in rank.steps[step].of_kind(Kind.FORWARD):
            sizes[step, forward.stack] += _row_count(forward)

    summaries = []
    for evaluation in evaluations:
        size = sizes[evaluation.step, evaluation.first.stack]
        summaries.append(_summarise_evaluation(rank, evaluation, size))
    return TrainingData(
        module=module,
        first_step=training.forwards[0].step,
        stored_are_data=any(each.details["elements"] >= _MIN_REAL_ELEMENTS for each in stored),
        last_step=training.forwards[-1].step,
        inputs=read_samples(inputs),
        stored=read_samples(stored),
        inputs_are_measurements=are_measurements(inputs),
        stored_are_measurements=are_measurements(stored),
        input_widths_vary=len(shapes) > 1,
        inputs_are_whole_numbers=not any(map(_has_real_numbers, inputs[:1])),
        size=_size_of(training.passes),
        recorded_of_one_epoch=max(map(_recorded_samples, training.passes), default=0),
        is_shuffled=all(
            each.get("shuffle") or each["sampler"] == _SUBSET_SAMPLER for each in loaders
        ),
        is_sharded=any(each.get("num_replicas", 1) > 1 for each in loaders),
        may_use_evaluations=_may_use_evaluations(training, stored),
        evaluations=summaries,
    )


def _summarise_evaluation(rank: Rank, evaluation: Evaluation, size: int) -> EvaluationData:
    inputs = evaluation.inputs()
    loader = None
    if evaluation.loader_pass:
        size = evaluation.loader_pass.samples or size
        loader = _loader_facts(evaluation.loader_pass, evaluation.training)
    view = inputs[0].details.get("view") if inputs else None
    return EvaluationData(
        step=evaluation.step,
        series=evaluation.series,
        model=evaluation.first.subject,
        sites=evaluation_sites(rank, evaluation),
        size=size,
        inputs=read_samples(_identifying(inputs)),
        stored=read_samples(evaluation.stored()),
        loader=loader,
        is_start_of_tensor=view is not None and view[1] == 0,
        runs_whole_model=_runs_whole_model(rank, evaluation),
    )


def _loader_facts(loader_pass: LoaderPass, training: ModelTraining) -> LoaderFacts:
    ours = loader_pass.start.details
    has_dataset = False
    has_class = False
    for other in training.distinct_passes:
        theirs = other.start.details
        has_class |= theirs["dataset"] == ours["dataset"]
        # Lists have no number, and are known by their length. One object may switch its split.
        is_same = other.dataset_number == loader_pass.dataset_number
        is_same &= other.has_similar_dataset(loader_pass)
        are_plain = ours["sampler"] in _PLAIN_SAMPLERS and theirs["sampler"] in _PLAIN_SAMPLERS
        has_dataset |= is_same and (are_plain or other.loader == loader_pass.loader)
    stack = loader_pass.start.stack
    return LoaderFacts(
        is_exhausted=loader_pass.is_exhausted,
        shards=ours.get("num_replicas", 1),
        is_run_by_framework=bool(stack) and isinstance(stack[0], LibraryLocation),
        has_training_dataset=has_dataset,
        has_training_class=has_class,
    )


def _identifying(events: list[SamplesEvent]) -> list[SamplesEvent]:
    """Return the inputs whose rows are large enough to be samples."""
    kept = []
    for event in events:
        least = _MIN_REAL_ELEMENTS if _has_real_numbers(event) else _MIN_WHOLE_ELEMENTS
        if event.details["elements"] >= least:
            kept.append(event)
    return kept


def _has_real_numbers(event: SamplesEvent) -> bool:
    assert event.parent is not None
    for digest in event.parent.digests(Role.INPUT):
        for layout in digest.contents.layouts:
            if "float" in layout["dtype"] and layout["shape"][1:] == event.details["shape"]:
                return True
    return False


def _size_of(passes: list[LoaderPass]) -> int | None:
    sizes = {}
    for loader_pass in passes:
        details = loader_pass.start.details
        size = details["length"]
        if details["sampler"] == _SUBSET_SAMPLER:
            size = details["sampler_length"]
        if not size:
            return None
        sizes[loader_key(details)] = size
    return sum(sizes.values()) or None


def _recorded_samples(loader_pass: LoaderPass) -> int:
    """Return how many of a pass's stored samples were hashed, or 0 if it may repeat indices."""
    details = loader_pass.start.details
    if details["sampler"] not in (*_PLAIN_SAMPLERS, _SUBSET_SAMPLER) or details.get("replacement"):
        return 0
    events = samples_of([batch.event for batch in loader_pass.batches])
    return len(all_hashes(read_samples(events)))


def _may_use_evaluations(training: ModelTraining, stored: list[SamplesEvent]) -> bool:
    loaders = [loader_pass.start.details for loader_pass in training.passes]
    if len({each.get("dataset_number") for each in loaders}) > 1:
        return True
    if any(each["sampler"] not in (*_PLAIN_SAMPLERS, _SUBSET_SAMPLER) for each in loaders):
        return True
    return any(event.details.get("indexed") for event in stored)


def _runs_whole_model(rank: Rank, evaluation: Evaluation) -> bool:
    """Return False for a pass that stops at features, or that asks for another output."""
    trained = evaluation.training.forwards
    last_trained = trained[bisect_right(trained, trained[0].step, key=lambda call: call.step) - 1]
    for call in rank.steps[evaluation.step].of_kind(Kind.FORWARD):
        is_same_module = module_key(call) == module_key(last_trained)
        if is_same_module and call.seq >= evaluation.first.seq:
            return _output_width(call) == _output_width(last_trained)
    return False


def _output_width(forward: ForwardEvent) -> list[int]:
    return _first_shape(forward, Role.OUTPUT)[1:][-1:]


def _row_count(forward: ForwardEvent) -> int:
    return sum(_first_shape(forward, Role.INPUT)[:1])


def _first_shape(call: Event, role: Role) -> list[int]:
    for digest in call.digests(role):
        for layout in digest.contents.layouts:
            return list(layout["shape"])
    return []
