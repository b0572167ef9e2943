"""Sorts the samples that a rank recorded into those of trainings and those of evaluations.

An evaluation is a pass over a loader that is not trained on, or without a loader one forward pass.
It does not go by `eval()`, which programs forget. The recorder reads only the first calls at each
place in the program, so both are known in part.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, ForwardEvent, between
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site, site_and_caller
from ranktrace._analyzer.training.checkpoints import is_empty_optimizer_load
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    loader_passes,
    sampler_declaration,
)
from ranktrace._analyzer.training.forward_passes import ForwardPass
from ranktrace._tracer.format.event_details import CallOutcome, SamplesDetails
from ranktrace._tracer.format.vocabulary import Kind, Role, loader_key

SamplesEvent = Event[SamplesDetails, CallOutcome]
ModuleKey = tuple[str, str]  # a model's class, and the path of a module in it


@dataclass(eq=False)
class ModelTraining:
    """One model from its initialisation or its load on. A resume continues a training."""

    forwards: list[ForwardEvent] = field(default_factory=list)
    passes: list[LoaderPass] = field(default_factory=list)  # that fed it

    @cached_property
    def distinct_passes(self) -> list[LoaderPass]:
        """One pass for each loader and state of its data, since most epochs are like the first."""
        distinct: dict[Hashable, LoaderPass] = {}
        for each in self.passes:
            details = each.start.details
            data = (each.dataset_number, details["dataset"], details["length"])
            sampler = (details["sampler"], details["sampler_length"])
            distinct.setdefault((each.loader, data, sampler), each)
        return list(distinct.values())

    def inputs(self, module: ModuleKey) -> list[SamplesEvent]:
        """Return what was recorded of the samples that one of its modules was given."""
        return samples_of([call for call in self.forwards if module_key(call) == module])

    def stored(self) -> list[SamplesEvent]:
        """Return what was recorded of its batches' samples, as their datasets store them."""
        batches: list[Event] = []
        for loader_pass in self.passes:
            batches += [batch.event for batch in loader_pass.batches]
        return samples_of(batches)


@dataclass(eq=False)
class Evaluation:
    """A use of a trained model from which it does not learn."""

    training: ModelTraining
    forwards: list[ForwardEvent]  # with a loader, the first on each batch
    loader_pass: LoaderPass | None
    # Equal for the repetitions of one evaluation in other steps.
    series: Hashable = None

    @property
    def first(self) -> ForwardEvent:
        return self.forwards[0]

    @property
    def step(self) -> int:
        return self.first.step

    def inputs(self) -> list[SamplesEvent]:
        """Return what was recorded of the samples that the model was given."""
        return samples_of(self.forwards)

    def stored(self) -> list[SamplesEvent]:
        """Return what was recorded of the samples as their dataset stores them."""
        if self.loader_pass is None:
            return []
        return samples_of([batch.event for batch in self.loader_pass.batches])


def module_key(forward: ForwardEvent) -> ModuleKey:
    """Return what a called module has in common with the same module of a copy of its model."""
    return forward.subject.partition("#")[0], forward.details["module"]


def samples_of(calls: list[Event]) -> list[SamplesEvent]:
    """Return the `samples` events of those batches or forward passes that have one."""
    found = []
    for call in calls:
        for child in call.children:
            if child.kind == Kind.SAMPLES:
                found.append(child)
    return found


def evaluation_sites(rank: Rank, evaluation: Evaluation) -> list[Site]:
    """Return the lines that choose an evaluation's data, and those that run it."""
    calls = site_and_caller(evaluation.first)
    loader_pass = evaluation.loader_pass
    if loader_pass is None:
        return calls + site(evaluation.training.forwards[0], "trained here")
    sites = site(sampler_declaration(rank, loader_pass.loader), "its loader") + calls[:1]
    for dataset in rank.of_kind(Kind.DATASET):
        if dataset.details["number"] == loader_pass.dataset_number:
            sites += site(dataset, "its dataset")
    return sites + calls[1:] + site(loader_pass.start)


@cached
def recorded_evaluations(rank: Rank) -> list[Evaluation]:
    """Return the evaluations after the first update whose samples were recorded, in order."""
    if not rank.of_kind(Kind.SAMPLES):
        return []
    trainings = _trainings(rank)
    found = [*_on_loaders(rank, trainings), *_without_loaders(rank, trainings)]
    found.sort(key=lambda evaluation: evaluation.first.seq)

    recorded = []
    earlier_in_step: Counter[Hashable] = Counter()
    for evaluation in found:
        data = loader_key(evaluation.loader_pass.start.details) if evaluation.loader_pass else ""
        place = (evaluation.first.stack, data)
        evaluation.series = (place, earlier_in_step[evaluation.step, place])
        earlier_in_step[evaluation.step, place] += 1
        is_recalibration = ForwardPass(evaluation.first).norm_layers_in_train_mode
        if not is_recalibration and (evaluation.inputs() or evaluation.stored()):
            recorded.append(evaluation)
    return recorded


def all_trainings(rank: Rank) -> list[ModelTraining]:
    """Return a rank's trainings, in the order in which they began."""
    return list(dict.fromkeys(_trainings(rank).of_forward.values()))


@cached
def _trainings(rank: Rank) -> "_Trainings":
    return _Trainings(rank)


class _Trainings:
    """Divides the forward passes that a backward pass follows among trainings."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.of_forward: dict[Event, ModelTraining] = {}
        self._by_model: dict[
            str, list[tuple[int, ModelTraining]]
        ] = {}  # with the seq where each begins
        self._by_module: dict[ModuleKey, list[ModelTraining]] = {}
        for forward in _learning_forwards(rank):
            training = self._training_of(forward)
            training.forwards.append(forward)
            self.of_forward[forward] = training
            of_module = self._by_module.setdefault(module_key(forward), [])
            if training not in of_module[-1:]:
                of_module[:] = [*(other for other in of_module if other is not training), training]
        for loader_pass in loader_passes(rank):
            if loader_pass.is_training:
                self._add_pass(loader_pass)

    def evaluated_by(self, forward: ForwardEvent) -> ModelTraining | None:
        """Return the training whose result a forward pass uses, if it calls a trained module."""
        of_module = self._by_module.get(module_key(forward), [])
        if forward.subject not in self._by_model:
            # An average or a reloaded checkpoint. Among several folds it could be of any.
            is_clear = len(of_module) == 1 and of_module[0].forwards[0].step < forward.step
            return of_module[0] if is_clear else None
        for start, training in reversed(self._by_model[forward.subject]):
            if start < forward.seq:
                is_trained = training in of_module and training.forwards[0].step < forward.step
                return training if is_trained else None
        return None

    def _training_of(self, forward: ForwardEvent) -> ModelTraining:
        own = self._by_model.setdefault(forward.subject, [])
        if own and not self._restarts(own[-1][1].forwards[-1], forward):
            return own[-1][1]
        training = ModelTraining()
        alike = self._by_module.get(module_key(forward))
        if alike and self._resumes(alike[-1].forwards[-1], forward):
            training = alike[-1]
        own.append((forward.seq, training))
        return training

    def _restarts(self, earlier: ForwardEvent, later: ForwardEvent) -> bool:
        if earlier.step == later.step:
            return False
        steps = self._rank.steps
        if steps[earlier.step].segment != steps[later.step].segment:
            return True
        loads = between(self._rank.of_kind(Kind.LOAD_STATE), earlier.seq, later.seq)
        return any(
            load.details["of"] == "module" and load.subject == later.subject for load in loads
        )

    def _resumes(self, earlier: ForwardEvent, later: ForwardEvent) -> bool:
        loads = between(self._rank.of_kind(Kind.LOAD_STATE), earlier.seq, later.seq)
        return any(
            load.details["of"] == "optimizer" and not is_empty_optimizer_load(load)
            for load in loads
        )

    def _add_pass(self, loader_pass: LoaderPass) -> None:
        for batch in loader_pass.batches:
            for forward in batch.forwards:
                training = self.of_forward.get(forward)
                if training and loader_pass not in training.passes[-2:]:
                    training.passes.append(loader_pass)


def _learning_forwards(rank: Rank) -> list[ForwardEvent]:
    """Return the forward passes of models that build a graph for a backward pass of their step."""
    last_use = {}  # by step. Gradients from `autograd.grad()` show no backward pass.
    for use in [*rank.of_kind(Kind.OPTIMIZER_STEP), *rank.of_kind(Kind.BACKWARD)]:
        last_use[use.step] = use.seq
    not_trained_on = set()
    for loader_pass in loader_passes(rank):
        if not loader_pass.is_training:
            for batch in loader_pass.batches:
                not_trained_on.update(batch.forwards[:1])

    candidates = []
    for forward in rank.of_kind(Kind.FORWARD):
        is_used = forward.details["grad"] and forward.seq < last_use.get(forward.step, -1)
        if forward.subject and is_used and forward not in not_trained_on:
            candidates.append(forward)
    # If a model is trained in train mode, a call in eval mode is a validation without no_grad().
    in_train_mode = {forward.subject for forward in candidates if forward.details["training"]}
    return [
        forward
        for forward in candidates
        if forward.details["training"] or forward.subject not in in_train_mode
    ]


def _on_loaders(rank: Rank, trainings: _Trainings) -> Iterator[Evaluation]:
    for loader_pass in loader_passes(rank):
        if loader_pass.is_training:
            continue
        evaluation = None
        for batch in loader_pass.batches:
            for forward in batch.forwards:
                if evaluation and forward.stack == evaluation.first.stack:
                    evaluation.forwards.append(forward)
                    break
                if evaluation or forward in trainings.of_forward:
                    continue
                if training := trainings.evaluated_by(forward):
                    evaluation = Evaluation(training, [forward], loader_pass)
                    break
        if evaluation:
            yield evaluation


def _without_loaders(rank: Rank, trainings: _Trainings) -> Iterator[Evaluation]:
    on_loaders: set[Event] = set()
    for loader_pass in loader_passes(rank):
        if not loader_pass.is_training:
            on_loaders |= _forwards_on(loader_pass)
    candidates = []
    inputs_at: dict[tuple[Hashable, int], tuple[int, ...]] = {}  # by stack and step
    for samples in rank.of_kind(Kind.SAMPLES):
        call = samples.parent
        if call and call.kind == Kind.FORWARD and call not in trainings.of_forward:
            inputs_at.setdefault((call.stack, call.step), call.rollups(Role.INPUT))
            if call not in on_loaders:
                candidates.append(call)

    # Targets and rollouts are computed in step after step, on new inputs each time.
    serves_training = set()
    for (stack, step), inputs in inputs_at.items():
        if inputs_at.get((stack, step + 1), inputs) != inputs:
            serves_training.add(stack)
    for call in candidates:
        training = trainings.evaluated_by(call)
        if training and call.stack not in serves_training and not _has_training_inputs(rank, call):
            yield Evaluation(training, [call], None)


def _forwards_on(loader_pass: LoaderPass) -> set[Event]:
    """Return the passes on a loader's batches. Calls on other data are listed under its last."""
    forwards: set[Event] = set()
    for batch in loader_pass.batches[:-1]:
        forwards.update(batch.forwards)
    if loader_pass.batches:
        last = loader_pass.batches[-1].forwards
        stacks = {forward.stack for forward in [*forwards, *last[:1]]}
        forwards.update(forward for forward in last if forward.stack in stacks)
    return forwards


def _has_training_inputs(rank: Rank, call: ForwardEvent) -> bool:
    """Return whether a call repeats a training pass next to it, as on a transductive graph."""
    inputs = call.rollups(Role.INPUT)
    for step in rank.steps[call.step - 1 : call.step + 1]:
        for other in step.of_kind(Kind.FORWARD):
            learns = other.details["grad"] and other.details["training"]
            if learns and other is not call and other.rollups(Role.INPUT) == inputs:
                return True
    return False
