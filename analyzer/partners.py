"""The ranks that average their gradients, and so should be given different data."""

from math import prod

from tracer.format.vocabulary import Kind, Role

from .rank import Rank
from .remembering import remembered
from .run import Run
from .steps import Step

_STEPS_LOOKED_AT = 8


@remembered
def data_parallel_groups(run: Run) -> list[list[Rank]]:
    groups = {
        group
        for rank in run.ranks.values()
        for step in rank.steps[:_STEPS_LOOKED_AT]
        for group in _averaging_in(rank, step)
    }
    # With hybrid sharding a rank averages over two groups, which together make one.
    joined: list[set[int]] = []
    for group in sorted(groups):
        touching = [each for each in joined if not each.isdisjoint(group)]
        joined = [each for each in joined if each not in touching] + [set(group).union(*touching)]
    present = ([run.ranks[n] for n in sorted(each) if n in run.ranks] for each in joined)
    return [ranks for ranks in present if len(ranks) > 1]


def _averaging_in(rank: Rank, step: Step) -> set[tuple[int, ...]]:
    """A reduction of gradients is flat or comes after backward, and is as large as they are."""
    backwards = step.of_kind(Kind.BACKWARD)
    if not backwards:
        return set()
    last = backwards[-1]
    tensors = last.tensors(Role.GRADIENT) or last.tensors(Role.LOCAL_GRADIENT)
    held = sum(prod(tensor.layout["shape"]) for tensor in tensors.values())
    carried: dict[tuple[int, ...], int] = {}
    for call in step.of_kind(Kind.COLLECTIVE):
        is_flat = len(call.details.get("shape", ())) == 1
        is_of_gradients = call.seq > backwards[0].seq and (
            is_flat or not call.inside(Kind.BACKWARD)
        )
        is_reducing = call.subject in ("all_reduce", "reduce_scatter", "reduce")
        if is_reducing and is_of_gradients and not call.inside(Kind.FORWARD):
            group = rank.group_of(call)
            carried[group] = carried.get(group, 0) + call.details.get("elements", 0)
    groups = {group for group, elements in carried.items() if elements >= max(0.9 * held, 8)}
    # A communication hook may compress what it sends.
    wraps = {tuple(wrap.details["ranks"]) for wrap in rank.of_kind(Kind.DDP_WRAP)}
    return groups | (wraps & carried.keys())
