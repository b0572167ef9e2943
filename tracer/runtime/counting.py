"""Counts steps while they happen. The analyzer, which can look ahead, gives the final numbers."""


class StepCounter:
    def __init__(self) -> None:
        self._steps = 0
        self.skipped = 0  # by a replay
        self.has_optimizer = False
        self._marked = False
        self._rounds = 0
        self._seen: set[str] = set()
        self._this_round: set[str] = set()
        self._last: str | None = None
        self._closer: str | None = None  # the optimizer that ended the round before

    @property
    def steps(self) -> int:
        return self._steps + self.skipped

    def update(self, optimizer: str) -> None:
        """Optimizers share a step until one comes round again, so expect the last round's order."""
        self.has_optimizer = True
        takes_over = optimizer not in self._seen and self._closer and self._last == self._closer
        if optimizer in self._this_round or takes_over:
            self._rounds += 1
            self._closer = optimizer if takes_over else self._last
            self._this_round = set()
        self._seen.add(optimizer)
        self._this_round.add(optimizer)
        self._last = optimizer
        if not self._marked:
            self._steps = max(self._steps, self._rounds + (self._closer in (None, optimizer)))

    def backward(self) -> None:
        if not self.has_optimizer and not self._marked:
            self._steps += 1

    def mark(self, count: int) -> None:
        """The program says where its steps end, and this is its `count`-th."""
        self._marked, self._steps = True, count
