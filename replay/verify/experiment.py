"""The `@experiment` decorator, what an experiment yields, and how it comes by its subjects.

Both the `trace` process and the training process import this, so it does not import torch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ranktrace._tracer.runtime.process.stacks import Stack

SubjectKind = Literal["backward", "compiled", "update", "saved"]  # the folders of `subjects/`
ExperimentGroup = Literal["dependence", "targets", "gradient", "second-way", "update", "round-trip"]
SeverityName = Literal["error", "warning", "info"]


class SourceLine(NamedTuple):
    """A place that a violation points at. The innermost line of the stack is shown."""

    stack: Stack
    label: str = ""  # printed beside the line, such as "the loss is computed here"


@dataclass(frozen=True, kw_only=True)
class Violation:
    """A measurement that no correct training could give. It becomes a finding."""

    message: str  # what was measured, and in which module that arises
    remedy: str
    lines: Sequence[SourceLine] = ()  # the most telling first
    consequence: str = ""
    tensors: Sequence[str] = ()
    severity: SeverityName | None = None  # overrides the experiment's, where evidence is weaker


class Unexamined(NamedTuple):
    """A part of the subject that the experiment could not judge. The user is told of it."""

    note: str  # a sentence, such as "The 3 weights before a gradient hook were not compared."


class CannotRun(Exception):
    """The experiment cannot judge this subject at all. The message is the reason, as a phrase."""


RunExperiment = Callable[[Any], Iterable[Violation | Unexamined]]


@dataclass(frozen=True)
class Experiment:
    """An experiment inside training. `analyzer/check/experiments.py` reads the rest."""

    name: str
    subject: SubjectKind
    run: RunExperiment


def experiment(
    name: str,
    *,
    group: ExperimentGroup,
    subject: SubjectKind,
    category: str,
    severity: SeverityName,
    explained_by: Sequence[str] = (),
    explains: Sequence[str] = (),
) -> Callable[[RunExperiment], Experiment]:
    """Turn a function of one subject into an experiment. Its docstring is the user's manual.

    The function must leave the training as it was. Random generators are restored for it. Write
    each argument as a literal, since the `trace` process reads them without importing the file.

    Args:
        name: The name that users see, such as `reads-own-target`.
        group: The experiments with which `--only` selects it.
        subject: What the function is given, once for each such subject in the step.
        category: The `Category` of its findings.
        severity: The severity of its findings, unless a violation sets its own.
        explained_by: Rules and experiments that can find the cause of this one's findings.
        explains: Rules whose findings are effects of this one's, and are listed under them.
    """
    return lambda run: Experiment(name, subject, run)


class Unobserved(NamedTuple):
    """What an observer has not handed over. Each text is a phrase."""

    absence: str  # the reason to give if it has found no subject
    failures: Sequence[str] = ()  # why it could not hand over some that it found


class Observer(Protocol):
    """Finds the subjects of one kind in the replayed step, and hands each to `examine`.

    It is installed before the program has made anything, and must change no bit of the training.
    It calls `examine` inside `Recorder.guarded`, so that no probe sees what experiments do.
    """

    def begin(self) -> None:
        """Start to observe: the replayed step begins."""

    def close(self) -> Unobserved:
        """Stop, and say what it has not handed over."""


Examine = Callable[[Any], None]


@dataclass
class ExperimentOutcome:
    """What came of one experiment on one rank."""

    examined: int = 0  # how many subjects it has judged
    violations: list[Violation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # of `Unexamined` parts
    obstacles: list[str] = field(default_factory=list)  # why it could not run on a subject
    traceback: str = ""  # if it failed by a fault of its own
    seconds: float = 0.0


@dataclass
class ExperimentsReport:
    """What a rank tells the `trace` process of its experiments."""

    outcomes: dict[str, ExperimentOutcome]  # by name
    # The files that violations point into, as `source:` notes. A trace may lack a model's file.
    sources: dict[str, dict[str, Any]]
    library_files: list[str]  # those among them that are of installed packages
