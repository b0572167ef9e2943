"""Works out which models are copies of a trained model: a reference, a target network or an EMA.

A copy has parameters of the same shapes as its source, and no optimizer trains it. How its weights
follow the source's tells its kind. The trace sees a model's weights when the model is called, so a
copy that is never called is not found. Nor is a frozen one whose weights the source never had in a
call: it looks like a teacher with weights of its own, which is no copy.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.update_effects import trained_models
from ranktrace._tracer.format.reading.digests import Digest
from ranktrace._tracer.format.vocabulary import Kind, Role


class CopyKind(StrEnum):
    """How a copy's weights follow those of its source."""

    FROZEN = "frozen"  # in every call it has the same weights, as a reference policy has
    PERIODIC = "periodic"  # it is overwritten with the source's weights, as a target network is
    MOVING_AVERAGE = "moving average"  # it changes, to values that the source never had


class ModelCopy(NamedTuple):
    """A model that follows a trained one. Both are given by their labels."""

    model: str
    source: str
    kind: CopyKind


@dataclass
class _WeightHistory:
    """A hash of each state of a model's weights that the trace saw. A copy may use other names."""

    shapes: list[list[int]]
    first_hash: int
    hashes: set[int]


@cached
def model_copies(rank: Rank) -> dict[str, ModelCopy]:
    """Return the models that are copies of a trained model, by label."""
    trained = trained_models(rank)
    if all(model.subject in trained for model in rank.of_kind(Kind.MODEL)):
        return {}
    histories = _weight_histories(rank)
    sources = {model: history for model, history in histories.items() if model in trained}
    called = {forward.subject for forward in rank.of_kind(Kind.FORWARD)}
    copies = {}
    for model, history in histories.items():
        if model in trained or model not in called:
            continue
        if source := _source_of(history, sources):
            copies[model] = ModelCopy(model, source, _kind_of(history, sources[source]))
    return copies


def _source_of(copy: _WeightHistory, trained: dict[str, _WeightHistory]) -> str | None:
    alike = [model for model, history in trained.items() if history.shapes == copy.shapes]
    for model in alike:
        if copy.first_hash in trained[model].hashes:
            return model
    # An average that is first called late equals no state of its source. With several models of
    # its shape, as with twin critics, the trace cannot tell which one it follows.
    is_changing = len(copy.hashes) > 1
    return alike[0] if is_changing and len(alike) == 1 else None


def _kind_of(copy: _WeightHistory, source: _WeightHistory) -> CopyKind:
    if len(copy.hashes) == 1:
        return CopyKind.FROZEN
    if copy.hashes <= source.hashes:
        return CopyKind.PERIODIC
    return CopyKind.MOVING_AVERAGE


def _weight_histories(rank: Rank) -> dict[str, _WeightHistory]:
    histories: dict[str, _WeightHistory] = {}
    for event in [*rank.of_kind(Kind.FORWARD), *rank.of_kind(Kind.EXIT)]:
        for model, digests in _weights_by_model(event).items():
            weights_hash = hash(b"".join(digest.hashes.tobytes() for digest in digests))
            if model not in histories:
                histories[model] = _WeightHistory(_shapes_in(digests), weights_hash, set())
            histories[model].hashes.add(weights_hash)
    return histories


def _weights_by_model(event: Event) -> dict[str, list[Digest]]:
    digests: dict[str, list[Digest]] = {}
    for reading in event.readings_of(Role.WEIGHT):
        if reading.has_detail:
            digests.setdefault(reading.owner, []).append(reading.digest)
    return digests


def _shapes_in(digests: list[Digest]) -> list[list[int]]:
    shapes = []
    for digest in digests:
        shapes += [layout["shape"] for layout in digest.contents.layouts]
    return shapes
