"""Finds ranks that write different trained state to one path."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.own_parameters import differing_weights
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site_and_caller
from ranktrace._analyzer.training.resumes import MAX_RANKS_COMPARED, nonzero_hashes
from ranktrace._analyzer.words import some_of
from ranktrace._tracer.format.vocabulary import HIDDEN_KEY, Kind, Role

# The mistake is in the path, so it shows in a rank's first saves.
_SAVES_COMPARED = 32
_DISTRIBUTED_CHECKPOINT = "distributed checkpoint"


class _Target(NamedTuple):
    """Where and when something is saved."""

    step: int
    path: str
    host: str  # two hosts may each have a disk of their own; empty for a distributed checkpoint


class _Write(NamedTuple):
    seq: int
    contents: tuple[int, ...]


@rule(
    "ranks-overwrite-checkpoint",
    Category.CHECKPOINT,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.saves],
    silence_needs=[needs.update_values],
    explained_by=["replicas-diverged", "gradients-differ", "hyperparameters-differ"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks save different trained weights or optimizer states to the same path.

    **Why it matters.** Only the last writer's shard or experts survive. A distributed checkpoint
    takes plain tensors of the same name for replicas, and keeps one rank's.

    ```python
    torch.save(shard.state_dict(), "checkpoint.pt")  # on every rank
    ```

    **Fix.** Put the rank into the file's name, or gather the state and save it once. For a
    distributed checkpoint, use DTensors or give each rank's tensors names of their own.

    **Not reported.** Replicas that write the same weights, buffers and generator states that
    differ, ranks on different hosts, and state that is also saved to another file.
    """
    writes: dict[_Target, dict[int, _Write]] = {}
    for rank in run.ranks.values():
        for target, write in _writes(rank).items():
            writes.setdefault(target, {})[rank.number] = write
    for target in sorted(writes):
        (first, first_write), *others = writes[target].items()
        for number, write in others[:MAX_RANKS_COMPARED]:
            if write.contents == first_write.contents:
                continue
            rank, other = run.ranks[number], run.ranks[first]
            save = rank.event(target.step, write.seq)
            other_save = other.event(target.step, first_write.seq)
            if what := _lost_state(rank, save, other, other_save):
                yield Fault(
                    step=target.step,
                    ranks=sorted(writes[target]),
                    message=f"Ranks {first} and {number} save different values of {what} to "
                    f"{run.short_path(target.path)}, which keeps only one of them.",
                    sites=site_and_caller(save),
                    remedy=_remedy(save),
                )
                return


@cross_rank_summary
def _writes(rank: Rank) -> dict[_Target, _Write]:
    writes = {}
    for save in rank.of_kind(Kind.SAVE_TENSORS)[:_SAVES_COMPARED]:
        if save.details["path"]:
            host = "" if save.subject == _DISTRIBUTED_CHECKPOINT else rank.process.get("host", "")
            contents = save.rollups(Role.SAVED) + save.rollups(Role.OPTIMIZER_STATE)
            writes[_Target(save.step, save.details["path"], host)] = _Write(save.seq, contents)
    return writes


def _lost_state(rank: Rank, save: Event, other: Rank, other_save: Event) -> str | None:
    """Name what one rank's save has, and what is lost if the other rank's replaces it."""
    lost = _replaced(rank, save, other_save, Role.SAVED)
    weights = differing_weights(rank, other, save.step - 1)
    if names := names_of(key for key, tensor in weights.items() if tensor.hash in lost):
        return some_of(names)
    # The states of a distributed checkpoint are recorded without the names that it goes by.
    is_plain_file = save.subject != _DISTRIBUTED_CHECKPOINT
    if is_plain_file and _replaced(rank, save, other_save, Role.OPTIMIZER_STATE):
        return "the optimizer's state"
    return None


def _replaced(rank: Rank, save: Event, other_save: Event, role: Role) -> set[int]:
    """Return the hashes of a save's tensors that neither the other save nor another file has."""
    hashes = nonzero_hashes(save, role) - nonzero_hashes(other_save, role)
    if save.subject == _DISTRIBUTED_CHECKPOINT:
        names = set(names_of(other_save.hashes(role)))
        for tensor in save.tensors(role).values():
            is_namesake = tensor.name in names and HIDDEN_KEY not in tensor.name
            if "whole_shape" in tensor.layout or not is_namesake:
                hashes.discard(tensor.hash)
    for another in rank.steps[save.step].of_kind(Kind.SAVE_TENSORS):
        if another.details["path"] != save.details["path"]:
            hashes -= nonzero_hashes(another, role)
    return hashes


def _remedy(save: Event) -> str:
    if save.subject == _DISTRIBUTED_CHECKPOINT:
        return "Make these tensors DTensors, or give each rank's a name of its own."
    return "Put the rank into the file's name, or gather the state and save it once."
