"""Counts steps while they happen, by the definition that the analyzer uses afterwards."""

from collections import Counter

from ranktrace._tracer.format.step_boundaries import FEWEST_STEPS_BY_HAND, StepGrouper, UpdateFacts
from ranktrace._tracer.format.vocabulary import Kind, Phase

_LONGEST_PERIOD = 16  # in steps, of a pattern of updates that can be predicted
_MOST_PATTERNS = 4096


class StepCounter:
    """Whether an update ends its step may show only at the next one, so that is predicted."""

    def __init__(self, counts: Counter[tuple[str, int]]) -> None:
        self.skipped = 0  # steps that a replay has passed over
        # The steps that the events to come may turn out to be in, not counting `skipped`.
        self.possible_steps: tuple[int, ...] = (0,)
        self.has_optimizer = False
        self.backwards = self.updates = 0
        self._counts = counts  # the recorder's, of events
        self._steps = 0
        self._expected = 0  # the step of the events to come
        self._is_marked = False
        self._closed = 0  # steps that no further update can join
        self._dropped = 0  # steps since the last update whose gradients were dropped
        self._rounds = StepGrouper()
        self._pattern = _Pattern()
        self._by_hand = _ByHand()
        self._by_hand_before_optimizer: int | None = None
        self._optimizers_built = 0
        self._optimizers_used: set[str] = set()
        self._is_optimizer_new = self._follows_new_optimizer = False
        self._backwards_at_update = self._batches_at_update = 0

    @property
    def steps(self) -> int:
        """The number that events get. It never goes back, even after a wrong prediction."""
        return self._steps + self.skipped

    @property
    def is_ahead(self) -> bool:
        return self._steps > self._expected

    @property
    def trains_by_hand(self) -> bool:
        return not self.updates and self._by_hand.finished > 0

    def optimizer_built(self) -> None:
        self.has_optimizer = self._is_optimizer_new = True
        self._optimizers_built += 1

    def begin_backward(self) -> bool:
        """Return whether it is the first since an optimizer was constructed."""
        is_first, self._is_optimizer_new = self._is_optimizer_new, False
        self._follows_new_optimizer |= is_first
        if is_first and self._by_hand_before_optimizer is None:
            self._by_hand_before_optimizer = self._by_hand.finished
        return is_first

    def end_backward(self, is_paused: bool) -> None:
        """While the recording is paused, as in a replay's dry steps, no weights are read."""
        self.backwards += 1
        if is_paused and not self.has_optimizer:
            self._by_hand.accept_prediction(self.backwards)
        self._count_by_hand()

    def weights_read(self, backwards: int, *, have_changed: bool) -> None:
        """Say what a forward pass found that came after so many backward passes."""
        self._by_hand.weights_read(backwards, have_changed=have_changed)
        self._count_by_hand()

    def set_dropped(self, count: int) -> None:
        """Say how many steps since the last update ended with dropped gradients."""
        if count != self._dropped and not self._is_marked:
            self._dropped = count
            self._expect(self._expected, self._expected + count)

    def update(self, optimizer: str) -> None:
        self.has_optimizer = True
        self.updates += 1
        if self._is_marked:
            return
        by_hand = self._by_hand_before_optimizer or 0
        if self.updates == 1 and by_hand >= FEWEST_STEPS_BY_HAND:
            self._closed = by_hand
        closed = self._rounds.add(self._turn_of(optimizer))
        self._closed += len(closed) + self._dropped
        self._dropped = 0
        self._pattern.add(optimizer, begins_step=bool(closed))

        current, ends = self._closed, self._pattern.ends_step()
        if ends is None and self._optimizers_built <= len(self._optimizers_used) == 1:
            ends = True
        if ends is None:
            # The last of these holds if another optimizer has taken over.
            self._expect(current + 1, current, current + len(self._rounds.as_if_ended()))
        else:
            self._expect(current + 1 if ends else current)

    def mark(self, count: int) -> None:
        """The program says where its steps end, and this is its `count`-th."""
        self._is_marked, self._steps = True, count
        self._expect(count)

    def _turn_of(self, optimizer: str) -> UpdateFacts:
        batches = self._counts[Kind.BATCH, Phase.BEGIN]
        turn = UpdateFacts(
            frozenset([optimizer]),
            follows_backward=self.backwards > self._backwards_at_update,
            follows_batch=batches > self._batches_at_update,
            is_new_optimizer=self._follows_new_optimizer and optimizer not in self._optimizers_used,
        )
        self._backwards_at_update, self._batches_at_update = self.backwards, batches
        self._follows_new_optimizer = False
        self._optimizers_used.add(optimizer)
        return turn

    def _count_by_hand(self) -> None:
        if self.updates or self._is_marked:
            return
        has_run_without = self._by_hand.finished - (self._by_hand_before_optimizer or 0)
        if not self.has_optimizer or has_run_without >= FEWEST_STEPS_BY_HAND:
            self._expect(self._by_hand.steps_after(self.backwards))
        elif self._by_hand.finished < FEWEST_STEPS_BY_HAND:
            self._expect(0)

    def _expect(self, step: int, *others: int) -> None:
        self._expected, self.possible_steps = step, (step, *others)
        self._steps = max(self._steps, step)


class _Pattern:
    """Remembers after which sequences of optimizers a step ended, and after which it went on."""

    def __init__(self) -> None:
        self._so_far = 0  # a hash of the optimizers that this step has updated
        self._before = (0, 0)  # the same for the step before, and how many in a row were like it
        self._endings: dict[object, set[bool]] = {}

    def add(self, optimizer: str, *, begins_step: bool) -> None:
        if len(self._endings) > _MOST_PATTERNS:
            self._endings.clear()
        for situation in self._situations():
            self._endings.setdefault(situation, set()).add(begins_step)
        if begins_step:
            previous, in_a_row = self._before
            in_a_row = min(in_a_row + 1, _LONGEST_PERIOD) if previous == self._so_far else 1
            self._before, self._so_far = (self._so_far, in_a_row), 0
        self._so_far = hash((self._so_far, optimizer))

    def ends_step(self) -> bool | None:
        """For the latest update. None if such an update is new, or has gone both ways."""
        for situation in self._situations():
            endings = self._endings.get(situation, ())
            if len(endings) == 1:
                return True in endings
        return None

    def _situations(self) -> list[object]:
        """The present one, in more and more detail."""
        previous, in_a_row = self._before
        return [self._so_far, (self._so_far, previous), (self._so_far, previous, in_a_row)]


class _ByHand:
    """Without an optimizer, a step is a backward pass after which the weights have changed."""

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
            self._backwards_at_change, self._backwards_per_step = backwards, since_change

    def accept_prediction(self, backwards: int) -> None:
        steps = self.steps_after(backwards)
        self._backwards_at_change += (steps - self.finished) * self._backwards_per_step
        self.finished = steps

    def steps_after(self, backwards: int) -> int:
        """Steps whose change has not been seen yet are taken to be as long as the last one."""
        return self.finished + (backwards - self._backwards_at_change) // self._backwards_per_step
