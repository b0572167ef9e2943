"""Leaves out the changes that a fault explains, and lists changes under those that cause them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ranktrace._analyzer.check.baseline.change import ChangeEvidence
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.check.rule import Rule


def unexplained_changes(
    changes: Sequence[Finding],
    evidence: Mapping[str, ChangeEvidence],
    faults: Sequence[Finding],
    rules: Mapping[str, Rule],
) -> list[Finding]:
    """`faults` are what the run shows by itself; `evidence` is that of each change, by rule."""
    symptoms = {rule for rule, kind in evidence.items() if kind != ChangeEvidence.HABIT}

    def explains(cause: Finding, change: Finding) -> bool:
        if cause is change or (change.is_alarm and not cause.is_alarm):
            return False
        is_fault = not rules[cause.rule].needs_good_run
        names = {cause.rule, cause.category} if is_fault else {cause.rule}
        if not names.isdisjoint(rules[change.rule].explained_by) and cause.rule not in symptoms:
            return is_fault or cause.step <= change.step + 1
        # What happens between two updates is dated by the later one, so allow a step.
        return change.rule in symptoms and cause.step <= change.step + 1

    known = [
        replace(each, severity=fault.severity)
        for fault in faults
        for each in (fault, *fault.effects)
    ]
    left = [change for change in changes if not any(explains(each, change) for each in known)]
    # What followed from a change that a fault explains is the fault's too.
    gone = [change for change in changes if change not in left]
    left = [change for change in left if not any(explains(each, change) for each in gone)]
    left.sort(key=lambda change: (evidence[change.rule], change.step))
    for change in reversed(list(left)):
        (current,) = (each for each in left if each.rule == change.rule)
        if cause := next((each for each in left if explains(each, current)), None):
            effects = [*cause.effects, replace(current, effects=()), *current.effects]
            left[left.index(cause)] = replace(cause, effects=sorted(effects, key=lambda e: e.step))
            left.remove(current)
    return left
