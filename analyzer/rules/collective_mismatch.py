"""Finds the first collective in which the ranks of a group make different calls."""

from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.distributed.collectives import (
    MatchedCollective,
    collective_signature,
    describe_collective,
    match_collectives,
    repeats_previous_step,
)
from ranktrace._analyzer.trace.events import CollectiveEvent
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.words import some_of, span_of_ranks

# A message lists this many different calls before it says "and N more".
_MAX_CALLS_LISTED = 3


class _CallVariant(NamedTuple):
    """One of the different calls that ranks made as the same collective."""

    call: CollectiveEvent  # of the first of these ranks
    ranks: list[int]


@rule(
    "collective-mismatch",
    Category.COLLECTIVE,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.collectives],
    silence_needs=[needs.all_transfers],
    explained_by=["parameter-frozen-after-wrap", "rank-crashed"],
)
def check(run: Run) -> Iterator[Fault]:
    """The ranks of a group are in different collectives, or in one with different arguments.

    **Why it matters.** Collectives are paired by their order alone. A mismatch hangs, crashes,
    or with NCCL silently mixes unrelated buffers.

    ```python
    for batch in batches[rank::world_size]:  # one rank gets a batch more
        ddp(batch).backward()
    dist.barrier()
    ```

    **Fix.** Make every rank issue the same collectives in the same order. For uneven inputs, drop
    the remainder or use Join.

    **Not reported.** Subgroups, send and receive pairs, Join, and work on one rank that involves
    no collective.
    """
    collective = _first_mismatch(run)
    if collective is None:
        return
    variants = _variants(collective)
    descriptions = [_describe(variant, collective) for variant in variants]
    sites = []
    for variant in variants:
        sites += site(variant.call, span_of_ranks(variant.ranks))
    never_returned = any(variant.call.end_seq is None for variant in variants)
    yield Fault(
        step=min(variant.call.step for variant in variants),
        ranks=list(collective.calls),
        blame=_deviating_ranks(run, variants),
        message=f"As the same collective of one group, {some_of(descriptions, _MAX_CALLS_LISTED)}.",
        sites=sites,
        consequence="The job hangs here." if never_returned else "",
        remedy="Make every rank issue the same collectives in the same order. For uneven inputs, "
        "drop the remainder or use Join.",
    )


def _first_mismatch(run: Run) -> MatchedCollective | None:
    """Return the mismatched collective, of any group, that all its callers reached first."""
    first_of_each_group = []
    for sequence in match_collectives(run):
        for collective in sequence.uneven():
            if _is_order_known(collective) and len(_variants(collective)) > 1:
                first_of_each_group.append(collective)
                break
    return min(first_of_each_group, key=_last_arrival, default=None)


def _last_arrival(collective: MatchedCollective) -> int:
    return max(call.start_ns for call in collective.calls.values())


def _is_order_known(collective: MatchedCollective) -> bool:
    """Return whether the calls are known to be matched in the order in which they were issued.

    Callbacks on a backend's threads may be recorded in another order than they were issued.
    """
    calls = collective.calls.values()
    return all(call.thread == 0 or call.parent or not call.succeeded for call in calls)


def _variants(collective: MatchedCollective) -> list[_CallVariant]:
    # Shapes count only where every rank's payload has rows and columns, and so is no flat buffer.
    all_have_axes = all(len(_squeezed_shape(call)) > 1 for call in collective.calls.values())
    variants: dict[object, _CallVariant] = {}
    for rank, call in collective.calls.items():
        shape = _squeezed_shape(call) if all_have_axes and call.subject == "all_reduce" else None
        key = (collective_signature(call), shape)
        variants.setdefault(key, _CallVariant(call, [])).ranks.append(rank)
    return list(variants.values())


def _squeezed_shape(call: CollectiveEvent) -> tuple[int, ...]:
    return tuple(size for size in call.details.get("shape", ()) if size != 1)


def _describe(variant: _CallVariant, collective: MatchedCollective) -> str:
    call = variant.call
    verb = "calls" if len(variant.ranks) == 1 else "call"
    description = f"{span_of_ranks(variant.ranks)} {verb} {describe_collective(call)}"
    if not collective.is_mismatched:  # then only the shapes differ
        description += f" in the shape {call.details['shape']}"
    if call.step != collective.first.step:
        description += f" in step {call.step}"
    return description


def _deviating_ranks(run: Run, variants: list[_CallVariant]) -> list[int]:
    """Return the ranks that left the pattern of the step before, or else the minority."""
    deviating = []
    for variant in variants:
        if not repeats_previous_step(run.ranks[variant.ranks[0]], variant.call):
            deviating.append(variant)
    if len(deviating) == len(variants):
        half = sum(len(variant.ranks) for variant in variants) / 2
        if not any(len(variant.ranks) > half for variant in variants):
            return []
        deviating = [variant for variant in variants if len(variant.ranks) < half]
    ranks = []
    for variant in deviating:
        ranks += variant.ranks
    return ranks
