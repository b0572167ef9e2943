"""Counts steps as release 0.1.0 did, for the replay of its traces.

Their snapshots were taken and named by that count, and some lie in the middle of today's steps.
"""

from ranktrace._tracer.runtime.steps.counter import StepCounter


class FirstReleaseStepCounter(StepCounter):
    """Optimizers share a step, or round, until one of them updates for a second time."""

    def __init__(self, replaced: StepCounter) -> None:
        """`replaced` must not have seen an update, nor the end of a backward pass."""
        super().__init__(replaced._counts)
        self.has_optimizer = replaced.has_optimizer
        self._finished_rounds = 0
        self._this_round: set[str] = set()
        self._last_optimizer: str | None = None
        self._closing_optimizer: str | None = None  # that ended the previous round

    def update(self, optimizer: str) -> None:
        """Predict that the optimizer which ended the previous round also ends this one."""
        self.has_optimizer = True
        self.updates += 1
        closing = self._closing_optimizer
        is_new = optimizer not in self._optimizers_used
        takes_over = is_new and closing is not None and self._last_optimizer == closing
        if optimizer in self._this_round or takes_over:
            self._finished_rounds += 1
            self._closing_optimizer = optimizer if takes_over else self._last_optimizer
            self._this_round = set()
        self._optimizers_used.add(optimizer)
        self._this_round.add(optimizer)
        self._last_optimizer = optimizer
        if not self._is_marked:
            step = self._finished_rounds
            if self._closing_optimizer in (None, optimizer):
                step += 1
            self._predict(max(self._highest_prediction, step))

    def end_backward(self, is_paused: bool) -> None:
        """Without an optimizer, every backward pass ends a step."""
        self.backwards += 1
        if not self.has_optimizer and not self._is_marked:
            self._predict(self._highest_prediction + 1)

    def weights_read(self, backwards: int, *, have_changed: bool) -> None:
        """Do nothing: that release did not look at the weights."""

    def set_dropped(self, count: int) -> None:
        """Do nothing: in that release, dropped gradients did not end a step."""
