"""What rules report. A rule yields a `Fault`, and the engine turns it into a `Finding`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ranktrace._analyzer.trace.sites import Site


class Severity(StrEnum):
    """How sure it is that a finding is a bug. Listed from the most severe down."""

    ERROR = "error"  # wrong whatever the author meant
    WARNING = "warning"  # almost always wrong
    INFO = "info"  # may be a choice


class Category(StrEnum):
    """The part of training that a rule is about. Settings can name one in place of its rules."""

    REPLICA = "replica"  # ranks that should be equal are not
    SYNC = "sync"  # how gradients are averaged across ranks
    COLLECTIVE = "collective"  # single collectives, and ranks that hang or end
    UPDATE = "update"  # from the gradients to the weights
    SCHEDULE = "schedule"  # learning rates over time
    PRECISION = "precision"  # autocast, loss scaling and rounding
    NUMERICS = "numerics"  # values that are not finite, or far too large or small
    LOSS = "loss"  # how the loss is computed
    DATA = "data"  # loaders, samplers and batches
    MODE = "mode"  # train and eval mode
    CHECKPOINT = "checkpoint"  # saving, loading and resuming
    DETERMINISM = "determinism"  # seeds and random draws


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A problem that a rule's check yields. Equal faults of several ranks become one finding."""

    step: int  # the first step with evidence
    ranks: Sequence[int]  # the ranks that are affected
    message: str  # what happened
    remedy: str  # what to do about it
    sites: Sequence[Site] = ()  # the lines to show, the most telling first
    consequence: str = ""  # what came of it in this run
    tensors: Sequence[str] = ()
    blame: Sequence[int] = ()  # the ranks at fault; empty if all are, or if it cannot be known
    severity: Severity | None = None  # overrides the rule's, where the evidence is weaker


@dataclass(frozen=True, kw_only=True)
class Finding(Fault):
    """A fault together with the rule that found it, as reports show it."""

    rule: str
    category: Category
    severity: Severity = Severity.ERROR
    effects: Sequence["Finding"] = ()  # findings of other rules that this one explains

    @property
    def is_alarm(self) -> bool:
        """Whether this finding makes `trace check` exit with status 1."""
        return self.severity != Severity.INFO
