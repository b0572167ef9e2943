"""Tells which models and parameters of a good run are which of the run's."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.reading.reader import RecordedTensor, TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

Shapes = dict[str, tuple[int, ...]]  # of a model's whole parameters, in its order


@dataclass(frozen=True)
class ParameterMatch:
    """From the good run's names to the run's. Models go by the names that all ranks share."""

    models: dict[str, str]
    parameters: dict[TensorKey, TensorKey]


def first_readings(rank: Rank, *roles: Role) -> dict[TensorKey, tuple[RecordedTensor, Event]]:
    """Each tensor of these roles at its first reading, by the rank's own labels."""
    found: dict[TensorKey, tuple[RecordedTensor, Event]] = {}
    seen = set()
    for event in rank.events:
        for reading in event.readings if event.kind != Kind.EXIT else ():
            if reading.role in roles and (reading.slot, reading.count) not in seen:
                seen.add((reading.slot, reading.count))
                for name, tensor in reading.tensors().items():
                    found.setdefault((reading.owner, name), (tensor, event))
    return found


@cached
def first_weights(rank: Rank) -> dict[TensorKey, tuple[RecordedTensor, Event]]:
    return first_readings(rank, Role.WEIGHT, Role.UPDATED_WEIGHT)


def whole_shape(tensor: RecordedTensor) -> tuple[int, ...]:
    return tuple(tensor.layout.get("whole_shape", tensor.layout["shape"]))


@cached
def model_shapes(run: Run) -> dict[str, Shapes]:
    """Of all ranks together, since each may hold a stage or a slice."""
    models: dict[str, Shapes] = {}
    for rank in run.ranks.values():
        for (owner, name), (tensor, _) in first_weights(rank).items():
            models.setdefault(rank.shared_name(owner), {}).setdefault(name, whole_shape(tensor))
    return models


def match_models(run: Run, good: Run) -> ParameterMatch:
    """Raises TraceError if the two have no model in common."""
    ours, theirs = model_shapes(run), model_shapes(good)
    same_program = bool(_digests(run)) and _digests(run) == _digests(good)
    candidates = []
    for model, shapes in ours.items():
        for other, other_shapes in theirs.items():
            names = _paired_names(shapes, other_shapes)
            is_kin = _class_of(model) == _class_of(other) not in ("Sequential", "Linear")
            likeness = _likeness(shapes, other_shapes, names, is_kin or same_program)
            if likeness:
                candidates.append((-likeness, model != other, model, other, names))
    found = ParameterMatch({}, {})
    for *_, model, other, names in sorted(candidates, key=lambda each: each[:2]):
        if other not in found.models and model not in found.models.values():
            found.models[other] = model
            found.parameters.update({(other, a): (model, b) for a, b in names.items()})
    if ours and not found.models:
        raise TraceError(
            f"{good.path} is no good run for {run.path}: it has {_described(theirs)}, "
            f"which is unrelated to {_described(ours)}"
        )
    return found


def _paired_names(ours: Shapes, theirs: Shapes) -> dict[str, str]:
    """By name, and what a wrapper or a shifted index has renamed by its shape and place."""
    if ours.keys() != theirs.keys() and list(ours.values()) == list(theirs.values()):
        return dict(zip(theirs, ours, strict=True))
    names = {name: name for name in theirs if name in ours and len(ours[name]) == len(theirs[name])}
    left = [[name for name in shapes if name not in names] for shapes in (theirs, ours)]
    looks = [
        [(name.rpartition(".")[2], shapes[name]) for name in unpaired]
        for unpaired, shapes in zip(left, (theirs, ours), strict=True)
    ]
    for a, b, size in SequenceMatcher(
        None, looks[0], looks[1], autojunk=False
    ).get_matching_blocks():
        names.update(zip(left[0][a : a + size], left[1][b : b + size], strict=True))
    return names


def _likeness(ours: Shapes, theirs: Shapes, names: dict[str, str], is_kin: bool) -> float:
    """0 for unrelated models. Other data changes some sizes, and a trial has fewer layers."""
    alike = 0.0
    for other, name in names.items():
        if ours[name] == theirs[other]:
            alike += 1
        elif is_kin or any(a == b for a, b in zip(ours[name], theirs[other], strict=True)):
            alike += 0.5
    fewer, more = sorted([len(ours), len(theirs)])
    return alike / more if 2 * alike >= (fewer if is_kin else more) else 0.0


def _class_of(model: str) -> str:
    return model.partition("#")[0].removeprefix("FSDP")


def _digests(run: Run) -> set[str]:
    """Of the files that call the models."""
    forwards = (e for rank in run.ranks.values() for e in rank.of_kind(Kind.FORWARD)[:8])
    sources = (run.source(file) for file in {at.file for e in forwards for at in e.stack})
    return {source["sha256"] for source in sources if source and "sha256" in source}


def _described(models: dict[str, Shapes]) -> str:
    if not models:
        return "no model"
    name, shapes = max(models.items(), key=lambda item: len(item[1]))
    first, shape = next(iter(shapes.items()))
    return f"{name} ({counted(len(shapes), 'tensor')}, the first {first} {list(shape)})"
