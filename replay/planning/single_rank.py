"""Plans the replay of one rank without its peers.

That needs the results of all its collectives, which `--keep collectives` stores, either in the
recording or in an earlier replay. `agent/fake_peers.py` feeds them to the rank.
"""

from dataclasses import replace

from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import tensor_files_of
from ranktrace._replay.mailbox import AgentConfig, SingleRankConfig
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._replay.planning.starts import ReplayStart, candidate_starts
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.settings import COLLECTIVES, RecordingSettings
from ranktrace._tracer.format.tensor_files import (
    FIRST_USABLE_SNAPSHOT,
    TensorFile,
    TensorFilePurpose,
)
from ranktrace._tracer.format.vocabulary import Kind

# After this many failures alone, all ranks are started.
_MAX_STARTS = 2


class _RunOfOneRank(Run):
    """A run in which the other ranks do not count as missing."""

    @property
    def missing_ranks(self) -> list[int]:
        return []


def single_rank_launch(rank: Rank) -> Launch | None:
    """Return the command with which a launcher started this rank, if it is one of several."""
    origin = rank.process.get("founder") or {}
    if rank.launch is None or not rank.is_grouped or rank.world_size < 2 or "cwd" not in origin:
        return None
    return replace(
        rank.launch, command=origin["command"], cwd=origin["cwd"], environment=origin["environment"]
    )


def single_rank_starts(plan: ReplayPlan) -> list[ReplayStart]:
    """Return the starts for which every collective's result was kept, the quickest first."""
    rank = plan.first_rank
    if len(plan.last_calls) > 1 or plan.options.launcher or not single_rank_launch(rank):
        return []
    if COLLECTIVES not in rank.settings.keep:
        return []
    starts = candidate_starts(replace(plan, run=_RunOfOneRank(plan.run.path, {rank.number: rank})))
    possible = [start for start in starts if _kept_results(plan, start)]
    return [replace(start, is_alone=True) for start in possible[:_MAX_STARTS]]


def single_rank_config(plan: ReplayPlan, start: ReplayStart) -> SingleRankConfig:
    """Return the message that tells the agent where the collectives' results are."""
    files = [(file.step, str(file.path.absolute())) for file in _kept_results(plan, start)]
    return SingleRankConfig(plan.first_rank.number, files)


def settings_to_keep_collectives(
    plan: ReplayPlan, settings: RecordingSettings
) -> RecordingSettings:
    """Return the settings for `trace replay --keep collectives`.

    They keep results from the step before, since a replay needs a sound step ahead of a faulty one.
    """
    first_step = min(_step_before(plan, rank) for rank in plan.run.ranks.values())
    window: list[int | None] = [first_step, None]
    if settings.level == "step":
        steps = [window]
    elif settings.steps:
        steps = [*settings.steps, window]
    else:
        steps = []  # which means all
    return replace(settings, keep=[COLLECTIVES], steps=steps)


def with_snapshot_for_collectives(config: AgentConfig, plan: ReplayPlan, rank: Rank) -> AgentConfig:
    """Ask for a snapshot at the first step whose results are kept, if the replay lacks one."""
    step = _step_before(plan, rank)
    first_computed = config.shortcut.step if config.shortcut else 0
    if step <= max(first_computed, FIRST_USABLE_SNAPSHOT):
        return config
    return replace(config, snapshot_at=step)


def _step_before(plan: ReplayPlan, rank: Rank) -> int:
    """Return the recorder's count of the step before the replayed one."""
    step = max(min(plan.step, rank.step_count) - 1, 0)
    events = rank.steps[step].events
    return events[0].predicted_step if events else 0


def _kept_results(plan: ReplayPlan, start: ReplayStart) -> list[TensorFile]:
    """Return the files with the results that this start needs, or nothing if one is missing."""
    rank = plan.first_rank
    skipped_until = start.last_skipped_seq(rank.number)
    last_seq = plan.last_calls[rank.number].last_seq
    needed = set()
    for call in rank.of_kind(Kind.COLLECTIVE):
        is_in_warm_up = call.predicted_step < FIRST_USABLE_SNAPSHOT
        if is_in_warm_up or skipped_until < call.seq <= last_seq:
            needed.add(call.predicted_step)
    kept = [file for file in tensor_files_of(rank) if file.purpose == TensorFilePurpose.KEPT]
    if not needed <= {file.step for file in kept}:
        return []  # without opening any of them
    found = [file for file in kept if file.step in needed and COLLECTIVES in file.read_index()]
    is_complete = needed == {file.step for file in found}
    return found if is_complete else []
