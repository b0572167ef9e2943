"""Lists and loads a rank's whole tensors: those of `--keep`, of snapshots and of the black box.

Each is matched with the event at which it was read, and is checked against its recorded hash.
export/tensor_query.py finds one by the name that a user gives.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    """A tensor, or a rank's shard of it, whose elements are stored."""

    rank: int
    event: Event
    role: str
    model: str  # what every rank calls it
    file: TensorFile
    entry: dict[str, Any]  # in the file's index, which docs/format.md describes

    @property
    def name(self) -> str:
        return full_tensor_name(self.event, self.role, self.entry["name"])

    def load(self, rank: Rank) -> np.ndarray:
        """Return the elements. bfloat16 becomes float32."""
        if "dataset" not in self.entry:
            raise TraceError(
                f"{self.name} is sparse or quantised; its parts are in {self.file.path}"
            )
        stored = load_verified(rank, self.file, self.entry, self._recorded_hash())
        return as_numbers(stored, self.entry["layout"]["dtype"])

    def _recorded_hash(self) -> int | None:
        """None for a snapshot's tensors, which have no fingerprints, and if it was dropped."""
        for reading in reversed(self.event.readings_of(self.role, self.entry["owner"])):
            if tensor := reading.tensors().get(self.entry["name"]):
                return tensor.hash
        return None


def load_verified(
    rank: Rank, file: TensorFile, entry: dict[str, Any], recorded_hash: int | None
) -> np.ndarray:
    """Return a tensor as it is stored.

    Damage raises `Unreadable`, and is among the run's warnings from then on.
    """
    # The rank may have been compacted since its files were listed.
    file = file._replace(path=tensors_folder(rank.file.path) / file.path.name)
    try:
        values = file.load(entry["dataset"])
        if recorded_hash is not None and hash_of(values) != recorded_hash:
            raise Unreadable(
                f"{entry['name']} in {file.path} does not match its hash in the trace: the file "
                "is damaged or another run's, or the tensor was changed before it was stored"
            )
    except Unreadable as error:
        rank.damaged_tensors.add(str(error))
        raise
    return values


@cached
def kept_tensors_of(rank: Rank) -> list[KeptTensor]:
    """Return a rank's whole tensors in order of time, and each once.

    The black box may repeat a batch that was kept.
    """
    events = {event.seq: event for event in rank.events}
    found = {}
    for file in tensor_files_of(rank):
        try:
            entries = list(_indexed_tensors(file))
        except Unreadable as error:
            rank.damaged_tensors.add(str(error))
            continue
        for seq, role, entry in entries:
            if seq in events:
                model = rank.shared_name(entry["owner"])
                kept = KeptTensor(rank.number, events[seq], role, model, file, entry)
                found[seq, role, model, entry["name"]] = kept
    return sorted(found.values(), key=lambda kept: kept.event.position(kept.role))


def _indexed_tensors(file: TensorFile) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Yield each tensor's event, role and entry. Each purpose arranges its index differently."""
    index = file.read_index()
    if file.purpose == TensorFilePurpose.KEPT:
        for entry in index["tensors"]:
            yield entry["event"], entry["role"], entry
    elif file.purpose == TensorFilePurpose.SNAPSHOT:
        for entry in index["weights"]:
            yield index["event"], str(Role.WEIGHT), entry
        for entry in index["buffers"]:
            yield index["event"], str(Role.BUFFER), entry
    else:
        for batch in index["batches"]:
            for entry in batch["tensors"]:
                yield batch["event"], batch["role"], entry


_MOST_STEP_RANGES = 8  # in a message


@dataclass(frozen=True)
class TensorQuery:
    """Which tensor the user means."""

    name: str
    step: int
    role: str | None = None  # None: the first that the tensor has in the step
    model: str | None = None  # its label, or the program's variable for it
    index: int = 0  # among those in the step, as with micro-batches


def load_tensor(run: Run, query: TensorQuery, rank: int | None = None) -> np.ndarray:
    """Return one rank's own piece of a tensor, or without `rank` the whole tensor.

    That is the lowest rank's copy, or all ranks' shards put together.
    """
    run.require_step(query.step)
    ranks = list(run.ranks.values()) if rank is None else [run.rank(rank)]
    first = _first_piece(ranks, query)
    layout = first.entry["layout"]
    is_shard = layout.get("whole_shape", layout["shape"]) != layout["shape"]
    if rank is not None or not is_shard:
        return first.load(run.ranks[first.rank])
    same_role = replace(query, role=first.role)
    pieces = [first]
    for other in ranks:
        if other.number > first.rank:
            matches = _matches(other, same_role)
            if matches:
                pieces.append(_choose(matches, same_role))
    return _assemble(run, pieces)


def _first_piece(ranks: Sequence[Rank], query: TensorQuery) -> KeptTensor:
    for rank in ranks:
        if matches := _matches(rank, query):
            return _choose(matches, query)
    damage: set[str] = set()
    for rank in ranks:
        damage |= rank.damaged_tensors
    raise TraceError(min(damage) if damage else _why_not_found(ranks, query))


def _with_the_name(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    """Return a rank's tensors with the query's name and model, of any step and role."""
    variables = model_variables(rank)
    found = []
    for kept in kept_tensors_of(rank):
        is_of_the_model = query.model in (None, kept.model, variables.get(kept.entry["owner"]))
        has_the_name = matches_tensor_name(query.name, kept.event, kept.role, kept.entry["name"])
        if has_the_name and is_of_the_model:
            found.append(kept)
    return found


def _matches(rank: Rank, query: TensorQuery) -> list[KeptTensor]:
    in_the_step = [kept for kept in _with_the_name(rank, query) if kept.event.step == query.step]
    if not in_the_step:
        return []
    role = query.role or in_the_step[0].role
    return [kept for kept in in_the_step if kept.role == role]


def _choose(matches: Sequence[KeptTensor], query: TensorQuery) -> KeptTensor:
    models = _distinct(kept.model for kept in matches)
    if len(models) > 1:
        raise TraceError(f"{some_of(models)} each have a {query.name}; choose with model=")
    names = _distinct(kept.name for kept in matches)
    if len(names) > 1:
        raise TraceError(f"{query.name} means {some_of(names)}; name one of them")
    if not -len(matches) <= query.index < len(matches):
        times = counted(len(matches), "time")
        raise TraceError(f"{query.name} was kept {times} in step {query.step}")
    return matches[query.index]


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _why_not_found(ranks: Sequence[Rank], query: TensorQuery) -> str:
    named: list[KeptTensor] = []
    all_names: set[str] = set()
    for rank in ranks:
        named += _with_the_name(rank, query)
        all_names.update(kept.name for kept in kept_tensors_of(rank))
    roles = sorted({kept.role for kept in named if kept.event.step == query.step})
    if roles:
        return f"{query.name} was not kept as {query.role}, but as {some_of(roles, len(roles))}"
    if named:
        steps = span_of({kept.event.step for kept in named}, "step", _MOST_STEP_RANGES)
        return f"{query.name} was kept in {steps}, and not in {query.step}"
    if all_names:
        owner = f" of {query.model}" if query.model else ""
        suggestion = suggest_tensor_name(query.name, all_names)
        return f"no tensor '{query.name}'{owner} was kept whole; {suggestion}"
    return "no tensor was kept whole; record with --keep, as in --keep weights,grads"


def _assemble(run: Run, pieces: Sequence[KeptTensor]) -> np.ndarray:
    incomplete = TraceError(
        f"the pieces of {pieces[0].name} do not make it whole; choose with rank="
    )
    shape = pieces[0].entry["layout"]["whole_shape"]
    # Before any memory is taken for a shape that a crafted file may claim.
    if sum(math.prod(piece.entry["layout"]["shape"]) for piece in pieces) < math.prod(shape):
        raise incomplete
    whole = np.empty(shape, pieces[0].load(run.ranks[pieces[0].rank]).dtype)
    is_filled = np.zeros(shape, bool)
    for piece in pieces:
        layout = piece.entry["layout"]
        values = piece.load(run.ranks[piece.rank])
        place = shard_view(whole, layout)
        filled_place = shard_view(is_filled, layout)
        if place is not None and filled_place is not None:
            place[...] = values
            filled_place[...] = True
    if not is_filled.all():
        raise incomplete
    return whole
