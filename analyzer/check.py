"""Runs the rules on a run, and puts what they find in order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .finding import Fault, Finding, Severity
from .rule import Rule
from .rules import all_rules
from .run import Run


class Skipped(NamedTuple):
    rule: str
    reason: str


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]  # the gravest first, then the earliest
    applied: list[str]  # names of rules
    skipped: list[Skipped]

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_alarm]


def check(run: Run) -> Verdict:
    verdict = Verdict([], [], [])
    for rule in all_rules():
        if lack := next(filter(None, (need(run) for need in rule.needs)), None):
            verdict.skipped.append(Skipped(rule.name, lack))
            continue
        faults = _merged(rule.check(run))
        if doubtful := [fault for fault in faults if _rests_on_a_gap(run, fault)]:
            reason = f"step {doubtful[0].step} looks faulty, but its trace has a gap"
            verdict.skipped.append(Skipped(rule.name, reason))
        else:
            verdict.applied.append(rule.name)
        verdict.findings.extend(_finding(rule, f) for f in faults if f not in doubtful)
    verdict.findings.sort(
        key=lambda finding: (list(Severity).index(finding.severity), finding.step)
    )
    return verdict


def _merged(faults: Iterable[Fault]) -> list[Fault]:
    merged: dict[object, Fault] = {}
    for fault in faults:
        key = (fault.step, fault.message, tuple(fault.sites), tuple(fault.tensors))
        first = merged.get(key, fault)
        ranks, blame = {*first.ranks, *fault.ranks}, {*first.blame, *fault.blame}
        merged[key] = replace(first, ranks=sorted(ranks), blame=sorted(blame))
    return list(merged.values())


def _rests_on_a_gap(run: Run, fault: Fault) -> bool:
    return any(run.ranks[number].is_blind_in(fault.step) for number in fault.ranks)


def _finding(rule: Rule, fault: Fault) -> Finding:
    by_line = {site.location[:2]: site for site in reversed(fault.sites)}
    sites = [site for site in fault.sites if by_line[site.location[:2]] is site]
    fields = {**vars(fault), "severity": fault.severity or rule.severity, "sites": sites}
    return Finding(**fields, rule=rule.name, category=rule.category)
