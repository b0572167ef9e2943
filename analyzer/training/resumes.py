"""Finds where training is resumed, and from which point of this or an earlier attempt.

A *resume* is the first update of a new optimizer whose state was loaded. That tells it from
fine-tuning, which takes only weights. Its origin is found by fingerprints, so it does not matter
how the checkpoint was named, moved or written. The rules compare the two sides of a `Resume`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import Event, LoadStateEvent, between
from ranktrace._analyzer.trace.opening import open_run
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.data_loading import LoaderPass, training_passes
from ranktrace._analyzer.training.lr_schedules import LrSchedule, lr_schedules
from ranktrace._tracer.format.errors import TraceError
from ranktrace._tracer.format.vocabulary import Kind, Role

# The main process reads the ranks that it compares. A faulty resume shows on any few of them.
MAX_RANKS_COMPARED = 8
# These bound the search in a run that restarts again and again, or saves very often.
_MAX_RESUMES = 16
_MAX_EARLIER_ATTEMPTS = 8
_MAX_SAVED_STATES = 256


@dataclass(frozen=True)
class Training:
    """One optimizer's updates on one rank, up to a checkpoint or from a resume on."""

    run: Run
    rank: Rank
    optimizer: str  # its label
    updates: Sequence[Update]  # never empty

    @property
    def schedule(self) -> LrSchedule | None:
        """The scheduler that sets the optimizer's rate."""
        for schedule in lr_schedules(self.rank):
            if schedule.optimizer in self.updates[0].optimizers:
                return schedule
        return None

    @cached_property
    def passes(self) -> list[LoaderPass]:
        """The passes over loaders from which its steps took batches."""
        first, last = self.updates[0].step, self.updates[-1].step
        passes = []
        for each in training_passes(self.rank):
            if each.batches[0].event.step <= last and each.batches[-1].event.step >= first:
                passes.append(each)
        return passes


@dataclass(frozen=True)
class Resume:
    """One rank's training before a checkpoint, and after it was loaded."""

    before: Training  # of the same rank, or of rank 0 if the world size has changed
    after: Training
    taken: Event  # the `optimizer_state` event of the checkpoint, perhaps on another rank
    restored: Event  # that of the first update afterwards

    @property
    def step(self) -> int:
        """The first step after the resume."""
        return self.after.updates[0].step

    @property
    def origin(self) -> str:
        """Where the checkpoint was taken, such as `step 5 of attempt 0`."""
        return self.name_step(self.before.updates[-1].step)

    def name_step(self, step: int) -> str:
        """Name a step of the training before the checkpoint."""
        if self.before.run is self.after.run:
            return f"step {step}"
        return f"step {step} of attempt {self.before.run.attempt}"

    @property
    def has_same_world_size(self) -> bool:
        return self.before.rank.world_size == self.after.rank.world_size

    @property
    def updates_after_checkpoint(self) -> list[Update]:
        """What the old optimizer went on to do, until the job was stopped or rolled back."""
        updates = _updates_of(self.before.rank, self.before.optimizer)
        return updates[len(self.before.updates) :]

    @property
    def has_other_dataset(self) -> bool:
        """Whether the loaders show that training goes on with other data."""
        if not self.before.passes or not self.after.passes:
            return False
        first = self.after.passes[0]
        return not any(each.has_similar_dataset(first) for each in self.before.passes)

    def loads(self, of: str) -> list[LoadStateEvent]:
        """Return the loads into one sort of object, such as `module`, that led up to the resume."""
        events = self.after.rank.steps[self.step].of_kind(Kind.LOAD_STATE)
        loads = between(events, before=self.restored.seq)
        return [load for load in loads if load.details["of"] == of]

    def last_load(self, of: str) -> LoadStateEvent | None:
        """Return the last of `loads`."""
        loads = self.loads(of)
        return loads[-1] if loads else None

    @property
    def file_load(self) -> Event | None:
        """The last `torch.load()` before the resume."""
        return self.after.rank.steps[self.step].last_before(self.restored, Kind.LOAD_FILE)


class _TakenState(NamedTuple):
    """A call of `optimizer.state_dict()`."""

    run: Run
    rank: Rank
    event: Event


def compared_ranks(run: Run) -> list[Rank]:
    """Return the ranks whose checkpoints are examined."""
    return list(islice(run.ranks.values(), MAX_RANKS_COMPARED))


@cached
def resumes(run: Run) -> list[Resume]:
    """Return the resumes whose origin is in the trace, by step and then by rank."""
    found = []
    for rank in compared_ranks(run):
        restored = (event for event in rank.of_kind(Kind.OPTIMIZER_STATE) if _is_restored(event))
        for event in islice(restored, _MAX_RESUMES):
            if resume := _resume_at(run, rank, event):
                found.append(resume)
    return sorted(found, key=lambda resume: resume.step)


def needs_a_resume(run: Run) -> str | None:
    """Require a resume whose checkpoint the trace has too. This is a need for `@rule`."""
    return None if resumes(run) else "no optimizer was resumed from a state that the trace has"


@cached
def opened_attempts(_run: Run) -> dict[int, Run]:
    """Return the other attempts that are open already, by number. Callers may add to it."""
    return {}


def earlier_attempts(run: Run) -> Iterator[Run]:
    """Yield the attempts before this one, the latest first. Each is opened when it is reached."""
    opened = opened_attempts(run)
    numbers = sorted((number for number in run.attempts if number < run.attempt), reverse=True)
    for number in numbers[:_MAX_EARLIER_ATTEMPTS]:
        if number not in opened:
            try:
                opened[number] = open_run(run.path, number)
            except TraceError:
                continue  # the check of that attempt reports its damage
        yield opened[number]


def nonzero_hashes(event: Event, role: Role) -> set[int]:
    """Return the hashes of an event's tensors, without zeros, which match those of any training."""
    hashes = event.hashes(role)
    return {hashes[key] for key in event.nonzero(role)}


def _is_restored(event: Event) -> bool:
    return bool(event.details["restored"])


def _updates_of(rank: Rank, optimizer: str) -> list[Update]:
    return [each for each in rank.updates if optimizer in each.optimizers and not each.skipped]


def _resume_at(run: Run, rank: Rank, restored: Event) -> Resume | None:
    updates = _updates_of(rank, restored.subject)
    if not updates or updates[0].call.last_seq < restored.seq:
        return None  # an optimizer that has stepped before is rolled back
    taken = _origin_of(run, rank, restored)
    if taken is None:
        return None
    earlier_rank = taken.run.ranks.get(rank.number)
    if earlier_rank is None or earlier_rank.world_size != rank.world_size:
        earlier_rank = taken.rank
    optimizer = taken.event.subject
    count = 0
    for update in _updates_of(taken.rank, optimizer):
        count += update.call.seq < taken.event.seq
    earlier_updates = _updates_of(earlier_rank, optimizer)[:count]
    if not count or len(earlier_updates) < count:
        return None
    before = Training(taken.run, earlier_rank, optimizer, earlier_updates)
    return Resume(before, Training(run, rank, restored.subject, updates), taken.event, restored)


def _origin_of(run: Run, rank: Rank, restored: Event) -> _TakenState | None:
    if taken := _best_match(run, rank, restored, until_step=restored.step):
        return taken
    for attempt in earlier_attempts(run):
        if taken := _best_match(attempt, rank, restored, until_step=attempt.step_count):
            return taken
    return None


def _best_match(run: Run, resumed: Rank, restored: Event, until_step: int) -> _TakenState | None:
    """Return the taken state that shares most with a restored one: by state, then by weights."""
    states = nonzero_hashes(restored, Role.OPTIMIZER_STATE)
    weights = nonzero_hashes(restored, Role.OPTIMIZER_PARAMETER)
    best = None
    best_score = (0, 0, 0, False)
    for rank in compared_ranks(run):
        for event in rank.of_kind(Kind.OPTIMIZER_STATE)[-_MAX_SAVED_STATES:]:
            if _is_restored(event) or event.step > until_step:
                continue
            taken_states = nonzero_hashes(event, Role.OPTIMIZER_STATE)
            if taken_states and not states:
                continue  # the optimizer was loaded, but not with this state
            common_states = len(states & taken_states)
            common_weights = weights & nonzero_hashes(event, Role.OPTIMIZER_PARAMETER)
            if not common_states and not _has_trained_weight(rank, event, common_weights):
                continue
            if run.ranks.get(resumed.number) is resumed and event.subject == restored.subject:
                continue  # the new optimizer's own state, taken as a template for loading
            score = (common_states, len(common_weights), event.step, rank.number == resumed.number)
            if score > best_score:
                best, best_score = _TakenState(run, rank, event), score
    return best


def _has_trained_weight(rank: Rank, taken: Event, hashes: set[int]) -> bool:
    """Return whether one of these weights had just been trained. Frozen ones match at any step."""
    if not hashes or not taken.step:
        return False
    weights = taken.hashes(Role.OPTIMIZER_PARAMETER)
    for update in rank.steps[taken.step - 1].updates:
        for digest in update.applied:
            if any(weights.get(key) in hashes for key in digest.nonzero):
                return True
    return False
