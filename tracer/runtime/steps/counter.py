"""Counts steps while they happen, by the definition that the analyzer applies afterwards.

The recorder needs the number at once, for `--steps` and for snapshots. But with several optimizers,
whether an update ends its step may show only at the next update. So the counter predicts that from
the pattern so far. The definition itself is in `format/step_boundaries.py`.
"""

from collections import Counter
from collections.abc import Callable

from ranktrace._tracer.format.step_boundaries import FEWEST_STEPS_BY_HAND, StepGrouper, UpdateFacts
from ranktrace._tracer.format.vocabulary import Kind, Phase

_LONGEST_PERIOD = 16  # in steps, of a pattern of updates that can be predicted
_MAX_SITUATIONS = 4096  # bounds the memory of a program whose updates follow no pattern


class StepCounter:
    """The live count of steps. Probes report optimizers, backward passes and updates to it."""

    def __init__(self, counts: Counter[tuple[str, int]]) -> None:
        self.skipped = 0  # steps that a replay has passed over
        # The steps that the coming events may turn out to be in, not counting `skipped`.
        self.possible_steps: tuple[int, ...] = (0,)
        self.has_optimizer = False
        self.backwards = 0
        self.updates = 0
        # Set while a CUDA graph is captured, in which nothing runs. It takes what is to be counted
        # at each replay, as a function of whether the recording is paused.
        self.postpone: Callable[[Callable[[bool], None]], None] | None = None

        self._counts = counts  # the recorder's counts of events
        self._predicted_step = 0  # of the coming events
        self._highest_prediction = 0
        self._is_marked = False  # the program calls `mark_step`, so nothing is predicted
        self._closed_steps = 0  # that no further update can join
        self._dropped_steps = 0  # since the last update, which ended with dropped gradients
        self._grouper = StepGrouper()
        self._pattern = _UpdatePattern()
        self._manual = _ManualSteps()
        self._manual_steps_before_optimizer: int | None = None

        self._optimizers_built = 0
        self._optimizers_used: set[str] = set()
        self._optimizer_awaits_backward = False  # one was built since the last backward pass
        self._follows_new_optimizer = False  # such a backward pass came since the last update
        self._backwards_at_update = 0
        self._batches_at_update = 0

    @property
    def steps(self) -> int:
        """The step number that events get. It never goes back, even after a wrong prediction."""
        return self._highest_prediction + self.skipped

    @property
    def is_ahead(self) -> bool:
        """Whether `steps` is too high for now, because of a wrong prediction."""
        return self._highest_prediction > self._predicted_step

    @property
    def updates_manually(self) -> bool:
        """Whether the program has so far changed its weights without any optimizer."""
        return not self.updates and self._manual.finished > 0

    def optimizer_built(self) -> None:
        """Note that an optimizer was constructed."""
        self.has_optimizer = True
        self._optimizer_awaits_backward = True
        self._optimizers_built += 1

    def begin_backward(self) -> bool:
        """Note a backward pass, and return whether it is the first since an optimizer was built."""
        if not self._optimizer_awaits_backward:
            return False
        self._optimizer_awaits_backward = False
        self._follows_new_optimizer = True
        if self._manual_steps_before_optimizer is None:
            self._manual_steps_before_optimizer = self._manual.finished
        return True

    def end_backward(self, is_paused: bool) -> None:
        """Note the end of a backward pass."""
        if self.postpone:
            self.postpone(self.end_backward)
            return
        self.backwards += 1
        if is_paused and not self.has_optimizer:  # as in a replay's dry steps: no weights are read
            self._manual.accept_prediction(self.backwards)
        self._count_manual_steps()

    def weights_read(self, backwards: int, *, have_changed: bool) -> None:
        """Note whether a forward pass, after this many backward passes, found changed weights."""
        self._manual.weights_read(backwards, have_changed=have_changed)
        self._count_manual_steps()

    def set_dropped(self, count: int) -> None:
        """Note how many steps since the last update have ended with dropped gradients."""
        if count != self._dropped_steps and not self._is_marked:
            self._dropped_steps = count
            self._predict(self._predicted_step, self._predicted_step + count)

    def update(self, optimizer: str) -> None:
        """Note an update by the optimizer with this label, and predict if it ends the step."""
        if self.postpone:
            self.postpone(lambda _is_paused: self.update(optimizer))
            return
        self.has_optimizer = True
        self.updates += 1
        if self._is_marked:
            return
        manual_steps = self._manual_steps_before_optimizer or 0
        if self.updates == 1 and manual_steps >= FEWEST_STEPS_BY_HAND:
            self._closed_steps = manual_steps
        newly_closed = self._grouper.add(self._facts_of_update(optimizer))
        self._closed_steps += len(newly_closed) + self._dropped_steps
        self._dropped_steps = 0
        self._pattern.add(optimizer, begins_step=bool(newly_closed))

        current = self._closed_steps
        ends_step = self._pattern.ends_step()
        has_one_optimizer = len(self._optimizers_used) == 1 and self._optimizers_built <= 1
        if ends_step is None and not has_one_optimizer:
            # The last of these holds if another optimizer has taken over.
            self._predict(current + 1, current, current + len(self._grouper.steps_if_ended()))
        elif ends_step is False:
            self._predict(current)
        else:
            self._predict(current + 1)

    def mark(self, count: int) -> None:
        """Note the program's `count`-th call of `mark_step`."""
        if self.postpone:
            self.postpone(lambda _is_paused: self.mark(self._counts[Kind.STEP_MARK, Phase.INSTANT]))
            return
        self._is_marked = True
        self._highest_prediction = count
        self._predict(count)

    def _facts_of_update(self, optimizer: str) -> UpdateFacts:
        batches = self._counts[Kind.BATCH, Phase.BEGIN]
        facts = UpdateFacts(
            frozenset([optimizer]),
            follows_backward=self.backwards > self._backwards_at_update,
            follows_batch=batches > self._batches_at_update,
            is_new_optimizer=self._follows_new_optimizer and optimizer not in self._optimizers_used,
        )
        self._backwards_at_update = self.backwards
        self._batches_at_update = batches
        self._follows_new_optimizer = False
        self._optimizers_used.add(optimizer)
        return facts

    def _count_manual_steps(self) -> None:
        if self.updates or self._is_marked:
            return
        despite_optimizer = self._manual.finished - (self._manual_steps_before_optimizer or 0)
        if not self.has_optimizer or despite_optimizer >= FEWEST_STEPS_BY_HAND:
            self._predict(self._manual.steps_after(self.backwards))
        elif self._manual.finished < FEWEST_STEPS_BY_HAND:
            self._predict(0)

    def _predict(self, step: int, *alternatives: int) -> None:
        self._predicted_step = step
        self.possible_steps = (step, *alternatives)
        self._highest_prediction = max(self._highest_prediction, step)


class _UpdatePattern:
    """Remembers after which sequences of optimizers a step ended, and after which it went on."""

    def __init__(self) -> None:
        self._this_step = 0  # a hash of the optimizers that have updated in this step
        self._previous_step = 0  # the same for the step before
        self._repeats = 0  # how many steps in a row were like that one
        self._outcomes: dict[object, set[bool]] = {}  # by situation: whether the step ended

    def add(self, optimizer: str, *, begins_step: bool) -> None:
        """Learn from the latest update whether the one before it had ended its step."""
        if len(self._outcomes) > _MAX_SITUATIONS:
            self._outcomes.clear()
        for situation in self._situations():
            self._outcomes.setdefault(situation, set()).add(begins_step)
        if begins_step:
            is_repeat = self._this_step == self._previous_step
            self._repeats = min(self._repeats + 1, _LONGEST_PERIOD) if is_repeat else 1
            self._previous_step = self._this_step
            self._this_step = 0
        self._this_step = hash((self._this_step, optimizer))

    def ends_step(self) -> bool | None:
        """Predict if the latest update ends its step. None: it is new, or has gone both ways."""
        for situation in self._situations():
            outcomes = self._outcomes.get(situation, ())
            if len(outcomes) == 1:
                return True in outcomes
        return None

    def _situations(self) -> list[object]:
        """Return keys for the present situation, from the least to the most specific."""
        return [
            self._this_step,
            (self._this_step, self._previous_step),
            (self._this_step, self._previous_step, self._repeats),
        ]


class _ManualSteps:
    """Without an optimizer, a step ends with a backward pass after which the weights change."""

    def __init__(self) -> None:
        self.finished = 0
        self._backwards_at_change = 0
        self._backwards_per_step = 1

    def weights_read(self, backwards: int, *, have_changed: bool) -> None:
        since_change = backwards - self._backwards_at_change
        if not have_changed:
            self._backwards_per_step = max(self._backwards_per_step, since_change + 1)
        elif since_change:
            self.finished += 1
            self._backwards_at_change = backwards
            self._backwards_per_step = since_change

    def accept_prediction(self, backwards: int) -> None:
        steps = self.steps_after(backwards)
        self._backwards_at_change += (steps - self.finished) * self._backwards_per_step
        self.finished = steps

    def steps_after(self, backwards: int) -> int:
        """Predict the count. Steps whose change has not been seen are as long as the last one."""
        return self.finished + (backwards - self._backwards_at_change) // self._backwards_per_step
