"""Sorts out causes and effects among the findings of the `-changed` rules, for the engine.

One edit to a program usually changes several things. Changes that a fault explains are dropped, and
the others are listed under the change that caused them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ranktrace._analyzer.check.baseline.change import ChangeEvidence
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.check.rule import Rule


def unexplained_changes(
    changes: Sequence[Finding],
    evidence: Mapping[str, ChangeEvidence],
    faults: Sequence[Finding],
    rules: Mapping[str, Rule],
) -> list[Finding]:
    """Return the changes that no fault explains, each with the changes that it causes.

    Args:
        changes: The findings of the `-changed` rules, at most one for each rule.
        evidence: The kind of evidence for each of those, by the name of its rule.
        faults: What the other rules found in the run by itself.
        rules: All rules that ran, by name.
    """
    symptoms = {name for name, kind in evidence.items() if kind != ChangeEvidence.BEHAVIOUR}
    causality = _Causality(rules, symptoms)
    known_faults = _with_effects(faults)
    explained = [change for change in changes if causality.cause_of(change, known_faults)]
    remaining = [change for change in changes if change not in explained]
    # What follows from a change that a fault explains is due to that fault too.
    remaining = [change for change in remaining if not causality.cause_of(change, explained)]
    remaining.sort(key=lambda change: (evidence[change.rule], change.step))
    return _nest_under_causes(remaining, causality)


@dataclass(frozen=True)
class _Causality:
    rules: Mapping[str, Rule]
    symptoms: set[str]  # the rules that found only a different value, and not what the program did

    def cause_of(self, change: Finding, candidates: Iterable[Finding]) -> Finding | None:
        """Return the first candidate that explains a change."""
        for candidate in candidates:
            if self._explains(candidate, change):
                return candidate
        return None

    def _explains(self, cause: Finding, change: Finding) -> bool:
        if cause is change or (change.is_alarm and not cause.is_alarm):
            return False
        # What happens between two updates is dated by the later one, so allow one step.
        is_early_enough = cause.step <= change.step + 1
        is_fault = not self.rules[cause.rule].needs_good_run
        listed = self.rules[change.rule].explained_by
        is_listed = cause.rule in listed or (is_fault and cause.category in listed)
        if is_listed and cause.rule not in self.symptoms:
            return is_fault or is_early_enough
        return change.rule in self.symptoms and is_early_enough


def _with_effects(faults: Sequence[Finding]) -> list[Finding]:
    """Return the faults and their effects, each effect with the severity of its cause."""
    findings = []
    for fault in faults:
        findings.append(fault)
        findings += [replace(effect, severity=fault.severity) for effect in fault.effects]
    return findings


def _nest_under_causes(changes: list[Finding], causality: _Causality) -> list[Finding]:
    """Move each change under the first that explains it. They come with the most telling first."""
    top_level = {change.rule: change for change in changes}
    for name in reversed(list(top_level)):
        change = top_level[name]
        cause = causality.cause_of(change, top_level.values())
        if cause is None:
            continue
        effects = [*cause.effects, replace(change, effects=()), *change.effects]
        effects.sort(key=lambda effect: effect.step)
        top_level[cause.rule] = replace(cause, effects=effects)
        del top_level[name]
    return list(top_level.values())
