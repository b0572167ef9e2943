"""One rank without its peers, fed with the collectives' results that were kept."""

from dataclasses import replace

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.mailbox import ALONE, Mailbox, Orders
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import Start, ladder
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.settings import COLLECTIVES, RecordingSettings
from ranktrace._tracer.format.tensor_files import (
    FIRST_USABLE_SNAPSHOT,
    TensorFile,
    TensorFilePurpose,
)
from ranktrace._tracer.format.vocabulary import Kind

_MOST_STARTS = 2


class _OneRank(Run):
    @property
    def missing_ranks(self) -> list[int]:
        return []


def launch_alone(rank: Rank) -> Launch | None:
    """The command with which its launcher started it."""
    founder = rank.process.get("founder") or {}
    if rank.launch is None or not rank.is_grouped or rank.world_size < 2 or "cwd" not in founder:
        return None
    return replace(
        rank.launch, **{name: founder[name] for name in ("command", "cwd", "environment")}
    )


def lone_rank(plan: ReplayPlan) -> Rank:
    return plan.run.ranks[next(iter(plan.last_calls))]


def starts_alone(plan: ReplayPlan) -> list[Start]:
    """Those for which every result that is needed was kept, the quickest first."""
    rank = lone_rank(plan)
    if len(plan.last_calls) > 1 or plan.options.launcher or not launch_alone(rank):
        return []
    if COLLECTIVES not in rank.settings.keep:
        return []
    starts = ladder(replace(plan, run=_OneRank(plan.run.path, {rank.number: rank})))
    return [replace(each, is_alone=True) for each in starts if _feed(plan, each)][:_MOST_STARTS]


def post_feed(plan: ReplayPlan, start: Start, mailbox: Mailbox) -> None:
    files = [(each.step, str(each.path.absolute())) for each in _feed(plan, start)]
    mailbox.post(ALONE, 0, {"rank": lone_rank(plan).number, "files": files})


def keeping_collectives(plan: ReplayPlan, settings: RecordingSettings) -> RecordingSettings:
    """From the step before, since a replay needs a sound step ahead of a faulty one."""
    window: list[int | None] = [min(_step_before(plan, r) for r in plan.run.ranks.values()), None]
    if settings.level == "step":
        return replace(settings, keep=[COLLECTIVES], steps=[window])
    return replace(settings, keep=[COLLECTIVES], steps=settings.steps and [*settings.steps, window])


def with_snapshot(orders: Orders, plan: ReplayPlan, rank: Rank) -> Orders:
    """At the first step whose results are kept, unless the replay begins there anyway."""
    step, begins = _step_before(plan, rank), orders.shortcut.step if orders.shortcut else 0
    is_needed = step > max(begins, FIRST_USABLE_SNAPSHOT)
    return replace(orders, snapshot_at=step) if is_needed else orders


def _step_before(plan: ReplayPlan, rank: Rank) -> int:
    events = rank.steps[max(min(plan.step, rank.step_count) - 1, 0)].events
    return events[0].predicted_step if events else 0


def _feed(plan: ReplayPlan, start: Start) -> list[TensorFile]:
    """Nothing, unless it is complete."""
    rank = lone_rank(plan)
    boundary, last = start.boundary(rank.number), plan.last_calls[rank.number].last_seq
    needed = {
        call.predicted_step
        for call in rank.of_kind(Kind.COLLECTIVE)
        if call.predicted_step < FIRST_USABLE_SNAPSHOT or boundary < call.seq <= last
    }
    kept = [each for each in tensor_files_of(rank) if each.purpose == TensorFilePurpose.KEPT]
    if not needed <= {each.step for each in kept}:
        return []
    found = [each for each in kept if each.step in needed and COLLECTIVES in each.read_index()]
    return found if needed == {each.step for each in found} else []
