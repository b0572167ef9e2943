"""Counts steps as release 0.1.0 did, for the replay of its traces.

Their snapshots were taken and named by that count, and some lie in the middle of today's steps.
"""

from ranktrace._tracer.runtime.steps.counter import StepCounter


class FirstReleaseStepCounter(StepCounter):
    def __init__(self, replaced: StepCounter) -> None:
        """`replaced` has not seen a backward pass end, nor an update."""
        super().__init__(replaced._counts)
        self.has_optimizer = replaced.has_optimizer
        self._finished_rounds = 0
        self._this_round: set[str] = set()
        self._last: str | None = None
        self._closer: str | None = None  # the optimizer that ended the round before

    def update(self, optimizer: str) -> None:
        """Optimizers share a step until one comes round again, so expect the last round's order."""
        self.has_optimizer = True
        self.updates += 1
        is_new = optimizer not in self._optimizers_used
        takes_over = is_new and self._closer is not None and self._last == self._closer
        if optimizer in self._this_round or takes_over:
            self._finished_rounds += 1
            self._closer = optimizer if takes_over else self._last
            self._this_round = set()
        self._optimizers_used.add(optimizer)
        self._this_round.add(optimizer)
        self._last = optimizer
        if not self._is_marked:
            ends_round = self._closer in (None, optimizer)
            self._expect(max(self._steps, self._finished_rounds + ends_round))

    def end_backward(self, is_paused: bool) -> None:
        self.backwards += 1
        if not self.has_optimizer and not self._is_marked:
            self._expect(self._steps + 1)

    def weights_read(self, backwards: int, *, have_changed: bool) -> None:
        """That release did not look at the weights."""

    def set_dropped(self, count: int) -> None:
        """Nor did dropped gradients end a step."""
