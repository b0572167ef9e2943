"""Whole tensors: those that `--keep` stored, and those of snapshots and the black box."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._analyzer.trace.tensor_names import (
    full_tensor_name,
    matches_tensor_name,
    suggest_tensor_name,
)
from ranktrace._analyzer.training.models import model_variables
from ranktrace._analyzer.words import counted, some_of, span_of
from ranktrace._tracer.format.dtypes import as_numbers
from ranktrace._tracer.format.errors import TraceError, Unreadable
from ranktrace._tracer.format.hashing import hash_of
from ranktrace._tracer.format.run_folder import tensors_folder
from ranktrace._tracer.format.tensor import shard_view
from ranktrace._tracer.format.tensor_files import TensorFile, TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Role


class KeptTensor(NamedTuple):
    rank: int
    event: Event
    role: str
    model: str
    bundle: TensorFile
    entry: dict[str, Any]  # docs/format.md describes it

    @property
    def name(self) -> str:
        return full_tensor_name(self.event, self.role, self.entry["name"])

    def load(self, rank: Rank) -> np.ndarray:
        if "dataset" not in self.entry:
            raise TraceError(
                f"{self.name} is sparse or quantised; its parts are in {self.bundle.path}"
            )
        stored = load_verified(rank, self.bundle, self.entry, self._recorded_hash())
        return as_numbers(stored, self.entry["layout"]["dtype"])

    def _recorded_hash(self) -> int | None:
        """None for a snapshot's tensors, which have no fingerprints, and if it was dropped."""
        for reading in reversed(self.event.readings):
            is_its = (reading.role, reading.owner) == (self.role, self.entry["owner"])
            if is_its and (tensor := reading.tensors().get(self.entry["name"])):
                return tensor.hash
        return None


def load_verified(
    rank: Rank, bundle: TensorFile, entry: dict[str, Any], recorded_hash: int | None
) -> np.ndarray:
    """As it is stored. Damage raises `Unreadable`, and is among the run's warnings from then on."""
    # The rank may have been compacted since its files were listed.
    bundle = bundle._replace(path=tensors_folder(rank.file.path) / bundle.path.name)
    try:
        values = bundle.load(entry["dataset"])
        if recorded_hash is not None and hash_of(values) != recorded_hash:
            raise Unreadable(
                f"{entry['name']} in {bundle.path} does not match its hash in the trace: the file "
                "is damaged or another run's, or the tensor was changed before it was stored"
            )
    except Unreadable as error:
        rank.damaged_tensors.add(str(error))
        raise
    return values


@cached
def kept_tensors_of(rank: Rank) -> list[KeptTensor]:
    """In order of time, and each once, although the black box may repeat a kept batch."""
    events, found = {event.seq: event for event in rank.events}, {}
    for bundle in tensor_files_of(rank):
        try:
            entries = list(_entries(bundle))
        except Unreadable as error:
            rank.damaged_tensors.add(str(error))
            continue
        for seq, role, entry in entries:
            if seq in events:
                model = rank.shared_name(entry["owner"])
                kept = KeptTensor(rank.number, events[seq], role, model, bundle, entry)
                found[seq, role, model, entry["name"]] = kept
    return sorted(found.values(), key=lambda each: each.event.position(each.role))


def _entries(bundle: TensorFile) -> Iterator[tuple[int, str, dict[str, Any]]]:
    index = bundle.read_index()
    if bundle.purpose == TensorFilePurpose.KEPT:
        yield from ((each["event"], each["role"], each) for each in index["tensors"])
    elif bundle.purpose == TensorFilePurpose.SNAPSHOT:
        for key, role in (("weights", Role.WEIGHT), ("buffers", Role.BUFFER)):
            yield from ((index["event"], str(role), each) for each in index[key])
    else:
        for batch in index["batches"]:
            yield from ((batch["event"], batch["role"], each) for each in batch["tensors"])


class TensorQuery(NamedTuple):
    name: str
    step: int
    role: str | None = None  # None: the first that the tensor has in the step
    model: str | None = None
    index: int = 0  # type: ignore[assignment]  # of those in the step, as with micro-batches


def load_tensor(run: Run, query: TensorQuery, rank: int | None = None) -> np.ndarray:
    """A rank's own piece. Without `rank`, the lowest one's, and shards are put together."""
    run.require_step(query.step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    matches = (found for each in ranks if (found := _matching(each, query)))
    if not (first := next(matches, None)):
        damage = sorted(each for rank in ranks for each in rank.damaged_tensors)
        raise TraceError(damage[0] if damage else _why_not(ranks, query))
    piece = _chosen(first, query)
    layout = piece.entry["layout"]
    if rank is not None or layout.get("whole_shape", layout["shape"]) == layout["shape"]:
        return piece.load(run.ranks[piece.rank])
    same = query._replace(role=piece.role)
    others = (_matching(each, same) for each in ranks if each.number > piece.rank)
    return _whole(run, [piece, *(_chosen(found, same) for found in others if found)])


def _matching(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    named = [each for each in _named(rank, query) if each.event.step == query.step]
    role = query.role or next((each.role for each in named), None)
    return [each for each in named if each.role == role]


def _named(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    variable_of = model_variables(rank)
    return [
        each
        for each in kept_tensors_of(rank)
        if matches_tensor_name(query.name, each.event, each.role, each.entry["name"])
        and query.model in (None, each.model, variable_of.get(each.entry["owner"]))
    ]


def _chosen(found: Sequence[KeptTensor], query: TensorQuery) -> KeptTensor:
    if len(models := list(dict.fromkeys(each.model for each in found))) > 1:
        raise TraceError(f"{some_of(models)} each have a {query.name}; choose with model=")
    if len(names := list(dict.fromkeys(each.name for each in found))) > 1:
        raise TraceError(f"{query.name} means {some_of(names)}; name one of them")
    if not -len(found) <= query.index < len(found):
        times = counted(len(found), "time")
        raise TraceError(f"{query.name} was kept {times} in step {query.step}")
    return found[query.index]


def _why_not(ranks: Sequence[Rank], query: TensorQuery) -> str:
    named = [each for rank in ranks for each in _named(rank, query)]
    if roles := sorted({each.role for each in named if each.event.step == query.step}):
        return f"{query.name} was not kept as {query.role}, but as {some_of(roles, len(roles))}"
    if steps := {each.event.step for each in named}:
        return f"{query.name} was kept in {span_of(steps, 'step', 8)}, and not in {query.step}"
    if names := {each.name for rank in ranks for each in kept_tensors_of(rank)}:
        owner = f" of {query.model}" if query.model else ""
        return (
            f"no tensor '{query.name}'{owner} was kept whole; "
            f"{suggest_tensor_name(query.name, names)}"
        )
    return "no tensor was kept whole; record with --keep, as in --keep weights,grads"


def _whole(run: Run, pieces: Sequence[KeptTensor]) -> np.ndarray:
    shape = pieces[0].entry["layout"]["whole_shape"]
    if sum(math.prod(piece.entry["layout"]["shape"]) for piece in pieces) < math.prod(shape):
        raise _not_whole(pieces)
    dtype = pieces[0].load(run.ranks[pieces[0].rank]).dtype
    whole, filled = np.empty(shape, dtype), np.zeros(shape, bool)
    for piece in pieces:
        for array, values in ((whole, piece.load(run.ranks[piece.rank])), (filled, True)):
            if (place := shard_view(array, piece.entry["layout"])) is not None:
                place[...] = values
    if not filled.all():
        raise _not_whole(pieces)
    return whole


def _not_whole(pieces: Sequence[KeptTensor]) -> TraceError:
    return TraceError(f"the pieces of {pieces[0].name} do not make it whole; choose with rank=")
