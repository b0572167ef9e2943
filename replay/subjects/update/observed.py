"""What the experiments on an update are given."""

from dataclasses import dataclass, field
from typing import Any

from ranktrace._replay.subjects.update.samples import SampledWeight
from ranktrace._replay.subjects.update.trials import OptimizerTrials
from ranktrace._replay.verify.experiment import CannotRun, SourceLine
from ranktrace._tracer.runtime.process.stacks import Stack


@dataclass(kw_only=True)
class ObservedUpdate:
    """One call of an optimizer's `step`, which has returned."""

    optimizer: Any
    is_wrapper: bool  # it passes its steps on to another optimizer, which is a subject too
    call: Stack
    construction: Stack
    names: dict[int, str] = field(default_factory=dict)  # of its parameters, by their ids

    # What happened between its updates.

    # The settings that the program has changed in a parameter group, as schedulers do.
    scheduled_settings: set[str] = field(default_factory=set)
    # The other numbers that its code can read and the program has changed, such as a step count.
    numbers_from_program: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    # How many updates in a row went on from the same weights and found the last one's state gone.
    states_lost: int = 0
    is_first_of_optimizer: bool = False
    # The parameter and key of a state tensor that was the gradient's memory before the update.
    state_in_gradient: tuple[int, str] | None = None

    # Only for an elementwise optimizer of torch's.
    samples: list[SampledWeight] = field(default_factory=list)
    # Only for an optimizer that is not torch's: its trials, or why there are none.
    copy: OptimizerTrials | str = ""

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    @property
    def trials(self) -> OptimizerTrials:
        """The trials of an optimizer that is not torch's. Raises `CannotRun` if there are none."""
        if isinstance(self.copy, str):
            raise CannotRun(f"no copy of {self.name} can be tried, since {self.copy}")
        return self.copy

    def lines(self, inside: Stack = (), label: str = "") -> list[SourceLine]:
        """Return the lines for a violation, beginning with one inside the optimizer if given."""
        lines = [SourceLine(inside, label)] if inside[:1] != self.call[:1] else []
        lines.append(SourceLine(self.call, "the update"))
        lines.append(SourceLine(self.construction, "the optimizer is made here"))
        return [line for line in lines if line.stack]
